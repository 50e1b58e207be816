"""One stage's actor, from its start to its death, as the server's process sees it."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable
from importlib.metadata import version
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from plait.backends.base import Progress
from plait.cluster.machines import Machine
from plait.cluster.worker import StageWorker, pickled
from plait.errors import LostError, PlaitError, UnsupportedError
from plait.graph.graph import Graph
from plait.quant.tensor import Tensor

# Matrices are packed this many bytes at a time: few beside a model, and many beside a huge page.
_PACKED_AT_ONCE = 128 << 20
_PIECES_IN_FLIGHT = 16

Ref = Any  # to a call's result, which Ray holds

_Actor = ray.remote(StageWorker)


class Link:
    """`lost` is set once the actor is known to have died. `name` is for messages."""

    def __init__(self, name: str, machine: Machine) -> None:
        self.name, self.lost = name, threading.Event()
        where = NodeAffinitySchedulingStrategy(machine.id, soft=False)
        self.actor: Any = _Actor.options(num_cpus=0, scheduling_strategy=where, enable_task_events=False).remote()
        self._numbers = count()
        self._tensors: dict[Tensor, int] = {}
        self._sending = threading.RLock()
        self._unwanted: deque[int] = deque()

    def start(self, threads: int | None, sharers: int) -> None:
        # Graphs cross as pickles, which another version might read differently.
        if (theirs := self.call("version")) != (ours := version("plait")):
            raise UnsupportedError(f"{self.name} has plait {theirs}, and this machine has {ours}")
        self.call("start", threads, sharers)

    def call(self, method: str, *arguments: Any) -> Any:
        return self.result(getattr(self.actor, method).remote(*arguments))

    def result(self, ref: Ref) -> Any:
        try:
            return ray.get(ref)
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, PlaitError):
                raise type(cause)(f"{self.name}: {cause}") from None
            if not isinstance(cause, RayError):
                raise
            # After a fault of the network, nobody can tell which calls have run.
            self.end()
            raise LostError(f"{self.name} has died ({type(cause).__name__})") from None

    def end(self) -> None:
        self.lost.set()
        ray.kill(self.actor)

    def make(self, owner: object, method: str, *arguments: Any) -> int:
        """The number of a new storage or plan, which the actor keeps for as long as `owner` lives."""
        self.tidy()
        self.call(method, number := next(self._numbers), *arguments)
        # A finalizer may run inside a call to Ray, so it must make none.
        weakref.finalize(owner, self._unwanted.append, number)
        return number

    def tidy(self) -> None:
        """Free what has no owner. Its answer also shows that the actor lives."""
        with self._sending:
            self.call("drop", [self._unwanted.popleft() for _ in range(len(self._unwanted))])

    def load(self, matrices: Iterable[Tensor], progress: Progress | None = None) -> None:
        """Send those that the actor lacks."""
        with self._sending:
            missing = [matrix for matrix in matrices if matrix not in self._tensors]
            group: dict[Tensor, int] = {}
            done, total = 0, sum(matrix.nbytes for matrix in missing)
            for matrix in missing:
                group[matrix] = self._send(matrix)
                done += matrix.nbytes
                if done == total or sum(one.nbytes for one in group) >= _PACKED_AT_ONCE:
                    self.call("pack", list(group.values()))
                    self._tensors |= group
                    group = {}
                if progress:
                    progress(done, total)

    def shipped(self, graph: Graph) -> bytes:
        """A graph for the actor, which is first sent every tensor that it lacks."""

        def number_of(tensor: Tensor) -> int:
            if tensor not in self._tensors:
                self._tensors[tensor] = self._send(tensor)
            return self._tensors[tensor]

        with self._sending:
            self.load(graph.matrices)
            return pickled(graph, number_of)

    def _send(self, tensor: Tensor) -> int:
        number, start = next(self._numbers), 0
        flying = deque([self.actor.declare.remote(number, tensor.name, tensor.layout, tensor.shape)])
        for rows in tensor.pieces():
            flying.append(self.actor.fill.remote(number, start, rows))
            start += len(rows)
            if len(flying) > _PIECES_IN_FLIGHT:
                self.result(flying.popleft())
        for ref in flying:
            self.result(ref)
        return number
