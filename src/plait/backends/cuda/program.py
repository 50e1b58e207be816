"""A step's kernel launches: compiling them, running them, and replaying them as one CUDA graph."""

import gc
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet, WeakValueDictionary

import torch
import triton

Results = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Geometry:
    """Column c of row r is the sum, over p < parts, of element (r * parts + p) * stride + offset + c."""

    width: int
    stride: int
    offset: int = 0
    parts: int = 1


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that lives from its first use in a step to its last."""

    rows: int
    columns: int
    dtype: torch.dtype

    def allocate(self, place: torch.device) -> torch.Tensor:
        return torch.empty((self.rows, self.columns), dtype=self.dtype, device=place)


class View(NamedTuple):
    memory: Buffer | torch.Tensor
    geometry: Geometry

    def columns(self, first: int, count: int) -> "View":
        return View(self.memory, replace(self.geometry, width=count, offset=self.geometry.offset + first))


class Call(NamedTuple):
    """A Triton kernel with its grid, or a function of tensors with none."""

    function: Any
    grid: tuple[int, ...] | None
    arguments: tuple[Any, ...]
    settings: Mapping[str, Any]


def rows_in(tensor: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """A view of one part, for PyTorch."""
    return tensor[:, geometry.offset : geometry.offset + geometry.width]


class Staging:
    """The tensors by which rows enter and leave the device. Programs take turns, so those that are alike are shared."""

    def __init__(self, place: torch.device) -> None:
        self.place = place
        self._tensors: WeakValueDictionary[tuple[Hashable, ...], torch.Tensor] = WeakValueDictionary()

    def tensor(self, purpose: Hashable, like: Buffer) -> torch.Tensor:
        key = (purpose, like.rows, like.columns, like.dtype)
        if (found := self._tensors.get(key)) is None:
            found = self._tensors[key] = like.allocate(self.place)
        return found


class Recorder:
    """Captures CUDA graphs that share their working memory."""

    def __init__(self) -> None:
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._stream: torch.cuda.Stream | None = None

    def capture(self, launch: Callable[[], Results]) -> tuple[torch.cuda.CUDAGraph, Results]:
        self._stream = self._stream or torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # A pool dies with its last graph, so it is named through one that lives.
        sibling = next(iter(self._graphs), None)
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        # Collecting another graph in the middle of a capture would spoil it.
        gc.disable()
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(sibling.pool() if sibling else None, capture_error_mode="thread_local")
                try:
                    results = launch()
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        self._graphs.add(graph)
        return graph, results


class Program:
    def __init__(self, calls: Sequence[Call], results: Mapping[str, View], place: torch.device) -> None:
        self.calls, self._results, self._place = calls, results, place
        last = {value: index for index, call in enumerate(calls) for value in call.arguments if type(value) is Buffer}
        kept = {view.memory for view in results.values()}
        self._expiring: list[list[Buffer]] = [[] for _ in calls]
        for buffer, index in last.items():
            if buffer not in kept:
                self._expiring[index].append(buffer)
        self._staged: dict[Buffer, torch.Tensor] = {}
        self._replay: tuple[torch.cuda.CUDAGraph, Results] | None = None

    def compile(self) -> list[Any]:
        """Compile the kernels that Triton has not cached, side by side."""

        def start() -> list[Any]:
            # Each thread asks its own current device what to compile for.
            enter = partial(torch.cuda.set_device, self._place) if self._place.type == "cuda" else None
            threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), initializer=enter)
            with threads, triton.AsyncCompileMode(threads):
                return [
                    call.function.warmup(*_bound(call, lambda buffer: buffer.dtype), grid=call.grid, **call.settings)
                    for call in self.calls
                    if call.grid
                ]

        # Triton leaves its mode on if a compile is interrupted.
        return copy_context().run(start)

    def launch(self) -> Results:
        live = dict(self._staged)

        def allocated(buffer: Buffer) -> torch.Tensor:
            if buffer not in live:
                live[buffer] = buffer.allocate(self._place)
            return live[buffer]

        for call, expiring in zip(self.calls, self._expiring, strict=True):
            (call.function[call.grid] if call.grid else call.function)(*_bound(call, allocated), **call.settings)
            for buffer in expiring:
                del live[buffer]
        return {
            name: rows_in(allocated(memory) if isinstance(memory, Buffer) else memory, geometry)
            for name, (memory, geometry) in self._results.items()
        }

    def replay(self, recorder: Recorder, staging: Staging) -> Results:
        """`launch`, as one graph. The results last until any program is next replayed."""
        if self._replay is None:
            buffers = (view.memory for view in self._results.values() if isinstance(view.memory, Buffer))
            self._staged = {buffer: staging.tensor(index, buffer) for index, buffer in enumerate(buffers)}
            self._replay = recorder.capture(self.launch)
        self._replay[0].replay()
        return self._replay[1]


def _bound(call: Call, memory: Callable[[Buffer], Any]) -> list[Any]:
    return [memory(value) if type(value) is Buffer else value for value in call.arguments]
