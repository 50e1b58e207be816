"""SmolLM3: Llama with some layers that have no positions."""

from plait.models.blocks.decoder import decoder
from plait.models.blocks.rope import rope
from plait.models.families import llama
from plait.models.family import Family, Network, Parts
from plait.models.hf.shared import DECODER_NAMES, translate_decoder, translate_windows
from plait.models.hf.source import Draft, Source

_PATTERN = "attention.rope_pattern"


def _rotating(layers: int, period: int = 4) -> list[int]:
    return [int((layer + 1) % period != 0) for layer in range(layers)]


def build(parts: Parts) -> Network:
    rotation = rope(parts, adjacent=True)
    rotating = parts.per_layer(_PATTERN) if _PATTERN in parts.settings else _rotating(parts.layers)
    return decoder(parts, [rotation if rotates else None for rotates in rotating])


def translate(draft: Draft) -> None:
    translate_decoder(draft)
    config, layers = draft.config, draft.settings["block_count"]
    # Despite its name, the list has a 1 for each layer that does rotate.
    usual = _rotating(layers, config.integer("no_rope_layer_interval", 4))
    rotating = draft.settings[_PATTERN] = [bool(flag) for flag in config.items("no_rope_layers", int, usual)[:layers]]
    if config.flag("use_sliding_window", False):
        translate_windows(draft, config.integer("sliding_window", 0, low=0), [not flag for flag in rotating])


SMOLLM3 = Family(
    "smollm3",
    build,
    (Source("smollm3", DECODER_NAMES, translate, {"rope_theta": 2e6, "tie_word_embeddings": True}),),
    arrange=llama.arrange,
)
