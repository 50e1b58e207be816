"""The stack that most decoders share: attention and a gated FFN, each after an RMS norm."""

from collections.abc import Callable, Sequence
from typing import Any

from plait.models.blocks.attention import attention, windows
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.norm import pre_norm, rms_norm
from plait.models.family import Block, Layer, Network, Parts


def decoder_layers(
    parts: Parts,
    rope: Block | Sequence[Block | None],
    *,
    feed: Callable[[Parts, int], Block] = feed_forward,
    feed_norm: str = "ffn_norm",
    qk_norm: bool = False,
    residual_scale: float = 1.0,
) -> Callable[[int], Layer]:
    """`rope` is one for all layers, or one for each. `feed` builds a layer's FFN, which follows `feed_norm`."""
    ropes = rope if isinstance(rope, Sequence) else [rope] * parts.layers

    def residual(norm: str, block: Block) -> Block:
        return pre_norm(rms_norm(parts, norm), lambda x: block(x) * residual_scale)

    spans = windows(parts)
    return lambda i: Layer(
        residual(f"blk.{i}.attn_norm", attention(parts, i, rope=ropes[i], window=spans[i], qk_norm=qk_norm)),
        residual(f"blk.{i}.{feed_norm}", feed(parts, i)),
    )


def stacked(parts: Parts, layer: Callable[[int], Layer], *, multi_axis: bool = False) -> Network:
    """Every layer, and then an RMS norm."""
    layers = [layer(i) for i in range(parts.layers)]
    return Network(layers, output_norm=rms_norm(parts, "output_norm"), multi_axis=multi_axis)


def decoder(parts: Parts, rope: Block | Sequence[Block | None], *, multi_axis: bool = False, **options: Any) -> Network:
    """`options` are those of `decoder_layers`."""
    return stacked(parts, decoder_layers(parts, rope, **options), multi_axis=multi_axis)
