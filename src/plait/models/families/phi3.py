"""Phi-3, Phi-3.5 and Phi-4: fused projections, and LongRoPE."""

import math
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import numpy as np

from plait.formats.settings import Settings
from plait.graph.ops import Angles
from plait.models.blocks.decoder import decoder
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.rope import rope, slowed
from plait.models.family import Family, LongRope, Network, Parts
from plait.models.hf.rope import rope_parameters
from plait.models.hf.shared import DECODER_NAMES, translate_decoder, translate_windows
from plait.models.hf.source import Draft, Source
from plait.quant.tensor import Tensor

_NAMES = MappingProxyType(
    {
        **DECODER_NAMES,
        "layers.{}.self_attn.qkv_proj": "blk.{}.attn_qkv",
        "layers.{}.mlp.gate_up_proj": "blk.{}.ffn_up",
    }
)
_ORIGINAL = "rope.scaling.original_context_length"


def build(parts: Parts) -> Network:
    rotation, long_rope = rope(parts), None

    def angles(length: str) -> Angles:
        plain = rotation.angles
        divisors = parts.weights.vector(f"rope_factors_{length}.weight", len(plain.frequencies))
        return replace(plain, frequencies=tuple(slowed(np.array(plain.frequencies), divisors).tolist()))

    if "rope_factors_long.weight" in parts.weights:
        long_rope = LongRope(parts.settings.integer(_ORIGINAL), angles("short"), angles("long"))
        rotation = replace(rotation, angles=long_rope.short)
    return replace(decoder(parts, rotation, feed=partial(feed_forward, gate="fused")), long_rope=long_rope)


def _long_rope(draft: Draft, parameters: Settings) -> None:
    settings = draft.settings
    original = settings[_ORIGINAL] = draft.config.integer("original_max_position_embeddings", 4096, low=2)
    factor = parameters.positive("factor", settings["context_length"] / original)
    magnitude = math.sqrt(1 + math.log(max(factor, 1), original))
    settings["rope.scaling.attn_factor"] = parameters.positive("attention_factor", magnitude)
    for length in ("short", "long"):
        key, count = f"{length}_factor", settings["rope.dimension_count"] // 2
        listed = parameters.items(key, object, count=count)
        if not listed or not all(isinstance(item, int | float) and 0 < item < 1e30 for item in listed):
            parameters.malformed(key, "a list of positive numbers", listed)
        draft.add(f"rope_factors_{length}.weight", Tensor.of(key, np.array(listed, np.float64)))


def translate(draft: Draft) -> None:
    parameters = rope_parameters(draft.config)
    # The first checkpoints call LongRoPE by these other names.
    long = parameters.text("rope_type", parameters.text("type", "default")) in ("longrope", "su", "yarn")
    plain = Settings({**parameters.values, "rope_type": "default"}, parameters.label)
    translate_decoder(draft, rope=plain if long else parameters, partial=1)
    if long:
        _long_rope(draft, parameters)
    translate_windows(draft, draft.config.integer("sliding_window", 0, low=0), [True] * draft.settings["block_count"])


PHI3 = Family(
    "phi3",
    build,
    (Source("phi3", _NAMES, translate, {"rope_theta": 10_000, "rms_norm_eps": 1e-5}),),
    notes="Also Phi-3.5, Phi-4 and Phi-4-mini. LongRoPE",
)
