"""Attention, with grouped heads and, as a family chooses, QK-norm, RoPE and a sliding window."""

from plait.graph.ops import Attend, Node, Remember
from plait.graph.state import Paged
from plait.models.blocks.linear import projection, unfused
from plait.models.blocks.norm import rms_norm
from plait.models.family import Block, Parts


def windows(parts: Parts, *, period: int = 0, full_first: bool = False) -> list[int | None]:
    """Each layer's window. Unless the file says otherwise, one layer in `period` has none; with 0, all have one."""
    settings, key = parts.settings, "attention.sliding_window_pattern"
    size = settings.integer("attention.sliding_window", 0, low=0)
    if isinstance(settings.get(key, period), list):
        sliding = [bool(flag) for flag in settings.items(key, int, count=parts.layers)]
    else:
        period = settings.integer(key, period, low=0)
        full = 0 if full_first else period - 1
        sliding = [not period or layer % period != full for layer in range(parts.layers)]
    # Without causality, the file's number is the whole width, half of it on each side of the row.
    window = size if parts.causal else size // 2 + 1
    return [window if size and slides else None for slides in sliding]


def state(parts: Parts, layer: int, window: int | None = None) -> Paged:
    """An encoder reads a whole sequence in one step and keeps nothing, so its layers take turns at the same pages."""
    return Paged(layer if parts.causal else 0, parts.key_heads, parts.key_width, parts.value_width, window)


def attention(
    parts: Parts, layer: int, *, rope: Block | None = None, window: int | None = None, qk_norm: bool = False
) -> Block:
    name, weights = f"blk.{layer}.attn", parts.weights
    widths = (parts.heads * parts.key_width, parts.key_heads * parts.key_width, parts.key_heads * parts.value_width)
    if f"{name}_qkv.weight" in weights:
        query, key, value = unfused(weights, f"{name}_qkv", parts.width, widths)
    else:
        named = zip("qkv", widths, strict=True)
        query, key, value = (projection(weights, f"{name}_{part}", parts.width, width) for part, width in named)
    output = projection(weights, f"{name}_output", parts.heads * parts.value_width, parts.width)
    norms = [rms_norm(parts, f"{name}_{part}_norm", parts.key_width) for part in "qk"] if qk_norm else None
    memory = state(parts, layer, window)
    scale = parts.settings.number("attention.scale", 0) or parts.key_width**-0.5

    def attend(x: Node) -> Node:
        queries, keys = query(x), key(x)
        if norms:
            queries, keys = norms[0](queries), norms[1](keys)
        if rope:
            queries, keys = rope(queries), rope(keys)
        return output(Attend(queries, Remember(keys, value(x), memory), scale))

    return attend
