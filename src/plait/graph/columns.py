"""Ops that rearrange a row's columns, or treat each column in its own way."""

from dataclasses import dataclass
from functools import cached_property

from plait.graph.ops import Node, require, require_shape
from plait.quant.tensor import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Columns(Node):
    """Cut a row into `runs` equal runs, such as heads, and keep `count` columns of each from `start` on."""

    x: Node
    start: int
    count: int
    runs: int = 1

    def check(self) -> None:
        fits = self.x.width % self.runs == 0 and 0 <= self.start < self.start + self.count <= self.x.width // self.runs
        require(fits, f"{self.runs} runs of {self.x.width} columns have no {self.count} from {self.start} on")

    @cached_property
    def width(self) -> int:
        return self.runs * self.count


@dataclass(frozen=True, eq=False, repr=False)
class Join(Node):
    """Cut both rows into `runs` equal runs, and follow each of x's with y's."""

    x: Node
    y: Node
    runs: int = 1

    def check(self) -> None:
        require(self.x.width % self.runs == self.y.width % self.runs == 0, f"cannot join rows in {self.runs} runs")

    @cached_property
    def width(self) -> int:
        return self.x.width + self.y.width


@dataclass(frozen=True, eq=False, repr=False)
class Gate(Node):
    """Cut a row into one run for each column of `gates`, and multiply the run by it."""

    x: Node
    gates: Node

    def check(self) -> None:
        require(self.width % self.gates.width == 0, f"{self.gates.width} gates cannot share {self.width} columns")


@dataclass(frozen=True, eq=False, repr=False)
class Affine(Node):
    """x * weight + bias, each repeated along the row if it is shorter. Either may be missing."""

    x: Node
    weight: Tensor | None = None
    bias: Tensor | None = None

    def check(self) -> None:
        for vector in filter(None, (self.weight, self.bias)):
            require(vector.width > 0 and self.width % vector.width == 0, f"{vector.name} does not divide {self.width}")
            require_shape(vector, vector.width)


@dataclass(frozen=True, eq=False, repr=False)
class Clamp(Node):
    """Each element, kept within bounds. A bound may be infinite."""

    x: Node
    low: float
    high: float
