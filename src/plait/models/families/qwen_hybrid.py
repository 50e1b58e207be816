"""Qwen3-Next and Qwen3.5: gated DeltaNet in most layers, and gated attention in the rest."""

import re
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import Any

from plait.formats.settings import Settings
from plait.models.blocks.attention import attention
from plait.models.blocks.decoder import stacked
from plait.models.blocks.moe import mixture
from plait.models.blocks.norm import pre_norm, rms_norm
from plait.models.blocks.recurrent import delta_net
from plait.models.blocks.rope import rope
from plait.models.families.qwen import translate_qwen_experts
from plait.models.family import Family, Layer, Mtp, Network, Parts
from plait.models.hf.experts import expert_names
from plait.models.hf.norms import add_one
from plait.models.hf.recurrent import recurrent_names, tile_heads, translate_recurrent
from plait.models.hf.rope import translate_sections
from plait.models.hf.shared import DECODER_NAMES, translate_decoder
from plait.models.hf.source import Draft, Source

_RECURRENT, _INTERVAL = "attention.recurrent_layers", "full_attention_interval"
_FURTHER = MappingProxyType(
    {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head.norm"}
)


def recurrent_layers(parts: Parts) -> list[int]:
    """Not 0 for each layer that has DeltaNet."""
    interval = parts.settings.integer(_INTERVAL, 4)
    if _RECURRENT in parts.settings:
        return parts.per_layer(_RECURRENT)
    return [(i + 1) % interval for i in range(parts.layers)]


def _layers(parts: Parts, *, qwen35: bool = True, recurrent: bool = True) -> Callable[[int], Layer]:
    linear, positions = recurrent_layers(parts), rope(parts, axes="interleaved" if qwen35 else None)

    def layer(i: int) -> Layer:
        if recurrent and linear[i]:
            mix = delta_net(parts, i, tiled=qwen35)
        else:
            mix = attention(parts, i, rope=positions, qk_norm=True, gated=True)
        before, between = (rms_norm(parts, f"blk.{i}.{name}") for name in ("attn_norm", "post_attention_norm"))
        return Layer(pre_norm(before, mix), pre_norm(between, mixture(parts, i)))

    return layer


def build(parts: Parts, *, qwen35: bool = True) -> Network:
    return stacked(parts, _layers(parts, qwen35=qwen35), multi_axis=qwen35)


def further_name(name: str, config: Settings) -> str | None:
    if not (found := re.fullmatch(r"mtp\.(?:layers\.([0-9]{1,3})\.)?([^.]*)(.*)", name)):
        return None
    number, module, rest = found.groups("0")
    return f"layers.{config.integer('num_hidden_layers') + int(number)}.{_FURTHER.get(module, module)}{rest}"


def translate_hybrid(draft: Draft, partial: float) -> None:
    """`partial` is the share of a head that is rotated, unless the config says."""
    config, settings = draft.config, draft.settings
    config.expect("attn_output_gate", True)
    translate_decoder(draft, partial=partial)
    add_one(draft, r"(?!.*ssm_).*norm\.weight")
    translate_recurrent(
        draft,
        heads=config.integer("linear_num_value_heads", 32),
        head_width=config.integer("linear_value_head_dim", 128),
        key_heads=config.integer("linear_num_key_heads", 16),
        key_width=config.integer("linear_key_head_dim", 128),
        taps=config.integer("linear_conv_kernel_dim", 4),
    )
    settings[_INTERVAL] = config.integer(_INTERVAL, 4)
    if "layer_types" in config:
        kinds = config.items("layer_types", str, count=settings["block_count"])
        if set(kinds) - {"full_attention", "indexed_attention", "linear_attention"}:
            config.malformed("layer_types", "full_attention or linear_attention for each layer", sorted(set(kinds)))
        settings[_RECURRENT] = [kind == "linear_attention" for kind in kinds]


def _translate(draft: Draft) -> None:
    draft.config.expect("output_gate_type", "silu", "swish")
    translate_hybrid(draft, 0.25)


def translate_next(draft: Draft) -> None:
    _translate(draft)
    translate_qwen_experts(draft)


def translate_35(draft: Draft) -> None:
    _translate(draft)
    translate_sections(draft, [11, 11, 10])


def translate_35_moe(draft: Draft) -> None:
    translate_35(draft)
    translate_qwen_experts(draft)


def _sources(translate: Callable[[Draft], None], *model_types: str, **defaults: Any) -> tuple[Source, ...]:
    names = {**DECODER_NAMES, **expert_names(), **recurrent_names("layers.{}.linear_attn")}
    names["layers.{}.post_attention_layernorm"] = "blk.{}.post_attention_norm"
    defaults |= {"rope_theta": 10_000, "head_dim": 256}
    prefix, ignored = r"(model\.)?(language_model\.)?", r"(visual|vision_tower|merger)\..*"
    return tuple(
        Source(name, names, translate, defaults, prefix, ignored, further=further_name) for name in model_types
    )


_MTP = Mtp(partial(_layers, recurrent=False))
QWEN3_NEXT = Family(
    "qwen3next",
    partial(build, qwen35=False),
    _sources(translate_next, "qwen3_next"),
    mtp=Mtp(partial(_layers, qwen35=False, recurrent=False)),
)
QWEN35 = Family(
    "qwen35",
    build,
    _sources(translate_35, "qwen3_5", "qwen3_5_text", "minicpmv4_6"),
    arrange=tile_heads,
    mtp=_MTP,
    notes="Images",
)
QWEN35_MOE = Family(
    "qwen35moe",
    build,
    _sources(translate_35_moe, "qwen3_5_moe", "qwen3_5_moe_text", intermediate_size=512),
    arrange=tile_heads,
    mtp=_MTP,
    notes="Images",
)
