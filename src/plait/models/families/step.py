"""Step 3.5 and 3.7: a gate on each attention head, more heads in the layers with a window, and clamped experts."""

from collections.abc import Callable
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from plait.formats.settings import Settings
from plait.models.blocks.attention import attention, windows
from plait.models.blocks.decoder import serial, stacked
from plait.models.blocks.ffn import clamped_swiglu
from plait.models.blocks.moe import mixture
from plait.models.blocks.rope import local_rope, rope
from plait.models.family import MAX_LAYERS, Family, Layer, Mtp, Network, Parts
from plait.models.hf.experts import expert_names, translate_experts
from plait.models.hf.further import MTP_ALIASES, further_blocks, numbered_on
from plait.models.hf.gemma import far_rope_parameters, translate_local_rope
from plait.models.hf.norms import add_one
from plait.models.hf.shared import DECODER_NAMES, SLIDES, translate_decoder
from plait.models.hf.source import Draft, Source
from plait.quant.tensor import Tensor

_PARTS = ("gate", "up", "down")
_NAMES = MappingProxyType(
    {
        **DECODER_NAMES,
        **expert_names(),
        **{f"layers.{{}}.moe.{part}_proj": f"blk.{{}}.ffn_{part}_exps" for part in _PARTS},
        **{f"layers.{{}}.share_expert.{part}_proj": f"blk.{{}}.ffn_{part}_shexp" for part in _PARTS},
        "layers.{}.moe.gate": "blk.{}.ffn_gate_inp",
        "layers.{}.moe.router_bias": "blk.{}.exp_probs_b.bias",
        "layers.{}.self_attn.g_proj": "blk.{}.attn_gate",
    }
)
_DEFAULTS = MappingProxyType(
    {"rms_norm_eps": 1e-5, "head_dim": 128, "max_position_embeddings": 128_000, "norm_topk_prob": True}
)
_ALIASES = MappingProxyType(
    {
        **MTP_ALIASES,
        "num_attention_groups": "num_key_value_heads",
        "moe_num_experts": "n_routed_experts",
        "moe_top_k": "num_experts_per_tok",
        "moe_router_scaling_factor": "routed_scaling_factor",
        "norm_expert_weight": "norm_topk_prob",
        "share_expert_dims": "shared_expert_intermediate_size",
        "share_expert_dim": "shared_expert_intermediate_size",
    }
)
_LIMITS = MappingProxyType({"swiglu_limits": "swiglu_clamp_exp", "swiglu_limits_shared": "swiglu_clamp_shexp"})


def _layers(parts: Parts) -> Callable[[int], Layer]:
    settings, far, spans = parts.settings, rope(parts, halved=True), windows(parts)
    near = local_rope(parts, parts.key_width, 2 * far.angles.width)
    # Their tensors tell which layers have experts.
    settings.integer("moe_every_n_layers", 1, low=0)

    def layer(i: int) -> Layer:
        normed, gated = (f"blk.{i}.attn_{part}.weight" in parts.weights for part in ("q_norm", "gate"))
        mix = attention(parts, i, rope=near if spans[i] else far, window=spans[i], qk_norm=normed, head_gates=gated)
        routed, unrouted = (clamped_swiglu(parts, i, routed=flag) for flag in (True, False))
        return serial(parts, i, mix, mixture(parts, i, routed, score="sigmoid", normalize=False, unrouted=unrouted))

    return layer


def build(parts: Parts) -> Network:
    return replace(stacked(parts, _layers(parts)), hidden_before_norm=True)


def _further(name: str, config: Settings) -> str | None:
    return numbered_on(name.replace(".transformer.", ".").replace("shared_head.output", "shared_head.head"), config)


def _kinds(config: Settings, further: int) -> list[str]:
    """Each block's kind of attention. The head's follow the trunk's, in the same list or in one of their own."""
    key, layers = "layer_types", config.integer("num_hidden_layers", high=MAX_LAYERS)
    kinds = config.items(key, str, ["full_attention"] * layers)
    if len(kinds) == layers:
        kinds = kinds + config.items("mtp_layer_types", str, ["full_attention"] * further)
    if len(kinds) < layers + further or not set(kinds) <= set(SLIDES):
        config.malformed(key, f"{' or '.join(SLIDES)} for each of {layers + further} blocks", kinds)
    return kinds[: layers + further]


