"""GLM-4, with a norm on each side of every block, and GLM-4.5's mixture of experts. Both rotate half of a head."""

from functools import partial
from types import MappingProxyType

from plait.models.blocks.attention import attention
from plait.models.blocks.decoder import decoder
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.moe import mixture
from plait.models.blocks.norm import rms_norm, sandwich
from plait.models.blocks.rope import rope
from plait.models.family import Block, Family, Layer, Network, Parts
from plait.models.hf.experts import expert_names, translate_experts
from plait.models.hf.shared import DECODER_NAMES, translate_decoder
from plait.models.hf.source import Draft, Source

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


def build(parts: Parts) -> Network:
    rotation = rope(parts, adjacent=True)

    def between(layer: int, before: str, block: Block, after: str) -> Block:
        return sandwich(rms_norm(parts, f"blk.{layer}.{before}"), block, rms_norm(parts, f"blk.{layer}.{after}"))

    layers = [
        Layer(
            between(i, "attn_norm", attention(parts, i, rope=rotation), "post_attention_norm"),
            between(i, "ffn_norm", feed_forward(parts, i, gate="fused"), "post_ffw_norm"),
        )
        for i in range(parts.layers)
    ]
    return Network(layers, output_norm=rms_norm(parts, "output_norm"))


def build_moe(parts: Parts) -> Network:
    feed, qk_norm = partial(mixture, score="sigmoid", normalize=False), "blk.0.attn_q_norm.weight" in parts.weights
    return decoder(parts, rope(parts), feed=feed, feed_norm="post_attention_norm", qk_norm=qk_norm)


def translate(draft: Draft) -> None:
    translate_decoder(draft, partial=0.5)


def translate_moe(draft: Draft) -> None:
    translate(draft)
    translate_experts(draft)


GLM4 = Family("glm4", build, (Source("glm4", _NAMES, translate, _DEFAULTS),), notes="GLM-4-0414 and GLM-Z1")
GLM4_MOE = Family(
    "glm4moe",
    build_moe,
    (
        Source(
            "glm4_moe", _MOE_NAMES, translate_moe, _MOE_DEFAULTS, aliases={"num_mtp_layers": "num_nextn_predict_layers"}
        ),
    ),
    notes="GLM-4.5 and GLM-4.6",
)
