"""The stack that most decoders share: attention and a gated FFN, each after an RMS norm."""

from collections.abc import Callable, Sequence

from plait.models.blocks.attention import attention, windows
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.norm import pre_norm, rms_norm
from plait.models.family import Block, Layer, Network, Parts


def decoder(
    parts: Parts,
    rope: Block | Sequence[Block | None],
    *,
    feed: Callable[[Parts, int], Block] = feed_forward,
    feed_norm: str = "ffn_norm",
    qk_norm: bool = False,
    residual_scale: float = 1.0,
    multi_axis: bool = False,
) -> Network:
    """`rope` is one for all layers, or one for each. `feed` builds a layer's FFN, which follows `feed_norm`."""
    ropes = rope if isinstance(rope, Sequence) else [rope] * parts.layers

    def residual(norm: str, block: Block) -> Block:
        return pre_norm(rms_norm(parts, norm), lambda x: block(x) * residual_scale)

    layers = [
        Layer(
            residual(f"blk.{i}.attn_norm", attention(parts, i, rope=ropes[i], window=window, qk_norm=qk_norm)),
            residual(f"blk.{i}.{feed_norm}", feed(parts, i)),
        )
        for i, window in enumerate(windows(parts))
    ]
    return Network(layers, output_norm=rms_norm(parts, "output_norm"), multi_axis=multi_axis)
