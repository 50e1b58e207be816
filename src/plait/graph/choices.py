"""Ops by which a row's token or kind chooses its weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from plait.graph.experts import Route
from plait.graph.ops import Linear, Node, require

# Among the tokens of `Marks`, any embedding row.
EMBEDDING = -1
_NO_ROW = -2


@dataclass(frozen=True, eq=False, repr=False)
class Marks(Node):
    """A column for each group of tokens: 1 if the row's token is in it, and else 0. A group may be empty."""

    groups: tuple[tuple[int, ...], ...]
    by: ClassVar = "token"

    @cached_property
    def width(self) -> int:
        return len(self.groups)

    @cached_property
    def members(self) -> tuple[int, ...]:
        """Each group's first token, then each one's second, and so on. A group that has run out matches no row."""
        depth = max(1, *map(len, self.groups))
        return tuple(group[i] if i < len(group) else _NO_ROW for i in range(depth) for group in self.groups)


@dataclass(frozen=True, eq=False, repr=False)
class Digits(Node):
    """The 32 binary digits of one more than a row's position on an axis, lowest first."""

    axis: int = 0

    @cached_property
    def width(self) -> int:
        return 32


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearFor(Linear):
    """A product for only the rows that `route` gives to `expert`. The others cost nothing, and hold rubbish.

    Unlike a stack's, the experts' matrices may differ in type. It takes no bias.
    """

    route: Route
    expert: int

    def check(self) -> None:
        super().check()
        require(not self.bias, f"{self.weight.name} cannot have a bias")
        require(self.route.slots == 1 and self.expert < self.route.experts, f"no row can choose {self.weight.name}")

    @property
    def slots(self) -> int:
        return 1

    @property
    def homes(self) -> tuple[int, ...]:
        """For each expert, the place of its matrix in `weight`, or -1."""
        return tuple(0 if expert == self.expert else -1 for expert in range(self.route.experts))


@dataclass(frozen=True, eq=False, repr=False)
class Either(Node):
    """x in the rows whose first choice is expert 0, and y in the rest. The other's row is not read."""

    x: Node
    y: Node
    route: Route

    def check(self) -> None:
        require(self.x.width == self.y.width, f"cannot choose between widths {self.x.width} and {self.y.width}")
