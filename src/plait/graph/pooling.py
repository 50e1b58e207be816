"""One vector for each group of a sequence's rows, made from pages, so that a drafting head can do it too."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from plait.graph.ops import Node, Remember, require, require_shape
from plait.graph.state import PAGE
from plait.quant.tensor import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Pooled(Node):
    """At the last row of each group of `count`, a summary of the group's vectors in a shelf. Other rows give zeros.

    "mean" is their mean, and "first" the first of them. With "gated", a vector is values and then as many gates, and
    each column is weighted by the softmax, over the group, of its gates plus `offsets`, which is [count, columns].
    """

    memory: Remember
    count: int
    kind: Literal["mean", "first", "gated"]
    offsets: Tensor | None = None

    def check(self) -> None:
        state = self.memory.state
        require(state.heads == 1 and not (state.latent or state.window or state.sparse), "this state is no shelf")
        require(PAGE % self.count == 0, f"groups of {self.count} rows do not divide a page of {PAGE}")
        require((self.kind == "gated") == (self.offsets is not None), "gates and offsets come together")
        require_shape(self.offsets, self.count, self.width)

    @cached_property
    def width(self) -> int:
        return self.memory.state.value_width // (2 if self.kind == "gated" else 1)
