"""Pooling each group of a sequence's rows into one, in a state of fixed size."""

from dataclasses import dataclass
from functools import cached_property

from plait.graph.ops import Node, require, require_shape
from plait.graph.recurrent import Recurrence
from plait.graph.state import Recurrent
from plait.quant.tensor import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Compress(Recurrence):
    """Each column's mean over the rows of this row's group so far, weighted by the softmax of gates plus offsets.

    `offsets` has a row for each place in a group. With `overlap`, rows are twice as wide as the result: the second
    half is for the row's own group, and the first for the next one.

    The state has a row that holds the place in the group. Then, for this group and any next one, it has three rows:
    the highest gate, the sum of the weights, and the weighted sum.
    """

    gates: Node
    offsets: Tensor
    overlap: bool
    name: str  # tells apart a layer's states

    def check(self) -> None:
        super().check()
        require(self.gates.width == self.x.width == self.halves * self.width, "values and gates differ in width")
        require_shape(self.offsets, self.offsets.rows, self.x.width)

    @property
    def halves(self) -> int:
        return 1 + self.overlap

    @cached_property
    def width(self) -> int:
        return self.x.width // self.halves

    @cached_property
    def state(self) -> Recurrent:
        return Recurrent(self.layer, self.name, (1 + 3 * self.halves) * self.width)
