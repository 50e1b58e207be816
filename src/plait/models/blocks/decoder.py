"""The stack that most decoders share: attention and a gated FFN, each after an RMS norm."""

from plait.models.blocks.attention import attention, windows
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.norm import pre_norm, rms_norm
from plait.models.blocks.rope import Rope
from plait.models.family import Layer, Network, Parts


def decoder(parts: Parts, rope: Rope, *, qk_norm: bool = False, multi_axis: bool = False) -> Network:
    layers = [
        Layer(
            pre_norm(
                rms_norm(parts, f"blk.{i}.attn_norm"), attention(parts, i, rope=rope, window=window, qk_norm=qk_norm)
            ),
            pre_norm(rms_norm(parts, f"blk.{i}.ffn_norm"), feed_forward(parts, i, "silu")),
        )
        for i, window in enumerate(windows(parts))
    ]
    return Network(layers, output_norm=rms_norm(parts, "output_norm"), multi_axis=multi_axis)
