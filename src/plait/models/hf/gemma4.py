"""Gemma 4's checkpoints, in which the layers with no window have heads of their own shape."""

from dataclasses import replace
from types import MappingProxyType

import numpy as np

from plait.errors import UnsupportedError
from plait.models import keys
from plait.models.family import MAX_HEAD_WIDTH
from plait.models.hf.experts import translate_experts
from plait.models.hf.gemma import (
    far_rope_parameters,
    gemma_source,
    per_layer_names,
    translate_gemma,
    translate_local_rope,
)
from plait.models.hf.source import Draft
from plait.quant.tensor import Tensor

_IN_A_LAYER = MappingProxyType(
    {
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }
)
NAMES = per_layer_names(_IN_A_LAYER)
# GGUF stops a frequency by dividing it by this.
_STOPPED = 1e30


def _far_heads(draft: Draft, sliding: list[bool]) -> tuple[int, int]:
    """The width and the number of key heads in the layers with no window."""
    config = draft.config
    width, count = draft.settings["attention.key_length"], draft.settings["attention.head_count_kv"]
    if "per_layer_config" not in config:
        if config.flag("attention_k_eq_v", False):
            count = config.integer("num_global_key_value_heads", count)
        return config.integer("global_head_dim", 512, high=MAX_HEAD_WIDTH), count
    listed = config.section("per_layer_config")
    changes = {key.lstrip("0") or "0": listed.section(key) for key in listed.values}
    shapes = [(width, count)] * len(sliding)
    for layer in range(len(sliding)):
        if own := changes.get(str(layer)):
            shapes[layer] = (
                own.integer("head_dim", width, high=MAX_HEAD_WIDTH),
                own.integer("num_key_value_heads", count),
            )
            if others := own.unread():
                raise UnsupportedError(f"{own.label}{others[0]} is not supported")
    if shapes != [(width, count) if slides else shapes[-1] for slides in sliding]:
        raise UnsupportedError(f"{config.label}per_layer_config is supported only if alike for all full layers alone")
    return shapes[-1]


def _far_rope(draft: Draft, width: int) -> None:
    """Proportional RoPE spreads its frequencies over the whole head, and then stops all but the fastest."""
    far = far_rope_parameters(draft.config)
    proportional = far.choice("rope_type", {"proportional": True, "default": False}, "proportional")
    share = far.number("partial_rotary_factor", 1 if far.values else 0.25) if proportional else 1
    factor = far.positive("factor", 1) if proportional else 1
    divisors = np.where(np.arange(width // 2) < share * width // 2, factor, _STOPPED)
    draft.add("rope_freqs.weight", Tensor.of("", divisors))
    draft.settings.update({"rope.freq_base": far.number("rope_theta", 1e6, low=1), "rope.dimension_count": width})


def translate(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    translate_gemma(draft, period=6)
    layers = settings["block_count"]
    sliding = settings.setdefault("attention.sliding_window_pattern", [False] * layers)
    # transformers gives the last layer no window, whatever the config says.
    sliding[-1] = False
    near_width, near_count = settings["attention.key_length"], settings["attention.head_count_kv"]
    width, count = _far_heads(draft, sliding)
    settings["attention.head_count_kv"] = [near_count if slides else count for slides in sliding]
    for part in ("key", "value"):
        settings.update({f"attention.{part}_length": width, f"attention.{part}_length_swa": near_width})
    _far_rope(draft, max(width, 2))
    translate_local_rope(draft)
    settings["rope.dimension_count_swa"] = near_width

    shared = settings["attention.shared_kv_layers"] = config.integer("num_kv_shared_layers", 0, low=0, high=layers - 1)
    if config.flag("use_double_wide_mlp", False):
        inner = settings["feed_forward_length"]
        settings["feed_forward_length"] = [inner] * (layers - shared) + [2 * inner] * shared
    settings["embedding_length_per_layer_input"] = config.integer("hidden_size_per_layer_input", 0, low=0)
    bidirectional = "use_bidirectional_attention" in config
    if bidirectional:
        config.expect("use_bidirectional_attention", "vision")
    settings[keys.BIDIRECTIONAL_SPANS] = bidirectional
    if config.flag("enable_moe_block", False):
        translate_experts(draft)
        settings.setdefault("expert_feed_forward_length", config.integer("expert_intermediate_size", 0, low=0))


_TEXT = gemma_source(
    "gemma4_text", translate, NAMES, num_hidden_layers=30, sliding_window=512, hidden_size_per_layer_input=256
)
_UNIFIED = {"sliding_window": 1024, "max_position_embeddings": 262_144, "use_bidirectional_attention": "vision"}
SOURCES = (
    _TEXT,
    replace(_TEXT, model_type="gemma4"),
    gemma_source("gemma4_unified", translate, NAMES, num_hidden_layers=30, **_UNIFIED),
)
