"""Sparse attention: an indexer chooses a few of a sequence's entries for each row, which attends only to those.

An entry is what a sparse state keeps for one row, or for each group of `Paged.every` rows. A row sees single rows as
in `Attend`, up to `Step.ends`. It sees a group once the group is whole, with this row as its last at the latest.
Groups that only stand for their rows are seen as those rows are.
"""

from dataclasses import dataclass
from functools import cached_property

from plait.graph.ops import Node, Recall, Remember, require, require_shape
from plait.graph.state import Paged
from plait.quant.tensor import Tensor


def index_keys(layer: int, width: int, every: int = 1) -> Paged:
    """The state that an indexer scores. Fill it with `Remember(keys, None, state)`."""
    return Paged(layer, 1, width, width, latent=True, sparse=True, every=every, name="index")


@dataclass(frozen=True, eq=False, repr=False)
class Choose(Node):
    """The numbers of the `count` entries with the highest scores, ascending, then -1 for each that is lacking.

    A score is the sum, over the heads of `queries`, of weight * relu(query @ key). With no `weights`, all are 1.
    Of equal scores the earlier entry wins. Groups that lie within the first `skipped` rows come last for later rows.
    With `ahead`, groups are in sight up to `Step.ends`, as `AttendChosen` needs of those that stand for their rows.
    """

    queries: Node
    weights: Node | None
    memory: Remember | Recall
    count: int
    skipped: int = 0
    ahead: bool = False

    def check(self) -> None:
        state = self.memory.state
        require(state.sparse and state.latent and not state.window, "an indexer's keys must be one sparse head")
        require(self.queries.width % state.key_width == 0, f"index keys do not divide {self.queries.width} columns")
        require(not self.weights or self.weights.width == self.heads, "an indexer needs one weight for each head")
        require(not self.cropped, "cropped rows cannot choose")

    @property
    def heads(self) -> int:
        return self.queries.width // self.memory.state.key_width

    @cached_property
    def width(self) -> int:
        return self.count


@dataclass(frozen=True, eq=False, repr=False)
class AttendChosen(Node):
    """`Attend` over the entries of `memory` that `chosen`, a `Choose`'s result, names; without it, over all in sight.

    Where the indexer scored groups of `span` rows and `memory` keeps single rows, each number stands for its group's
    rows, and `tail` adds those of the group that is not yet whole, up to `Step.ends`.
    `recent` is a second sparse state, of the same heads and with a window, whose rows join the same softmax. Its
    window hides no row of this row's own bidirectional span. With no `memory`, only those rows are seen.
    A row that sees nothing gives zeros. `sinks` and `skipped` are as in `Attend`; a group is skipped if all of it is.
    """

    queries: Node
    memory: Remember | Recall | None
    chosen: Node | None
    scale: float
    span: int = 1
    tail: bool = False
    recent: Remember | Recall | None = None
    sinks: Tensor | None = None
    skipped: int = 0

    def check(self) -> None:
        states, wanted = [memory.state for memory in self.memories], self.memories[0].width
        require_shape(self.sinks, self.heads)
        require(self.queries.width % wanted == 0, f"{self.queries.width} query columns for {wanted} key columns")
        alike = len({(state.heads, state.key_width, state.value_width, state.latent) for state in states}) == 1
        require(alike and all(state.sparse for state in states), "sparse attention needs sparse states of one shape")
        require(not (self.memory and self.memory.state.window), "rows cannot be chosen from a window")
        require(not self.recent or bool(self.recent.state.window), "recent rows need a window")
        require(not self.chosen or bool(self.memory), "there is nothing to choose from")
        require(self.span == 1 or (states[0].every == 1 and bool(self.chosen)), "only chosen rows come in spans")
        if isinstance(self.chosen, Choose):
            require(self.chosen.memory.state.every == self.span * states[0].every, "the indexer has other groups")
            require(self.chosen.ahead == (self.span > 1), "the indexer has other rows in sight")
        require(not self.cropped, "cropped rows cannot attend")

    @property
    def memories(self) -> list[Remember | Recall]:
        return [memory for memory in (self.memory, self.recent) if memory]

    @property
    def heads(self) -> int:
        return self.queries.width // self.memories[0].state.key_width

    @cached_property
    def width(self) -> int:
        return self.heads * self.memories[0].state.value_width
