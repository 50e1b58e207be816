"""Ops that choose weights by row. A row has a few *slots*, side by side in its columns, each with its own expert."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from plait.graph.ops import Node, require, require_shape
from plait.quant.tensor import Tensor

Score = Literal["softmax", "sigmoid", "root_softplus"]


@dataclass(frozen=True, eq=False, repr=False)
class Route(Node):
    """Choose `slots` experts for each row. The result is their weights, best first, then their numbers.

    1. Scores are the softmax, the sigmoid or the root of the softplus of `logits`. Experts are ranked by score plus
       `bias`; ties go to the first.
    2. With `groups`, only the experts in the `groups_kept` best groups may be chosen. A group is worth the sum of its
       `group_best` highest ranks.
    3. A chosen expert's weight is its score, divided by the chosen scores' sum if `normalize`, times `scale`, times
       its entry in `scales`.

    `listed` gives a row's experts, in place of the ranking. One that it names twice weighs double, and leaves a slot to
    another with no weight. A row whose `media` is not 0 is ranked all the same, with `media_bias` if there is one.
    """

    logits: Node
    slots: int
    score: Score = "softmax"
    normalize: bool = True
    scale: float = 1.0
    bias: Tensor | None = None
    scales: Tensor | None = None
    groups: int = 1
    groups_kept: int = 1
    group_best: int = 2
    listed: Node | None = None
    media: Node | None = None
    media_bias: Tensor | None = None

    def check(self) -> None:
        experts = self.experts
        require(1 <= self.groups_kept <= self.groups and experts % self.groups == 0, f"{self.groups} expert groups")
        size = experts // self.groups
        require(
            self.slots <= size * self.groups_kept, f"cannot choose {self.slots} of {size * self.groups_kept} experts"
        )
        require(self.groups == 1 or 1 <= self.group_best <= size, f"expert groups of {size} are too small")
        require_shape(self.bias, experts)
        require_shape(self.scales, experts)
        require_shape(self.media_bias, experts)
        require(not self.listed or (self.listed.width, self.groups) == (self.slots, 1), "listed experts do not fit")
        require(self.media.width == 1 if self.media else not self.media_bias, "a row's kind must be one column")

    @property
    def experts(self) -> int:
        return self.logits.width

    @cached_property
    def width(self) -> int:
        return 2 * self.slots


@dataclass(frozen=True, eq=False, repr=False)
class ExpertLinear(Node):
    """For each slot, x @ weight[expert].T + bias[expert]. `weight` is [experts, outputs, inputs].

    `x` is one input for all the slots, or one for each. With no route, slot i takes expert i: a matrix for each head.
    With `blank`, expert 0's matrix counts as zeros, and costs nothing.
    """

    x: Node
    weight: Tensor
    route: Route | None
    bias: Tensor | None = None
    blank: bool = False

    def check(self) -> None:
        experts, outputs, inputs = self.weight.shape
        require(not self.route or self.route.experts == experts, f"{self.weight.name} has {experts} experts")
        require(self.x.width in (inputs, self.slots * inputs), f"{self.weight.name} cannot take {self.x.width} columns")
        require_shape(self.bias, experts, outputs)

    @property
    def sparse(self) -> bool:
        """Whether these are a mixture's experts, which are worth keeping out of fast memory. Adapters are not."""
        return bool(self.route) and not self.blank

    @property
    def slots(self) -> int:
        return self.route.slots if self.route else self.weight.shape[0]

    @cached_property
    def width(self) -> int:
        require(
            len(self.weight.shape) == 3, f"{self.weight.name} is {list(self.weight.shape)}, not a stack of matrices"
        )
        return self.slots * self.weight.shape[1]


@dataclass(frozen=True, eq=False, repr=False)
class Blend(Node):
    """The sum of a row's slots, each times its weight, in slot order."""

    x: Node
    route: Route

    def check(self) -> None:
        require(self.x.width % self.route.slots == 0, f"{self.x.width} columns are not {self.route.slots} slots")

    @cached_property
    def width(self) -> int:
        return self.x.width // self.route.slots


@dataclass(frozen=True, eq=False, repr=False)
class Chosen(Node):
    """For each slot, its expert's entry in `values`."""

    route: Route
    values: Tensor

    def check(self) -> None:
        require_shape(self.values, self.route.experts)

    @cached_property
    def width(self) -> int:
        return self.route.slots
