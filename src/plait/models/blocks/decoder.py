"""The stack that most decoders share: attention and a gated FFN, each after an RMS norm."""

from collections.abc import Callable, Sequence
from typing import Any

from plait.graph.columns import Columns, Join
from plait.graph.ops import Node
from plait.models.blocks.attention import attention, windows
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.norm import pre_norm, rms_norm
from plait.models.family import Block, Layer, Network, Parts


def serial(
    parts: Parts, layer: int, mix: Block, feed: Block, *, feed_norm: str = "ffn_norm", residual_scale: float = 1.0
) -> Layer:
    """Each block in turn adds to the row, after an RMS norm of its own."""

    def residual(norm: str, block: Block) -> Block:
        return pre_norm(rms_norm(parts, f"blk.{layer}.{norm}"), lambda x: block(x) * residual_scale)

    return Layer(residual("attn_norm", mix), residual(feed_norm, feed))


def parallel(norm: Block, mix: Block, feed: Block) -> Layer:
    """Both blocks read one norm of the layer's input. That travels beside the row, so that cropping drops both."""

    def mixed(x: Node) -> Node:
        normed = norm(x)
        return Join(x + mix(normed), normed)

    def fed(both: Node) -> Node:
        width = both.width // 2
        return Columns(both, 0, width) + feed(Columns(both, width, width))

    return Layer(mixed, fed)


def decoder_layers(
    parts: Parts,
    rope: Block | Sequence[Block | None],
    *,
    feed: Callable[[Parts, int], Block] = feed_forward,
    feed_norm: str = "ffn_norm",
    residual_scale: float = 1.0,
    recurrent: Callable[[Parts, int], Block] | None = None,
    **options: Any,
) -> Callable[[int], Layer]:
    """`rope` is one for all layers, or one for each. `feed` builds a layer's FFN, which follows `feed_norm`.

    `recurrent` builds what stands in for attention in the layers that have no key heads. `options` are `attention`'s.
    """
    ropes = rope if isinstance(rope, Sequence) else [rope] * parts.layers
    spans = windows(parts)

    def mix(layer: int) -> Block:
        if recurrent and not parts.per_layer("attention.head_count_kv", parts.heads)[layer]:
            return recurrent(parts, layer)
        return attention(parts, layer, rope=ropes[layer], window=spans[layer], **options)

    return lambda i: serial(parts, i, mix(i), feed(parts, i), feed_norm=feed_norm, residual_scale=residual_scale)


def stacked(parts: Parts, layer: Callable[[int], Layer], *, multi_axis: bool = False) -> Network:
    """Every layer, and then an RMS norm."""
    layers = [layer(i) for i in range(parts.layers)]
    return Network(layers, output_norm=rms_norm(parts, "output_norm"), multi_axis=multi_axis)


def decoder(parts: Parts, rope: Block | Sequence[Block | None], *, multi_axis: bool = False, **options: Any) -> Network:
    """`options` are those of `decoder_layers`."""
    return stacked(parts, decoder_layers(parts, rope, **options), multi_axis=multi_axis)