def _rope_by_kind(config: Settings, kinds: list[str]) -> dict[str, Any]:
    """Published configs list RoPE's settings layer by layer."""
    if any(kind in config.section("rope_parameters") for kind in SLIDES):
        return dict(config.section("rope_parameters").values)
    if config.section("rope_scaling").values and config.get("yarn_only_types", ["full_attention"]) != [
        "full_attention"
    ]:
        config.malformed("yarn_only_types", "full_attention alone", config.get("yarn_only_types"))
    found: dict[str, dict[str, Any]] = {kind: {} for kind in SLIDES}
    for listed, key, default in (
        ("rope_theta", "rope_theta", 1e4),
        ("partial_rotary_factors", "partial_rotary_factor", 1),
    ):
        given = config.get(listed, default)
        values = given if isinstance(given, list) else [given] * len(kinds)
        for kind, value in zip(kinds, values, strict=False):
            if found[kind].setdefault(key, value) != value:
                config.malformed(listed, f"the same in every {kind} layer", given)
    return found


def _translate_rope(draft: Draft, kinds: list[str]) -> None:
    values = {**draft.config.values, "rope_theta": 1e4, "rope_parameters": _rope_by_kind(draft.config, kinds)}
    # transformers takes SiLU whatever this says.
    values["hidden_act"] = None
    draft = replace(draft, config=Settings(values, draft.config.label))
    translate_decoder(draft, rope=far_rope_parameters(draft.config), partial=1)
    translate_local_rope(draft, partial=1)
    # GGUF gives twice the rotated width of the layers with no window, and divisors for the widest of all layers.
    far, near = draft.settings["rope.dimension_count"], draft.settings["rope.dimension_count_swa"]
    draft.settings["rope.dimension_count"] = 2 * far
    if divisors := draft.tensors.get("rope_freqs.weight"):
        spare = np.ones(max(near - far, 0) // 2)
        draft.tensors[divisors.name] = Tensor.of(divisors.name, np.concatenate([divisors.floats(), spare]))


def translate(draft: Draft) -> None:
    config, settings, kinds = draft.config, draft.settings, _kinds(draft.config, further_blocks(draft))
    config.expect("moe_router_activation", "sigmoid")
    config.expect("zero_centered", True)
    _translate_rope(draft, kinds)
    translate_experts(draft)
    add_one(draft)
    sliding, other = [SLIDES[kind] for kind in kinds], config.section("attention_other_setting")
    settings["attention.sliding_window"] = config.integer("sliding_window", 0, low=0)
    settings["attention.sliding_window_pattern"] = sliding
    heads, keys = settings["attention.head_count"], settings["attention.head_count_kv"]
    near_heads = config.integer("num_sliding_attention_heads", other.integer("num_attention_heads", heads))
    near_keys = other.integer("num_attention_groups", keys)
    settings["attention.head_count"] = [near_heads if slides else heads for slides in sliding]
    settings["attention.head_count_kv"] = [near_keys if slides else keys for slides in sliding]
    if "query_pre_attn_scalar" in config:
        settings["attention.scale"] = config.positive("query_pre_attn_scalar") ** -0.5
    for theirs, ours in _LIMITS.items():
        limits = [*config.items(theirs, object, []), *[0] * len(kinds)][: len(kinds)]
        settings[ours] = [Settings({theirs: limit}, config.label).number(theirs, 0) for limit in limits]


_TEXT = Source("step3p5", _NAMES, translate, _DEFAULTS, aliases=_ALIASES, further=_further)
_WHOLE = replace(
    _TEXT,
    model_type="step3p7",
    prefix=r"(model\.)?(language_model\.)?",
    ignored=r"(vision_model|vit_large_projector|multi_modal_projector)\..*",
)
STEP35 = Family(
    "step35", build, (_TEXT, _WHOLE), mtp=Mtp(_layers), notes="[Step 3.5 and 3.7 Flash](other-families.md), text only"
)
