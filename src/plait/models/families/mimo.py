"""MiMo-V2: five layers in six have a short window, attention sinks and more key heads."""

import re
from collections.abc import Callable
from dataclasses import replace
from types import MappingProxyType

from plait.formats.settings import Settings
from plait.models.blocks.attention import attention, windows
from plait.models.blocks.decoder import serial, stacked
from plait.models.blocks.moe import mixture
from plait.models.blocks.rope import local_rope, rope
from plait.models.family import MAX_HEAD_WIDTH, Family, Layer, Mtp, Network, Parts
from plait.models.hf.experts import expert_names, translate_experts
from plait.models.hf.further import further_blocks
from plait.models.hf.gemma import far_rope_parameters, translate_local_rope
from plait.models.hf.shared import DECODER_NAMES, SLIDES, layer_kinds, translate_decoder
from plait.models.hf.source import Draft, Source

_NAMES = MappingProxyType(
    {
        **DECODER_NAMES,
        **expert_names(),
        **{f"layers.{{}}.self_attn.{name}": "blk.{}.attn_sinks.weight" for name in ("sinks", "attention_sink_bias")},
        # In the MTP head.
        "layers.{}.pre_mlp_layernorm": "blk.{}.ffn_norm",
        "layers.{}.final_layernorm": "blk.{}.layer_output_norm",
    }
)
_DEFAULTS = MappingProxyType(
    {"rope_theta": 5e6, "rms_norm_eps": 1e-5, "head_dim": 192, "sliding_window": 129, "attention_value_scale": 0.707}
)
_ALIASES = MappingProxyType({"layernorm_epsilon": "rms_norm_eps", "swa_rope_theta": "rope_local_base_freq"})
_ROTATED = 0.334


def _layers(parts: Parts) -> Callable[[int], Layer]:
    far, spans = rope(parts), windows(parts)
    near = local_rope(parts, parts.key_width, far.angles.width)
    scale = parts.settings.number("attention.value_scale", 1) or 1

    def layer(i: int) -> Layer:
        sinks = f"blk.{i}.attn_sinks.weight" in parts.weights
        mix = attention(parts, i, rope=near if spans[i] else far, window=spans[i], sinks=sinks)
        # The output projection has no bias, so scaling its result is scaling the values.
        return serial(parts, i, lambda x: mix(x) * scale, mixture(parts, i, score="sigmoid"))

    return layer


def build(parts: Parts) -> Network:
    return replace(stacked(parts, _layers(parts)), hidden_before_norm=True)


def _further(name: str, config: Settings) -> str | None:
    found = re.fullmatch(r"mtp\.layers\.([0-9]{1,3})\.(.*)", name)
    return f"layers.{config.integer('num_hidden_layers') + int(found[1])}.{found[2]}" if found else None


def translate(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    config.expect("scoring_func", "sigmoid")
    translate_decoder(draft, rope=far_rope_parameters(config), partial=_ROTATED)
    translate_local_rope(draft, partial=_ROTATED)
    translate_experts(draft)
    layers, keys = settings["block_count"], settings["attention.head_count_kv"]
    usual = [int(i > 0 and (i + 1) % 6 > 0) for i in range(layers)]
    pattern = [bool(flag) for flag in config.items("hybrid_layer_pattern", int, usual, count=layers)]
    sliding = layer_kinds(draft, SLIDES, pattern) + [True] * further_blocks(draft)
    near_keys = config.integer("swa_num_key_value_heads", 2 * keys)
    # As transformers has it, this key counts the rows before a row, and `sliding_window` that row too.
    before = config.integer("sliding_window_size", config.integer("sliding_window") - 1, low=0)
    settings.update(
        {
            "attention.head_count_kv": [near_keys if slides else keys for slides in sliding],
            "attention.value_length": config.integer("v_head_dim", 128, high=MAX_HEAD_WIDTH),
            "attention.value_scale": config.positive("attention_value_scale", 1),
            "attention.sliding_window": before + 1,
            "attention.sliding_window_pattern": sliding,
        }
    )


MIMO2 = Family(
    "mimo2",
    build,
    (Source("mimo_v2_flash", _NAMES, translate, _DEFAULTS, aliases=_ALIASES, further=_further),),
    mtp=Mtp(_layers),
    notes="[MiMo-V2-Flash](other-families.md)",
)
