"""The text side of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: Qwen with positions of several axes (M-RoPE)."""

from collections.abc import Callable
from typing import Any

from plait.models.blocks.decoder import decoder
from plait.models.blocks.rope import rope
from plait.models.families import qwen
from plait.models.family import Family, Network, Parts
from plait.models.hf.rope import translate_sections
from plait.models.hf.shared import DECODER_NAMES
from plait.models.hf.source import Draft, Source


def build_qwen2(parts: Parts) -> Network:
    return decoder(parts, rope(parts, axes="sectioned"), multi_axis=True)


def build_qwen3(parts: Parts) -> Network:
    # Deepstack adds features that only the vision encoder makes; they are zero for rows of the model's width.
    parts.settings.integer("n_deepstack_layers", 0, low=0)
    return decoder(parts, rope(parts, axes="interleaved"), qk_norm=True, multi_axis=True)


def translate_qwen2(draft: Draft) -> None:
    qwen.translate(draft)
    translate_sections(draft, [16, 24, 24])


def translate_qwen3(draft: Draft) -> None:
    qwen.translate(draft)
    translate_sections(draft, [24, 20, 20])
    deepstack = draft.config.section("vision_config").items("deepstack_visual_indexes", int, [])
    draft.settings["n_deepstack_layers"] = len(deepstack)


def _source(model_type: str, translate: Callable[[Draft], None], **defaults: Any) -> Source:
    return Source(model_type, DECODER_NAMES, translate, defaults, r"(model\.)?(language_model\.)?", r"visual\..*")


QWEN2_VL = Family(
    "qwen2vl",
    build_qwen2,
    tuple(_source(name, translate_qwen2, rope_theta=1e6, rms_norm_eps=1e-5) for name in ("qwen2_vl", "qwen2_5_vl")),
    notes="The text side only, with sectioned M-RoPE",
)
QWEN3_VL = Family(
    "qwen3vl",
    build_qwen3,
    (_source("qwen3_vl", translate_qwen3, rope_theta=5e5, head_dim=128),),
    notes="The text side only, with interleaved M-RoPE and no deepstack inputs",
)
