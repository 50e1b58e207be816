"""What the Gemmas share: a norm on both sides of each block, and token rows scaled by the root of the width."""

from collections.abc import Sequence

from plait.models.blocks.norm import rms_norm, sandwich
from plait.models.family import Block, Layer, Network, Parts

ACTIVATION = "gelu_pytorch_tanh"


def gemma_layer(parts: Parts, layer: int, mix: Block, feed: Block, *, feed_norm: bool = True) -> Layer:
    """Without `feed_norm`, `feed` normalises its own input."""
    name = f"blk.{layer}"
    before = rms_norm(parts, f"{name}.ffn_norm") if feed_norm else None
    return Layer(
        sandwich(rms_norm(parts, f"{name}.attn_norm"), mix, rms_norm(parts, f"{name}.post_attention_norm")),
        sandwich(before, feed, rms_norm(parts, f"{name}.post_ffw_norm")),
    )


def gemma_network(parts: Parts, layers: Sequence[Layer], logit_cap: float = 0.0) -> Network:
    """`logit_cap` is for files that give none."""
    return Network(
        layers,
        token_scale=parts.width**0.5,
        output_norm=rms_norm(parts, "output_norm"),
        logit_cap=parts.settings.number("final_logit_softcapping", logit_cap),
    )
