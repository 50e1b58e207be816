"""Hyper-connections: a residual of several streams, which each block reads from, writes to and stirs."""

from collections.abc import Sequence

import numpy as np

from plait.graph.columns import Affine, Columns, Join
from plait.graph.ops import Activate, Node
from plait.graph.streams import MAX_STREAMS, Mix, Shares
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import plain_norm, rms_norm
from plait.models.family import Block, Layer, Parts
from plait.quant.tensor import Tensor

_EPS = "hyper_connection.epsilon"
_MAX_ROUNDS = 1000


def stream_count(parts: Parts) -> int:
    return parts.settings.integer("hyper_connection.count", high=MAX_STREAMS)


def repeated(x: Node, count: int) -> Node:
    """The same row in every stream."""
    if count == 1:
        return x
    half = repeated(x, count // 2)
    return Join(Join(half, half), x) if count % 2 else Join(half, half)


def mean(x: Node, count: int) -> Node:
    return Mix(x, None, count) * (1 / count) if count > 1 else x


def _logits(parts: Parts, name: str, counts: Sequence[int]) -> Block:
    """Logits from all the streams together. Each of `counts` is a run of them with one scale."""
    weights, width = parts.weights, stream_count(parts) * parts.width
    norm, project = plain_norm(parts, width), projection(weights, f"{name}_fn", width, sum(counts), exact=True)
    scales = weights.vector(f"{name}_scale.weight", len(counts))
    spread = Tensor.of(scales.name, np.repeat(scales.floats(), counts))
    bias = weights.vector(f"{name}_base.weight", sum(counts))
    return lambda x: Affine(project(norm(x)), spread, bias)


def _connection(parts: Parts, name: str, block: Block) -> Block:
    """`block` in place of `x + block(x)`. `name` is such as blk.0.hc_attn."""
    count, eps = stream_count(parts), parts.settings.number(_EPS)
    rounds = parts.settings.integer("hyper_connection.sinkhorn_iterations", high=_MAX_ROUNDS)
    logits = _logits(parts, name, (count, count, count * count))

    def connect(x: Node) -> Node:
        shares = Shares(logits(x), count, rounds, eps)
        result = block(Mix(x, Columns(shares, 0, count), count))
        # The result is mixed in as one more stream.
        return Mix(Join(x, result), Columns(shares, count, (count + 1) * count), count + 1)

    return connect


def hyper_layer(parts: Parts, layer: int, mix: Block, feed: Block) -> Layer:
    """Each block in turn, after an RMS norm of its own and within a hyper-connection."""

    def connected(kind: str, block: Block) -> Block:
        norm = rms_norm(parts, f"blk.{layer}.{kind}_norm")
        return _connection(parts, f"blk.{layer}.hc_{kind}", lambda x: block(norm(x)))

    return Layer(connected("attn", mix), connected("ffn", feed))


def hyper_head(parts: Parts, name: str) -> Block:
    """The streams' sum, with learned shares."""
    count, eps = stream_count(parts), Tensor.of("eps", np.full(1, parts.settings.number(_EPS)))
    logits = _logits(parts, name, (count,))
    return lambda x: Mix(x, Affine(Activate("sigmoid", logits(x)), None, eps), count)
