"""A vector for each row, kept in pages. It is how a drafting head gets the hidden state of the row before."""

from dataclasses import dataclass
from functools import cached_property

from plait.graph.columns import Columns
from plait.graph.ops import Node, Recall, Remember, require
from plait.graph.state import Paged

# A state must have keys. These are never read, and are as few as every kv_type can hold.
_KEY_WIDTH = 32


def shelf(layer: int, width: int) -> Paged:
    """A state that holds one vector for each row, rounded as values are. F16 ends at 65504, so norm it first."""
    return Paged(layer, 1, min(_KEY_WIDTH, width), width)


def shelve(x: Node, state: Paged) -> Remember:
    return Remember(Columns(x, 0, state.key_width), x, state)


@dataclass(frozen=True, eq=False, repr=False)
class Shelved(Node):
    """What a shelf holds for the row `back` rows before this one in its sequence, or zeros if there is none."""

    memory: Remember | Recall
    back: int = 1

    def check(self) -> None:
        state = self.memory.state
        require(state.heads == 1 and not (state.latent or state.window), "this state is no shelf")
        require(self.back in (0, 1), "only a row's own vector, or the one before it, can be read")

    @cached_property
    def width(self) -> int:
        return self.memory.state.value_width
