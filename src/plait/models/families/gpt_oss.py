"""gpt-oss: attention sinks, a short window in every other layer, and experts that are published in MXFP4."""

from collections.abc import Iterator
from math import inf
from types import MappingProxyType

import numpy as np

from plait.graph.columns import Affine, Clamp
from plait.graph.ops import Activate, Node
from plait.models.blocks.attention import attention, windows
from plait.models.blocks.moe import mixture
from plait.models.blocks.norm import pre_norm, rms_norm
from plait.models.blocks.rope import rope
from plait.models.family import Family, Layer, Network, Parts
from plait.models.hf.experts import translate_experts
from plait.models.hf.mxfp4 import packed
from plait.models.hf.rope import rope_parameters
from plait.models.hf.shared import DECODER_NAMES, translate_decoder, translate_windows
from plait.models.hf.source import Draft, Source
from plait.models.rows import alternate, transposed
from plait.quant.tensor import Tensor

_ALPHA, _LIMIT = 1.702, 7.0


def _glu(gate: Node, up: Node) -> Node:
    """gate * sigmoid(alpha * gate) * (up + 1), with both clamped first."""
    opening = Activate("silu", Clamp(gate, -inf, _LIMIT) * _ALPHA) * (1 / _ALPHA)
    return opening * Affine(Clamp(up, -_LIMIT, _LIMIT), bias=Tensor.of("ones", np.ones(up.width)))


def build(parts: Parts) -> Network:
    # The published model does not truncate YaRN's ramp, and the files made when it came out had no key to say so.
    turn = rope(parts, truncate=False)
    layers = [
        Layer(
            pre_norm(rms_norm(parts, f"blk.{i}.attn_norm"), attention(parts, i, rope=turn, window=window, sinks=True)),
            pre_norm(rms_norm(parts, f"blk.{i}.post_attention_norm"), mixture(parts, i, _glu)),
        )
        for i, window in enumerate(windows(parts, period=2))
    ]
    return Network(layers, output_norm=rms_norm(parts, "output_norm"), hidden_before_norm=True)


def _expert_tensors(tensors: dict[str, Tensor], name: str) -> Iterator[tuple[str, Tensor]]:
    """Takes out a projection's weight, which is packed or has its inputs first, and its bias."""
    if f"{name}.blocks" in tensors and f"{name}.scales" in tensors:
        yield "weight", packed(name, tensors.pop(f"{name}.blocks"), tensors.pop(f"{name}.scales"))
    if f"{name}.weight" in tensors:
        yield "weight", transposed(tensors.pop(f"{name}.weight"))
    if f"{name}.bias" in tensors:
        yield "bias", tensors.pop(f"{name}.bias")


def _translate_stacks(draft: Draft, layer: int) -> None:
    name = f"blk.{layer}.ffn"
    for kind, tensor in list(_expert_tensors(draft.tensors, f"{name}_down_exps")):
        draft.add(f"{name}_down_exps.{kind}", tensor)
    for kind, both in list(_expert_tensors(draft.tensors, f"{name}_gate_up_exps")):
        # The outputs of gate and up take turns.
        for first, part in enumerate(("gate", "up")):
            half = alternate(both, first) if kind == "weight" else Tensor.of(part, both.floats()[..., first::2])
            draft.add(f"{name}_{part}_exps.{kind}", half)


def translate(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    config.expect("swiglu_alpha", _ALPHA)
    config.expect("swiglu_limit", _LIMIT)
    translate_decoder(draft)
    settings["rope.scaling.yarn_truncate"] = rope_parameters(config).flag("truncate", True)
    layers = range(settings["block_count"])
    translate_windows(draft, config.integer("sliding_window", 0, low=0), [layer % 2 == 0 for layer in layers])
    for layer in layers:
        _translate_stacks(draft, layer)
    translate_experts(draft)
    settings["expert_feed_forward_length"] = settings["feed_forward_length"]


_NAMES = MappingProxyType(
    {
        **DECODER_NAMES,
        "layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
        "layers.{}.self_attn.sinks": "blk.{}.attn_sinks.weight",
        "layers.{}.mlp.router": "blk.{}.ffn_gate_inp",
        **{
            f"layers.{{}}.mlp.experts.{part}_proj{suffix}": f"blk.{{}}.ffn_{part}_exps.{suffix[1:] or 'weight'}"
            for part in ("gate_up", "down")
            for suffix in ("", "_bias", "_blocks", "_scales")
        },
    }
)
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_DEFAULTS = {
    "rope_theta": 150_000,
    "rope_parameters": _YARN,
    "rms_norm_eps": 1e-5,
    "head_dim": 64,
    "sliding_window": 128,
}
GPT_OSS = Family(
    "gpt-oss",
    build,
    (Source("gpt_oss", _NAMES, translate, _DEFAULTS, quantized=("mxfp4",)),),
    alternating_experts=True,
    notes="MXFP4 experts stay packed",
)
