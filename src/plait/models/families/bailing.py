"""Ling 3: KDA in most layers, latent attention with a gate for each head in the rest, and routed experts."""

from collections.abc import Callable
from dataclasses import replace
from types import MappingProxyType

from plait.formats.settings import Settings
from plait.models.blocks.decoder import serial, stacked
from plait.models.blocks.ffn import clamped_swiglu
from plait.models.blocks.kda import LOWER_BOUND, is_linear, kda
from plait.models.blocks.latent import latent_attention
from plait.models.blocks.moe import mixture
from plait.models.blocks.norm import rms_norm
from plait.models.blocks.rope import rope
from plait.models.family import Block, Family, Layer, Mtp, Network, Parts
from plait.models.hf.experts import expert_names
from plait.models.hf.further import MTP_ALIASES, numbered_on
from plait.models.hf.kda import KDA_NAMES, translate_kda
from plait.models.hf.latent import LATENT_NAMES, translate_latent_decoder
from plait.models.hf.recurrent import fold
from plait.models.hf.rope import rope_parameters
from plait.models.hf.shared import DECODER_NAMES
from plait.models.hf.source import Draft, Source

_SECTIONS = "rope.dimension_sections"
# Switches of the publisher's own code, which transformers ignores.
_FIXED = MappingProxyType(
    {"rope_interleave": True, "score_function": "sigmoid", "gated_attention_proj_granularity_type": "head_wise"}
    | dict.fromkeys(("use_mla_nope", "use_nGPT", "value_norm", "up_proj_norm", "mtp_use_kda"), False)
)


def _feed(parts: Parts, layer: int) -> Block:
    routed, shared = (clamped_swiglu(parts, layer, routed=routed) for routed in (True, False))
    dense = f"blk.{layer}.ffn_up.weight" in parts.weights
    return mixture(parts, layer, routed, score="sigmoid", normalize=False, unrouted="silu" if dense else shared)


def _layers(parts: Parts) -> Callable[[int], Layer]:
    # The text side of Ling's vision model rotates half against half.
    rotation = rope(parts, axes="sectioned") if _SECTIONS in parts.settings else rope(parts, adjacent=True)

    def layer(i: int) -> Layer:
        mix = kda(parts, i) if is_linear(parts, i) else latent_attention(parts, i, rotation, head_gates=True)
        return serial(parts, i, mix, _feed(parts, i))

    return layer


def build(parts: Parts) -> Network:
    return stacked(parts, _layers(parts), multi_axis=_SECTIONS in parts.settings)


def _translate_limits(draft: Draft) -> None:
    config = draft.config
    further = any(".nextn." in name for name in draft.tensors)
    blocks = draft.settings["block_count"] + further * config.integer("num_nextn_predict_layers", 0, low=0, high=64)
    for theirs, ours in (("expert", "exp"), ("share_expert", "shexp")):
        key = f"{theirs}_swiglu_limit_list"
        limits = [Settings({key: item}, config.label).number(key, 0) for item in config.items(key, object, [])]
        if any(limits):
            draft.settings[f"swiglu_clamp_{ours}"] = (limits + [0.0] * blocks)[:blocks]


def translate(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    for key, value in _FIXED.items():
        config.expect(key, value)
    rope_parameters(config).expect("mscale_all_dim", 0)
    for holder in (config, rope_parameters(config)):
        holder.expect("mrope_section", False)
    # Configs give the rotated share of a whole head, which `qk_rope_head_dim` has already counted.
    sized = Settings({**config.values, "partial_rotary_factor": None}, config.label)
    translate_latent_decoder(replace(draft, config=sized))
    # transformers saves `head_dim` as the rotated width.
    size = config.integer("linear_head_dim" if "linear_head_dim" in config else "head_dim")
    translate_kda(draft, size, config.integer("short_conv_kernel_size"), sign=1)
    settings["kda.safe_gate"] = config.flag("kda_safe_gate", True)
    settings[LOWER_BOUND] = config.number("kda_lower_bound", -5.0, low=-1e4)
    fold(draft, "ssm_a", settings["attention.head_count"])
    _translate_limits(draft)
    for name in [name for name in draft.tensors if name.endswith(".ssm_g_a.weight")]:
        # Both kinds of layer call their gate g_proj.
        if name.replace("ssm_g_a", "attn_kv_a_mqa") in draft.tensors:
            draft.add(name.replace("ssm_g_a", "attn_gate"), draft.tensors.pop(name))


_MODULES = {**DECODER_NAMES, **LATENT_NAMES, **KDA_NAMES, **expert_names()}
_MODULES |= {
    "word_embeddings": "token_embd",
    "layers.{}.self_attn.dense": "blk.{}.attn_output",
    "layers.{}.mlp.gate.expert_bias": "blk.{}.exp_probs_b.bias",
    "layers.{}.final_layernorm": "blk.{}.layer_output_norm",
}
_NAMES = MappingProxyType(_MODULES | {key.replace("self_attn", "attention"): name for key, name in _MODULES.items()})
_DEFAULTS = MappingProxyType(
    {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 128}
    | {"n_group": 8, "topk_group": 4, "n_shared_experts": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
    | {"rope_theta": 6_000_000, "short_conv_kernel_size": 4, "num_nextn_predict_layers": 1}
)
_ALIASES = MappingProxyType(
    {
        **MTP_ALIASES,
        "model_max_length": "max_position_embeddings",
        "moe_renormalize": "norm_topk_prob",
        "num_expert_group": "n_group",
        "num_experts_per_token": "num_experts_per_tok",
        "num_shared_experts": "n_shared_experts",
    }
)

BAILING_MOE3 = Family(
    "bailingmoe3",
    build,
    (Source("bailing_hybrid", _NAMES, translate, _DEFAULTS, aliases=_ALIASES, further=numbered_on),),
    mtp=Mtp(_layers, conclude=lambda parts, number: rms_norm(parts, f"blk.{number}.layer_output_norm")),
    notes="[Ling 3](streams.md)",
)
