"""Qwen2 and Qwen2.5, with biases on queries, keys and values, and Qwen3, which normalises each head instead."""

from types import MappingProxyType

from plait.errors import UnsupportedError
from plait.models.blocks.decoder import decoder
from plait.models.blocks.moe import mixture
from plait.models.blocks.rope import rope
from plait.models.family import Family
from plait.models.hf.experts import expert_names, translate_experts
from plait.models.hf.llava import inside_llava
from plait.models.hf.minicpm import inside_minicpm
from plait.models.hf.shared import DECODER_NAMES, translate_decoder, translate_windows
from plait.models.hf.source import Draft, Source


def translate(draft: Draft) -> None:
    translate_decoder(draft)
    config = draft.config
    if config.flag("use_sliding_window", False):
        first = config.integer("max_window_layers", 28, low=0)
        sliding = [layer >= first for layer in range(draft.settings["block_count"])]
        translate_windows(draft, config.integer("sliding_window", 0, low=0), sliding)


def translate_moe(draft: Draft) -> None:
    config = draft.config
    translate_decoder(draft)
    translate_qwen_experts(draft)
    if config.flag("use_sliding_window", False):
        translate_windows(draft, config.integer("sliding_window", 4096, low=0), [True] * draft.settings["block_count"])


def translate_qwen_experts(draft: Draft) -> None:
    draft.config.expect("decoder_sparse_step", 1)
    if dense := draft.config.items("mlp_only_layers", int, []):
        raise UnsupportedError(f"{draft.config.label}mlp_only_layers, with layer {dense[0]}, is not supported")
    translate_experts(draft)


_QWEN2 = Source("qwen2", DECODER_NAMES, translate, {"rope_theta": 10_000, "sliding_window": 4096})
QWEN2 = Family(
    "qwen2",
    lambda parts: decoder(parts, rope(parts)),
    (_QWEN2, inside_llava(_QWEN2), inside_minicpm(_QWEN2, 2.6)),
    notes="Also Qwen2.5. Sliding windows from `max_window_layers` on",
)
_QWEN3 = Source("qwen3", DECODER_NAMES, translate, {"rope_theta": 10_000, "sliding_window": 4096, "head_dim": 128})
QWEN3 = Family(
    "qwen3",
    lambda parts: decoder(parts, rope(parts), qk_norm=True),
    (_QWEN3, inside_minicpm(_QWEN3, 4.5)),
    notes="Also Qwen3-Embedding",
)
DECISION2 = Family("vllm-decision2", QWEN3.build, (), notes="Decision 2.0 on Qwen3: see [decisions](decisions.md)")
_MOE_DEFAULTS = MappingProxyType({"rope_theta": 10_000, "norm_topk_prob": False})
QWEN3_MOE = Family(
    "qwen3moe",
    lambda parts: decoder(parts, rope(parts), feed=mixture, qk_norm=True),
    (Source("qwen3_moe", {**DECODER_NAMES, **expert_names()}, translate_moe, _MOE_DEFAULTS),),
    notes="Also Qwen3-Coder",
)
