"""SmolLM3: Llama with some layers that have no positions."""

from plait.models.blocks.decoder import decoder
from plait.models.blocks.rope import rope, rotating_layers
from plait.models.families import llama
from plait.models.family import Family, Network, Parts
from plait.models.hf.rope import translate_rotating
from plait.models.hf.shared import DECODER_NAMES, translate_decoder, translate_windows
from plait.models.hf.source import Draft, Source


def build(parts: Parts) -> Network:
    rotation = rope(parts, adjacent=True)
    return decoder(parts, [rotation if rotates else None for rotates in rotating_layers(parts, 4)])


def translate(draft: Draft) -> None:
    translate_decoder(draft)
    config, rotating = draft.config, translate_rotating(draft)
    if config.flag("use_sliding_window", False):
        translate_windows(draft, config.integer("sliding_window", 0, low=0), [not flag for flag in rotating])


SMOLLM3 = Family(
    "smollm3",
    build,
    (Source("smollm3", DECODER_NAMES, translate, {"rope_theta": 2e6, "tie_word_embeddings": True}),),
    arrange=llama.arrange,
)
