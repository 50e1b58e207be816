"""A stage: a backend on another machine, whose actor is replaced when it dies."""

import pickle
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.backends.base import Progress
from plait.cluster.link import Link, Ref
from plait.cluster.machines import Machine, roomiest
from plait.errors import LostError, PlaitError, UnavailableError, UnsupportedError
from plait.graph.graph import Graph
from plait.graph.state import State
from plait.graph.step import Step
from plait.memory.experts import ExpertCache
from plait.placement.pieces import Floats
from plait.quant.layouts import Layout
from plait.quant.tensor import Tensor

# For so long after a stage dies, steps wait for its successor. After that they fail at once.
PATIENCE_SECONDS = 20
_LOOK_SECONDS = 2


class Stage:
    """`all_stages` are the model's stages, which this one joins. Call `start` once they have all joined."""

    remote = accelerated = False
    expert_caches: Sequence[ExpertCache] = ()

    def __init__(self, all_stages: list["Stage"], threads: int | None, notify: Callable[[str], None] | None) -> None:
        self._all, self._threads, self._notify = all_stages, threads, notify or (lambda line: None)
        self.machine = self._free_machine()
        all_stages.append(self)
        self._number = len(all_stages)
        self._matrices: dict[Tensor, None] = {}
        self._link = self._newest = Link(self.name, self.machine)
        self._changed = threading.Condition()  # guards the next two, and both links
        self._lost_at: float | None = None
        self._closed = False
        self._keeper = threading.Thread(target=self._keep, name="plait-stage", daemon=True)

    @property
    def name(self) -> str:
        return f"stage {self._number} on {self.machine.address}"

    @property
    def _sharers(self) -> int:
        return sum(stage.machine.id == self.machine.id for stage in self._all)

    def _free_machine(self) -> Machine:
        return roomiest(stage.machine for stage in self._all if stage is not self)

    def start(self) -> None:
        self._link.start(self._threads, self._sharers)
        self._keeper.start()

    def link(self) -> Link:
        """The actor that is thought to live."""
        if not self._link.lost.is_set():
            return self._link
        with self._changed:
            self._lost_at = self._lost_at or time.monotonic()
            left = self._lost_at + PATIENCE_SECONDS - time.monotonic()
            self._changed.wait_for(lambda: self._closed or not self._link.lost.is_set(), left)
            if self._link.lost.is_set():
                raise UnavailableError(f"stage {self._number} has died, and is being started again")
            return self._link

    def _keep(self) -> None:
        while not self._closed:
            with suppress(LostError):
                while not self._link.lost.wait(_LOOK_SECONDS):
                    self._link.tidy()
            with self._changed:
                if self._closed:
                    return
                self._lost_at = self._lost_at or time.monotonic()
            self._notify(f"{self.name} has died")
            told = None
            while not self._closed:
                try:
                    self._replace()
                    break
                # This thread is the only way back, so nothing may end it.
                except Exception as error:
                    with self._changed:
                        if not self._closed:
                            self._newest.end()
                            if told != (told := f"stage {self._number} cannot start yet: {error}"):
                                self._notify(told)
                            self._changed.wait(_LOOK_SECONDS)

    def _replace(self) -> None:
        self.machine = self._free_machine()
        with self._changed:
            if self._closed:
                raise PlaitError("the model is closed")
            self._newest = link = Link(self.name, self.machine)
        link.start(self._threads, self._sharers)
        link.load(list(self._matrices))
        with self._changed:
            self._link, self._lost_at = link, None
            self._changed.notify_all()
        self._notify(f"{self.name} is back")

    def cache_experts(self, stacks: Sequence[Tensor], budget: int) -> None:
        raise UnsupportedError("a stage has no expert cache")

    def load(self, graph: Graph, progress: Progress | None = None) -> None:
        self._matrices |= dict.fromkeys(graph.matrices)
        self.link().load(graph.matrices, progress)

    def free_bytes(self) -> int:
        free: int = self.link().call("free_bytes")
        return free // self._sharers

    def storage(
        self, states: Sequence[State], pages: int, kv_type: Layout, window_pages: int = 0, slots: int = 0
    ) -> "StageStorage":
        return StageStorage(self, (states, pages, kv_type, window_pages, slots))

    def close(self) -> None:
        with self._changed:
            if self._closed:
                return
            self._closed = True
            self._newest.end()
            self._changed.notify_all()
        if self._keeper.is_alive():
            self._keeper.join()


class StageStorage:
    """It is made anew, and empty, on each of the stage's actors."""

    def __init__(self, stage: Stage, arguments: tuple[Any, ...]) -> None:
        self._stage, self._arguments = stage, arguments
        self._link: Link | None = None
        self._written = False
        self.open()

    def open(self) -> tuple[Link, int]:
        """The actor and its number for this storage. If rows went with an earlier actor, this raises once."""
        if (link := self._stage.link()) is not self._link:
            if self._written:
                self._written = False
                raise LostError(f"{link.name} was started again, and its memory is lost")
            self._link, self._number = link, link.make(self, "storage", *self._arguments)
        return link, self._number

    def writing(self) -> tuple[Link, int]:
        opened = self.open()
        self._written = True
        return opened

    def result(self, link: Link, ref: Ref) -> Any:
        try:
            return link.result(ref)
        except LostError:
            # The context forgets its rows on hearing this, and need not hear it twice.
            self._written = False
            raise

    def plan(self, graph: Graph) -> "StagePlan":
        return StagePlan(self, graph)

    def copy(self, source: int, target: int, windowed: bool = False) -> None:
        # Not waited for: it keeps its place among the steps, and if the actor dies the next step says so.
        link, number = self.writing()
        link.actor.on_storage.remote(number, "copy", source, target, windowed)

    def read(self, state: State, pages: Sequence[int]) -> NDArray[np.uint8]:
        link, number = self.open()
        return np.array(self.result(link, link.actor.on_storage.remote(number, "read", state, pages)))

    def write(self, state: State, pages: Sequence[int], rows: NDArray[np.uint8]) -> None:
        link, number = self.writing()
        self.result(link, link.actor.on_storage.remote(number, "write", state, pages, rows))


class StagePlan:
    def __init__(self, storage: StageStorage, graph: Graph) -> None:
        self._storage, self._graph = storage, graph
        self._link: Link | None = None
        self._lower(*storage.open())

    def _lower(self, link: Link, storage: int) -> None:
        self._link, self._number = link, link.make(self, "plan", storage, link.shipped(self._graph))

    def submit(self, step: bytes, names: Sequence[str] = (), earlier: Sequence[Ref] = ()) -> "Running":
        """Returns at once. The arguments are those of `StageWorker.run`."""
        link, storage = self._storage.writing()
        if link is not self._link:
            self._lower(link, storage)
        return Running(self._storage, link, link.actor.run.remote(self._number, step, names, *earlier))

    def run(self, step: Step) -> dict[str, Floats]:
        return self.submit(pickle.dumps(step)).results()


class Running:
    def __init__(self, storage: StageStorage, link: Link, ref: Ref) -> None:
        self._storage, self._link, self.ref = storage, link, ref

    def results(self) -> dict[str, Floats]:
        found: dict[str, Floats] = pickle.loads(self._storage.result(self._link, self.ref))
        return found
