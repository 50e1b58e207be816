"""What runs in a stage's actor: a CPU backend, whose tensors, storages and plans go by numbers."""

import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.backends.base import Plan, Storage
from plait.backends.cpu import system
from plait.backends.cpu.backend import CpuBackend
from plait.cluster.machines import own_threads
from plait.graph.graph import Graph
from plait.placement.pieces import with_rows
from plait.quant.layouts import Layout
from plait.quant.tensor import Tensor


def pickled(graph: Graph, number_of: Callable[[Tensor], int]) -> bytes:
    """A graph for `StageWorker.plan`, with numbers in place of its tensors."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return number_of(value) if isinstance(value, Tensor) else None

    file = io.BytesIO()
    # With the nodes in order first, pickle need not recurse through every layer.
    Pickler(file).dump((graph.nodes, graph))
    return file.getvalue()


class StageWorker:
    """Ray runs its calls one at a time, in the order that they were made."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._bytes: dict[int, NDArray[np.uint8]] = {}
        self._storages: dict[int, Storage] = {}
        self._plans: dict[int, tuple[Plan, Graph]] = {}  # a backend holds a graph's adapters only weakly

    def version(self) -> str:
        return version("plait")

    def start(self, threads: int | None, sharers: int) -> None:
        self._backend = CpuBackend(own_threads(threads, sharers))

    def free_bytes(self) -> int:
        return self._backend.free_bytes()

    def declare(self, number: int, name: str, layout: Layout, shape: tuple[int, ...]) -> None:
        self._tensors[number] = tensor = Tensor(name, layout, shape, lambda a, b: self._bytes[number][a:b])
        self._bytes[number] = system.reserve(tensor.nbytes, dense=True).reshape(tensor.rows, tensor.row_bytes)

    def fill(self, number: int, start: int, rows: NDArray[np.uint8]) -> None:
        self._bytes[number][start : start + len(rows)] = rows

    def pack(self, numbers: Sequence[int]) -> None:
        """Matrices are kept only in their packed form."""
        self._backend.weights.load(self._tensors[number] for number in numbers)
        for number in numbers:
            del self._bytes[number]

    def storage(self, number: int, *arguments: Any) -> None:
        self._storages[number] = self._backend.storage(*arguments)

    def on_storage(self, number: int, method: str, *arguments: Any) -> Any:
        return getattr(self._storages[number], method)(*arguments)

    def plan(self, number: int, storage: int, data: bytes) -> None:
        tensors = self._tensors

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, tensor: int) -> Tensor:
                return tensors[tensor]

        _, graph = Unpickler(io.BytesIO(data)).load()
        self._plans[number] = self._storages[storage].plan(graph), graph

    def run(self, number: int, step: bytes, names: Sequence[str], *earlier: bytes) -> bytes:
        """`earlier` are the results of other stages, and `names` the piece's inputs among them.

        All are pickled, as Ray passes bytes on with much less work than arrays.
        """
        values = {name: rows for results in earlier for name, rows in pickle.loads(results).items()}
        results = self._plans[number][0].run(with_rows(pickle.loads(step), [values[name] for name in names]))
        return pickle.dumps(results)

    def drop(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._plans.pop(number, None)
            self._storages.pop(number, None)
