"""A GPU's side of the contract in backends/base.py."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from plait.backends.base import Progress
from plait.backends.cuda.cached import CachedExperts
from plait.backends.cuda.device import Device
from plait.backends.cuda.inputs import Inputs, Shape, shape_of
from plait.backends.cuda.launches import Launches
from plait.backends.cuda.lower import check, lower, rule
from plait.backends.cuda.pages import Memory, Pages, Slots
from plait.backends.cuda.program import Program, Recorder, Staging
from plait.backends.cuda.weights import Weights
from plait.graph.graph import Graph
from plait.graph.state import Paged, State
from plait.graph.step import Step
from plait.memory.experts import ExpertCache
from plait.quant.layouts import Layout
from plait.quant.tensor import Tensor

# A captured graph keeps its memory, and saves little once the kernels are long.
_MOST_CAPTURED_ROWS = 1024
_MOST_CAPTURED_BYTES = 32 << 20
_MOST_SHAPES = 48


class CudaBackend:
    remote = accelerated = True

    def __init__(self, device: Device) -> None:
        self.device = device
        self.weights = Weights(device)
        self.recorder, self.staging = Recorder(), Staging(device.place)
        self._lock = threading.Lock()
        self.expert_caches: Sequence[ExpertCache] = ()

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock, self.device.current():
            yield

    def cache_experts(self, stacks: Sequence[Tensor], budget: int) -> None:
        with self.turn():
            experts = self.weights.experts = CachedExperts(stacks, budget, self.device)
            self.weights.matrices |= experts.matrices
            self.expert_caches = (experts.cache,)

    def load(self, graph: Graph, progress: Progress | None = None) -> None:
        check(graph)
        with self.turn():
            self.weights.load(graph.matrices, progress)

    def free_bytes(self) -> int:
        with self.turn():
            return self.device.free_bytes()

    def storage(
        self, states: Sequence[State], pages: int, kv_type: Layout, window_pages: int = 0, slots: int = 0
    ) -> "CudaStorage":
        memory, place = Memory({}, {}), self.device.place
        with self.turn():
            for state in states:
                if isinstance(state, Paged):
                    memory.pages[state] = Pages(state, (state.window and window_pages) or pages, kv_type, place)
                else:
                    memory.slots[state] = Slots(state, slots, place)
        return CudaStorage(self, memory)

    def close(self) -> None:
        # A plan holds the weights that it reads, so they go with the last one, and never from under a step.
        with self.turn():
            self.weights = Weights(self.device)
            if self.device.real:
                torch.cuda.empty_cache()


class CudaStorage:
    def __init__(self, backend: CudaBackend, memory: Memory) -> None:
        self._backend, self._memory = backend, memory

    def plan(self, graph: Graph) -> "CudaPlan":
        self._backend.load(graph)
        return CudaPlan(self._backend, graph, self._memory)

    def copy(self, source: int, target: int, windowed: bool = False) -> None:
        with self._backend.turn():
            for state, pages in self._memory.pages.items():
                if bool(state.window) == windowed:
                    pages.copy(source, target)

    def read(self, state: State, pages: Sequence[int]) -> NDArray[np.uint8]:
        with self._backend.turn():
            return self._memory.of(state).read(pages)

    def write(self, state: State, pages: Sequence[int], rows: NDArray[np.uint8]) -> None:
        with self._backend.turn():
            self._memory.of(state).write(pages, rows)


class CudaPlan:
    """A graph is lowered once for each shape of step. A shape's first step is launched, and later ones replayed."""

    def __init__(self, backend: CudaBackend, graph: Graph, memory: Memory) -> None:
        self._backend, self._graph, self._memory, self._weights = backend, graph, memory, backend.weights
        self._programs: OrderedDict[Shape, tuple[Inputs, Program]] = OrderedDict()

    def lowered(self, shape: Shape) -> tuple[Inputs, Program]:
        device = self._backend.device
        inputs = Inputs(shape, self._backend.staging)
        return inputs, lower(self._graph, Launches(self._graph, rule, device, self._weights, self._memory, inputs))

    def run(self, step: Step) -> dict[str, NDArray[np.float32]]:
        shape, device = shape_of(step), self._backend.device
        with self._backend.turn():
            known = shape in self._programs
            inputs, program = self._programs[shape] if known else self._prepare(shape)
            self._programs.move_to_end(shape)
            inputs.send(step)
            if known and device.real and self._worth_capturing(shape):
                results = program.replay(self._backend.recorder, self._backend.staging)
            else:
                results = program.launch()
            return {
                name: results[name][: len(step.outputs if node.cropped else step.tokens)].contiguous().cpu().numpy()
                for name, node in self._graph.outputs.items()
            }

    def _prepare(self, shape: Shape) -> tuple[Inputs, Program]:
        inputs, program = self.lowered(shape)
        if self._backend.device.real:
            program.compile()
        if len(self._programs) == _MOST_SHAPES:
            self._programs.popitem(last=False)
        self._programs[shape] = inputs, program
        return inputs, program

    def _worth_capturing(self, shape: Shape) -> bool:
        # The expert cache decides on the host, in the middle of a step.
        if self._weights.experts and self._graph.expert_stacks:
            return False
        sizes = (node.width * (shape.outputs if node.cropped else shape.rows) for node in self._graph.outputs.values())
        return shape.rows <= _MOST_CAPTURED_ROWS and 4 * sum(sizes) <= _MOST_CAPTURED_BYTES
