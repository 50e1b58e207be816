"""Ops that add low-rank terms to a result, each row at scales of its own: `Shrink` or `Pick`, and then `Expand`.

The scales are a node like any other, so a model may also compute them, and so choose built-in terms by row.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

from plait.adapter import LowRank
from plait.graph.experts import Route
from plait.graph.ops import Node, require
from plait.quant.tensor import Tensor

# Each term's part of a shrunk row starts at a multiple of this.
RANK_STEP = 16


class Term(NamedTuple):
    column: int  # of the scales
    pair: LowRank


@dataclass(frozen=True, eq=False, repr=False)
class Scales(Node):
    """`Step.scales`."""

    count: int

    @cached_property
    def width(self) -> int:
        return self.count


@dataclass(frozen=True, eq=False, repr=False)
class Factor(Node):
    """One half of some terms. A row takes no part in a term whose scale for it is 0.

    `weight` is the tensor that they change, which is not read. For a stack, each of a row's slots takes its expert's
    factors, as in `ExpertLinear`.
    """

    weight: Tensor | None
    terms: tuple[Term, ...]
    scales: Node
    route: Route | None

    def check(self) -> None:
        require(all(0 <= term.column < self.scales.width for term in self.terms), "a term has no scale")

    @property
    def slots(self) -> int:
        if self.route:
            return self.route.slots
        return self.weight.shape[0] if self.weight and len(self.weight.shape) == 3 else 1

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """Where each term is in one slot of a shrunk row, and last that slot's width."""
        return tuple(accumulate((-(-term.pair.rank // RANK_STEP) * RANK_STEP for term in self.terms), initial=0))

    @cached_property
    def width(self) -> int:
        return self.slots * self.starts[-1]


@dataclass(frozen=True, eq=False, repr=False)
class Shrink(Factor):
    """scale * gain * x @ a.T for each slot and term. `x` is one input for all the slots, or one for each."""

    x: Node

    def check(self) -> None:
        super().check()
        fits = all(term.pair.a.shape[-2:] == (term.pair.rank, self.columns) for term in self.terms)
        require(fits and self.x.width in (self.columns, self.slots * self.columns), "a term does not fit its input")

    @property
    def columns(self) -> int:
        return int(self.terms[0].pair.a.shape[-1])


@dataclass(frozen=True, eq=False, repr=False)
class Pick(Factor):
    """`Shrink` of the one-hot row that a `Lookup` by the same index stands for. With no index, each `a` is [rank, 1].

    By token, an embedding row gives zeros.
    """

    by: Literal["token", "token_or_first", "position", "tag"] | None


@dataclass(frozen=True, eq=False, repr=False)
class Expand(Factor):
    """y + shrunk @ b.T for each slot, term after term. A row in no term keeps its bits.

    Backends add in place, so nothing else may read `y`. Its columns past those of the terms are left as they are.
    """

    shrunk: Node
    y: Node

    def check(self) -> None:
        super().check()
        fits = all(term.pair.b.shape[-2] == self.columns for term in self.terms)
        fits &= self.shrunk.width == self.slots * self.starts[-1]
        require(fits and self.slots * self.columns <= self.width, "a term does not fit its output")

    @property
    def columns(self) -> int:
        return int(self.terms[0].pair.b.shape[-2])

    @cached_property
    def width(self) -> int:
        return self.y.width
