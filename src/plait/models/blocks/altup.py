"""AltUp: a residual of several streams, of which a layer computes the first. It predicts and corrects the others."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from plait.graph.columns import Affine, Columns, Gate, Join
from plait.graph.ops import Activate, Linear, Magnitude, Node
from plait.graph.streams import MAX_STREAMS, Mix
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import rms_norm
from plait.models.blocks.streams import repeated
from plait.models.family import Block, Layer, Parts
from plait.models.rows import derived, one_of, reorder
from plait.quant.tensor import Tensor

_LEAST_MEAN_SQUARE = 1e-5


class AltUp:
    def __init__(self, parts: Parts) -> None:
        parts.settings.expect("altup.active_idx", 0)
        self._parts, self._width = parts, parts.width
        self.count = parts.settings.integer("altup.num_inputs", 4, low=2, high=MAX_STREAMS)
        self._spreading, self._merging = self._squares("altup_proj"), self._squares("altup_unembd_proj")

    def _squares(self, name: str) -> list[Tensor]:
        """A matrix for each stream but the first."""
        stack = self._parts.weights.stack(f"{name}.weight", self.count - 1, self._width, self._width)
        return [one_of(stack, index) for index in range(self.count - 1)]

    def _stream(self, x: Node, index: int = 0) -> Node:
        return Columns(x, index * self._width, self._width)

    def spread(self, x: Node) -> Node:
        size = Magnitude(x)
        return reduce(Join, (_resized(Linear(x, square), size) for square in self._spreading), x)

    def merge(self, x: Node) -> Node:
        first = self._stream(x)
        size, numbered = Magnitude(first), enumerate(self._merging, 1)
        others = (_resized(Linear(self._stream(x, index), square), size) for index, square in numbered)
        return sum(others, first) * (1 / self.count)

    def layer(self, layer: int, mix: Block, feed: Block, term: Callable[[Node, Node], Node]) -> Layer:
        """`mix` and `feed` take the first stream. `term` makes of it, and the side input, an addend for the others."""
        name, weights, count, width = f"blk.{layer}.altup", self._parts.weights, self.count, self._width
        norm = rms_norm(self._parts, f"{name}_router_norm")
        router = projection(weights, f"{name}_router", width, count, exact=True)
        predicting = _by_source(weights.matrix(f"{name}_predict_coef.weight", count**2, count, exact=True))
        correcting = weights.matrix(f"{name}_correct_coef.weight", count, count, exact=True)
        identity, ones = Tensor.of("identity", np.eye(count).ravel()), Tensor.of("ones", np.ones(count))
        gains = weights.vector(f"{name}_correct_scale.weight", width)

        def route(x: Node) -> Node:
            return Activate("tanh", router(norm(x)) * (1 / width))

        def predict(x: Node) -> Node:
            predicted = Mix(x, Linear(route(self._stream(x)), predicting, identity), count)
            # The result rides along as one more stream, since rows may be dropped before `correct`.
            return Join(predicted, mix(self._stream(predicted)))

        def correct(x: Node) -> Node:
            result = feed(self._stream(x, count))
            error = result + self._stream(x) * -1
            return Columns(x, 0, count * width) + Mix(error, Linear(route(result), correcting, ones), 1)

        def finish(x: Node, given: Node) -> Node:
            first, others = self._stream(x), Columns(x, width, (count - 1) * width)
            return Join(first, others + repeated(term(Affine(first, gains), given), count - 1))

        return Layer(predict, correct, finish)


def _resized(x: Node, size: Node) -> Node:
    return Gate(x, size * Magnitude(x, floor=_LEAST_MEAN_SQUARE, reciprocal=True))


def _by_source(stored: Tensor) -> Tensor:
    """Files group the square's entries by the stream that they make, and `Mix` by the one that they weigh."""
    order = np.arange(stored.rows).reshape(stored.width, -1).T.ravel()
    return derived(reorder(stored, order), stored, "[by source]", lambda pair: replace(pair, b=pair.b[order]))
