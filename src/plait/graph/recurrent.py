"""Ops that carry a state of fixed size from each row of a sequence to the next. It starts as zeros."""

import math
from dataclasses import dataclass
from functools import cached_property

from plait.graph.ops import Node, require, require_shape
from plait.graph.state import Recurrent
from plait.quant.tensor import Tensor

_STRIP = 16


@dataclass(frozen=True, eq=False, repr=False)
class Recurrence(Node):
    """An op with a state of its own. Every backend lays that out alike, so a saved state can move between them."""

    layer: int
    x: Node

    def check(self) -> None:
        require(not self.cropped, "a recurrence cannot run on cropped rows")

    @property
    def state(self) -> Recurrent:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class Convolve(Recurrence):
    """Each column's sum over its last few rows, this one last, times `weight`, which is [columns, taps].

    The state is the rows before this one, oldest first: [taps - 1, columns]. `name` tells a layer's several apart.
    """

    weight: Tensor
    name: str = "convolution"

    def check(self) -> None:
        super().check()
        require(self.taps > 1, f"{self.weight.name} spans only one row")
        require_shape(self.weight, self.width, self.taps)

    @property
    def taps(self) -> int:
        return self.weight.width

    @cached_property
    def state(self) -> Recurrent:
        return Recurrent(self.layer, self.name, (self.taps - 1) * self.width)


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Recurrence):
    """Linear attention. Each head of `x` keeps a matrix S, [key_width, head_width], and for each row:

        S = decay * S;  S += outer(key, strength * news);  result = query @ S

    `decays` and `strengths` have a column for each head. Consecutive heads share a query and key or, if `tiled`, the
    heads cycle through them. The state is [heads, head_width / strip, key_width, strip]: columns of S never meet, so
    each strip of them can be walked alone.

    Where each head has its own key, `decays` may have a column for each of the keys': each row of S decays by its own.
    """

    queries: Node
    keys: Node
    decays: Node
    strengths: Node
    key_width: int
    tiled: bool = False

    def check(self) -> None:
        super().check()
        require(self.queries.width == self.keys.width, "queries and keys differ in width")
        by_key = self.decays.width == self.keys.width == self.heads * self.key_width
        require(self.decays.width == self.heads or by_key, "decays and strengths differ in number")
        fits = self.width % self.heads == self.keys.width % self.key_width == 0 and self.heads % self.key_heads == 0
        require(fits, f"{self.heads} heads cannot share {self.width} value and {self.keys.width} key columns")

    @property
    def heads(self) -> int:
        return self.strengths.width

    @property
    def key_heads(self) -> int:
        return self.keys.width // self.key_width

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def strip(self) -> int:
        return math.gcd(self.head_width, _STRIP)

    @cached_property
    def state(self) -> Recurrent:
        return Recurrent(self.layer, "scan", self.key_width * self.width)


class DeltaRule(Scan):
    """The gated delta rule. The news is what the decayed S gets wrong: x - key @ S."""


class Mamba2(Scan):
    """Mamba2's scan, whose C, B and time step are the query, key and strength. The news is x."""
