"""The text side of Qwen2-VL, Qwen2.5-VL and Qwen3-VL: Qwen with positions of several axes (M-RoPE)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from plait.models.blocks.decoder import decoder
from plait.models.blocks.moe import mixture
from plait.models.blocks.rope import rope
from plait.models.families import qwen
from plait.models.family import Family, Network, Parts
from plait.models.hf.experts import expert_names
from plait.models.hf.rope import translate_sections
from plait.models.hf.shared import DECODER_NAMES
from plait.models.hf.source import Draft, Source
from plait.models.rows import transposed


def build_qwen2(parts: Parts) -> Network:
    return decoder(parts, rope(parts, axes="sectioned"), multi_axis=True)


def build_qwen3(parts: Parts) -> Network:
    network = decoder(parts, rope(parts, axes="interleaved"), feed=mixture, qk_norm=True, multi_axis=True)
    return replace(network, deepstack=parts.settings.integer("n_deepstack_layers", 0, low=0, high=parts.layers))


def translate_qwen2(draft: Draft) -> None:
    qwen.translate(draft)
    translate_sections(draft, [16, 24, 24])


def translate_qwen3(draft: Draft) -> None:
    qwen.translate(draft)
    translate_sections(draft, [24, 20, 20])
    deepstack = draft.config.section("vision_config").items("deepstack_visual_indexes", int, [8, 16, 24])
    draft.settings["n_deepstack_layers"] = len(deepstack)


def translate_qwen3_moe(draft: Draft) -> None:
    translate_qwen3(draft)
    width, inner = draft.settings["embedding_length"], draft.config.integer("moe_intermediate_size")
    shapes = {"ffn_gate_up_exps.weight": (2 * inner, width), "ffn_down_exps.weight": (width, inner)}
    for name, tensor in draft.tensors.items():
        # The published files have each expert's inputs first. Like transformers, tell them by their shapes.
        if (shape := shapes.get(name.split(".", 2)[-1])) and shape != tensor.shape[1:] == shape[::-1]:
            draft.tensors[name] = transposed(tensor)
    qwen.translate_qwen_experts(draft)


def _source(model_type: str, translate: Callable[[Draft], None], **defaults: Any) -> Source:
    names = {**DECODER_NAMES, **expert_names()} if model_type.endswith("moe") else DECODER_NAMES
    return Source(model_type, names, translate, defaults, r"(model\.)?(language_model\.)?", r"visual\..*")


QWEN2_VL = Family(
    "qwen2vl",
    build_qwen2,
    tuple(_source(name, translate_qwen2, rope_theta=1e6, rms_norm_eps=1e-5) for name in ("qwen2_vl", "qwen2_5_vl")),
    notes="Images; sectioned M-RoPE",
)
QWEN3_VL = Family(
    "qwen3vl",
    build_qwen3,
    (_source("qwen3_vl", translate_qwen3, rope_theta=5e5, head_dim=128),),
    notes="Images; interleaved M-RoPE; deepstack widens embedding rows",
)
QWEN3_VL_MOE = Family(
    "qwen3vlmoe",
    build_qwen3,
    (_source("qwen3_vl_moe", translate_qwen3_moe, rope_theta=5e5),),
    notes="Qwen3-VL with experts",
)
