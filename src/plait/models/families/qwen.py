"""Qwen2 and Qwen2.5, with biases on queries, keys and values, and Qwen3, which normalises each head instead."""

from plait.models.blocks.decoder import decoder
from plait.models.blocks.rope import rope
from plait.models.family import Family
from plait.models.hf.shared import DECODER_NAMES, translate_decoder, translate_windows
from plait.models.hf.source import Draft, Source


def translate(draft: Draft) -> None:
    translate_decoder(draft)
    config = draft.config
    if config.flag("use_sliding_window", False):
        first = config.integer("max_window_layers", 28, low=0)
        sliding = [layer >= first for layer in range(draft.settings["block_count"])]
        translate_windows(draft, config.integer("sliding_window", 0, low=0), sliding)


QWEN2 = Family(
    "qwen2",
    lambda parts: decoder(parts, rope(parts)),
    (Source("qwen2", DECODER_NAMES, translate, {"rope_theta": 10_000, "sliding_window": 4096}),),
)
QWEN3 = Family(
    "qwen3",
    lambda parts: decoder(parts, rope(parts), qk_norm=True),
    (Source("qwen3", DECODER_NAMES, translate, {"rope_theta": 10_000, "sliding_window": 4096, "head_dim": 128}),),
)
