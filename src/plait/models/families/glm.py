"""GLM-4, with a norm on each side of every block, and GLM-4.5's mixture of experts. Both rotate half of a head.

The text sides of GLM-4V and GLM-4.5V are the same, with positions of several axes (M-RoPE).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import numpy as np

from plait.models.blocks.attention import attention
from plait.models.blocks.decoder import decoder_layers, stacked
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.moe import mixture
from plait.models.blocks.norm import rms_norm, sandwich
from plait.models.blocks.rope import Rope, rope
from plait.models.family import Block, Family, Layer, Mtp, Network, Parts
from plait.models.hf.experts import expert_names, translate_experts
from plait.models.hf.further import MTP_ALIASES, numbered_on
from plait.models.hf.rope import translate_sections
from plait.models.hf.shared import DECODER_NAMES, translate_decoder
from plait.models.hf.source import Draft, Source
from plait.models.rows import reorder

_NAMES = MappingProxyType(
    {
        **DECODER_NAMES,
        "layers.{}.post_self_attn_layernorm": "blk.{}.post_attention_norm",
        "layers.{}.post_mlp_layernorm": "blk.{}.post_ffw_norm",
        "layers.{}.mlp.gate_up_proj": "blk.{}.ffn_up",
    }
)
_MOE_NAMES = MappingProxyType(
    {**DECODER_NAMES, **expert_names(), "layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm"}
)
_DEFAULTS = MappingProxyType({"rope_theta": 10_000, "head_dim": 128, "rms_norm_eps": 1.5625e-7})
_MOE_DEFAULTS = MappingProxyType(
    {
        "rope_theta": 10_000,
        "rms_norm_eps": 1e-5,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
    }
)


def _rotation(parts: Parts, *, adjacent: bool) -> tuple[Rope, bool]:
    """And whether it has several axes. A file with those always pairs the two halves of the rotated columns."""
    multi_axis = any(parts.settings.items("rope.dimension_sections", int, []))
    return rope(parts, axes="sectioned") if multi_axis else rope(parts, adjacent=adjacent), multi_axis


def build(parts: Parts) -> Network:
    rotation, multi_axis = _rotation(parts, adjacent=True)

    def between(layer: int, before: str, block: Block, after: str) -> Block:
        return sandwich(rms_norm(parts, f"blk.{layer}.{before}"), block, rms_norm(parts, f"blk.{layer}.{after}"))

    layers = [
        Layer(
            between(i, "attn_norm", attention(parts, i, rope=rotation), "post_attention_norm"),
            between(i, "ffn_norm", feed_forward(parts, i, gate="fused"), "post_ffw_norm"),
        )
        for i in range(parts.layers)
    ]
    return Network(layers, output_norm=rms_norm(parts, "output_norm"), multi_axis=multi_axis)


def _moe_layers(parts: Parts) -> Callable[[int], Layer]:
    feed, rotation = partial(mixture, score="sigmoid", normalize=False), _rotation(parts, adjacent=False)[0]
    qk_norm = f"blk.{parts.layers - 1}.attn_q_norm.weight" in parts.weights
    return decoder_layers(parts, rotation, feed=feed, feed_norm="post_attention_norm", qk_norm=qk_norm)


def build_moe(parts: Parts) -> Network:
    return stacked(parts, _moe_layers(parts), multi_axis=_rotation(parts, adjacent=False)[1])


def translate(draft: Draft) -> None:
    translate_decoder(draft, partial=0.5)


def translate_moe(draft: Draft) -> None:
    translate(draft)
    translate_experts(draft)


def translate_vision(draft: Draft) -> None:
    translate_decoder(draft, partial=1)
    translate_sections(draft, [8, 12, 12])


def arrange(draft: Draft) -> None:
    """transformers rotates neighbouring columns. With M-RoPE, GGUF puts the even ones first."""
    if not any(draft.settings.get("rope.dimension_sections", ())):
        return
    head_width, rotated = draft.settings["attention.key_length"], draft.settings["rope.dimension_count"]
    head = np.r_[0:rotated:2, 1:rotated:2, rotated:head_width]
    for name, tensor in draft.tensors.items():
        # A shape that does not fit is refused when the model is built.
        if (".attn_q." in name or ".attn_k." in name) and tensor.shape[0] % head_width == 0:
            draft.tensors[name] = reorder(tensor, np.arange(tensor.shape[0]).reshape(-1, head_width)[:, head].ravel())


def translate_vision_moe(draft: Draft) -> None:
    translate_moe(draft)
    translate_sections(draft, [8, 12, 12])


_MOE = Source("glm4_moe", _MOE_NAMES, translate_moe, _MOE_DEFAULTS, aliases=MTP_ALIASES, further=numbered_on)
_VISION = Source(
    "glm4v",
    _NAMES,
    translate_vision,
    {"rope_theta": 10_000, "rms_norm_eps": 1e-5},
    prefix=r"(model\.)?(language_model\.)?",
    ignored=r"visual\..*",
)
_VISION_MOE = replace(
    _VISION,
    model_type="glm4v_moe",
    names=_MOE_NAMES,
    translate=translate_vision_moe,
    defaults=_MOE_DEFAULTS,
    further=numbered_on,
)

GLM4 = Family(
    "glm4",
    build,
    (Source("glm4", _NAMES, translate, _DEFAULTS), _VISION),
    arrange=arrange,
    notes="GLM-4-0414 and GLM-Z1; GLM-4.1V, with images",
)
GLM4_MOE = Family(
    "glm4moe", build_moe, (_MOE, _VISION_MOE), mtp=Mtp(_moe_layers), notes="GLM-4.5 and GLM-4.6; GLM-4.5V, with images"
)
