"""Qwen's residual of several streams. A block reads their mean through a gate for each column, and adds to each."""

from collections.abc import Callable

from plait.graph.columns import Affine
from plait.graph.ops import Activate, Node
from plait.graph.streams import Mix
from plait.models.blocks.linear import paired, projection
from plait.models.blocks.norm import plain_norm
from plait.models.blocks.streams import mean, stream_count
from plait.models.family import Block, Parts

RANK = "hyper_connection.low_rank"


def stream_norm(parts: Parts, name: str) -> Block:
    """An RMS norm of each stream, with weights of its own."""
    weight = parts.weights.vector(f"{name}.weight", stream_count(parts) * parts.width)
    norm = plain_norm(parts, parts.width)
    return lambda x: Affine(norm(x), weight)


def _reading(parts: Parts, name: str) -> Callable[[Node, Node], Node]:
    """From the normed streams and their short projection."""
    count = stream_count(parts)
    up = projection(parts.weights, f"{name}_up", parts.settings.integer(RANK), count * parts.width)
    return lambda x, short: mean(x * Activate("sigmoid", up(Activate("silu", short * (1 / count)))), count)


def gated_connection(parts: Parts, name: str, block: Block) -> Block:
    """`block`, which needs no norm, in place of `x + block(x)`. `name` is such as blk.0.hc_attn."""
    count, norm, read = stream_count(parts), stream_norm(parts, f"{name}_norm"), _reading(parts, name)
    names, widths = (f"{name}_down", f"{name}_inject"), (parts.settings.integer(RANK), count)
    project = paired(parts.weights, names, f"{name}_down_inject", count * parts.width, widths)

    def connect(x: Node) -> Node:
        normed = norm(x)
        short, logits = project(normed)
        return x + Mix(block(read(normed, short)), Activate("sigmoid", logits * (1 / count)) * 2, 1)

    return connect


def gated_head(parts: Parts, name: str) -> Block:
    """Makes the streams one. It stands in for a last norm."""
    norm, read = stream_norm(parts, f"{name}_norm"), _reading(parts, name)
    down = projection(parts.weights, f"{name}_down", stream_count(parts) * parts.width, parts.settings.integer(RANK))

    def collapse(x: Node) -> Node:
        normed = norm(x)
        return read(normed, down(normed))

    return collapse
