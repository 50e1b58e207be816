"""What the runtime asks of a backend."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from plait.graph.graph import Graph
from plait.graph.state import State
from plait.graph.step import Step
from plait.memory.experts import ExpertCache
from plait.quant.layouts import Layout
from plait.quant.tensor import Tensor

# Called with the bytes done and the bytes in all.
Progress = Callable[[int, int], None]


class Plan(Protocol):
    def run(self, step: Step) -> dict[str, NDArray[np.float32]]:
        """The graph's outputs for any number of rows, in arrays that the caller may keep."""


@runtime_checkable
class Pipelined(Plan, Protocol):
    """A plan that works on `depth` steps at once. Steps and page copies take effect in the order of their calls."""

    depth: int

    def start(self, step: Step) -> Callable[[], dict[str, NDArray[np.float32]]]:
        """Returns at once, with a function that waits for the step's outputs."""


class Storage(Protocol):
    """The memory of one context, in three pools: pages, pages of states with a window, and slots of recurrent ones.

    A number names the same rows, or the same moment, in every state of its pool.
    """

    def plan(self, graph: Graph) -> Plan:
        """Lower a graph whose states are among this storage's."""

    def copy(self, source: int, target: int, windowed: bool = False) -> None:
        """Copy a page, in every state without a window, or else in every state with one."""

    def read(self, state: State, pages: Sequence[int]) -> NDArray[np.uint8]:
        """[len(pages) * PAGE, bytes]: each row's keys, then its values, as GGUF would store them in `kv_type`.

        For a recurrent state `pages` are slots, and each gives one row.
        """

    def write(self, state: State, pages: Sequence[int], rows: NDArray[np.uint8]) -> None:
        """The reverse of `read`."""


class Backend(Protocol):
    """Holds one model's weights. Its plans may be run from several threads; they take turns."""

    # Whether results are copied from another memory, so that it pays to shorten them there with `Largest`.
    remote: bool
    # Whether GPUs do all the work, so that hundreds of rows take little longer than one.
    accelerated: bool
    # One for each tier that `cache_experts` has set up.
    expert_caches: Sequence[ExpertCache]

    def cache_experts(self, stacks: Sequence[Tensor], budget: int) -> None:
        """Keep at most `budget` bytes of these stacks, and fetch the rest as steps need them. Call it before `load`."""

    def load(self, graph: Graph, progress: Progress | None = None) -> None:
        """Read and pack the graph's weights. `Storage.plan` loads any that are still missing."""

    def free_bytes(self) -> int:
        """How much memory is left for pages."""

    def storage(
        self, states: Sequence[State], pages: int, kv_type: Layout, window_pages: int = 0, slots: int = 0
    ) -> Storage:
        """Pools of these sizes, with keys and values rounded to F16 or Q8_0. `window_pages` defaults to `pages`."""

    def close(self) -> None:
        """Stop the threads and let go of the weights."""
