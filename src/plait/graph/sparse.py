"""Sparse attention: an indexer chooses a few of a sequence's entries for each row, which attends only to those.

An entry is what a sparse state keeps for one row, or for each group of `Paged.every` rows. A row sees single rows as
in `Attend`, up to `Step.ends`. It sees a group once the group is whole, with this row as its last at the latest.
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
    """

    queries: Node
    weights: Node | None
    memory: Remember | Recall
    count: int
    skipped: int = 0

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
    rows, and `tail` adds those of the group that is not yet whole, up to this row.
    `recent` is a second sparse state, of the same heads and with a window, whose rows join the same softmax.
    A row that sees nothing gives zeros. `sinks` and `skipped` are as in `Attend`; only single rows are skipped.
    """

    queries: Node
    memory: Remember | Recall
    chosen: Node | None
    scale: float
    span: int = 1
    tail: bool = False
    recent: Remember | Recall | None = None
    sinks: Tensor | None = None
    skipped: int = 0

    def check(self) -> None:
        state, wanted = self.memory.state, self.memory.width
        require_shape(self.sinks, self.heads)
        require(state.sparse and not state.window, "chosen rows must come from a sparse state with no window")
        require(self.queries.width % wanted == 0, f"{self.queries.width} query columns for {wanted} key columns")
        require(self.span == 1 or (state.every == 1 and self.chosen is not None), "only chosen rows come in spans")
        require(not self.cropped, "cropped rows cannot attend")
        if self.recent:
            other = self.recent.state
            alike = len({(s.heads, s.key_width, s.value_width, s.latent) for s in (state, other)}) == 1
            require(alike and other.sparse and bool(other.window), "recent rows must be sparse, alike and in a window")

    @property
    def heads(self) -> int:
        return self.queries.width // self.memory.state.key_width

    @cached_property
    def width(self) -> int:
        return self.heads * self.memory.state.value_width
