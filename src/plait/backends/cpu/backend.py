"""The CPU's side of the contract in backends/base.py."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from plait.backends.base import Progress
from plait.backends.cpu import system
from plait.backends.cpu.cached import CachedExperts
from plait.backends.cpu.isa import choose
from plait.backends.cpu.jit import Jit
from plait.backends.cpu.kernels.matmul import BAND
from plait.backends.cpu.kernels.segments import SEGMENT
from plait.backends.cpu.lower import lower
from plait.backends.cpu.lower.calls import Calls
from plait.backends.cpu.pages import Pages, Pool, Slots
from plait.backends.cpu.program import Program, Register, Scratch
from plait.backends.cpu.threads import Team
from plait.backends.cpu.weights import Weights
from plait.errors import InputError
from plait.graph.graph import Graph
from plait.graph.state import Paged, Recurrent, State
from plait.graph.step import Step
from plait.memory.experts import ExpertCache
from plait.quant.layouts import Layout
from plait.quant.tensor import Tensor

MOST_THREADS = 1024
# Up to this many rows, each segment of attention is an item of its own, so that a lone row keeps all cores busy.
_SPLIT_ROWS = 16
# On many cores the same is done for more rows, while their partial results take little room.
_SPLIT_ROWS_A_THREAD, _MOST_PARTIALS = 4, 4096


def _splits(step: Step, threads: int) -> int:
    rows = len(step.tokens)
    if rows > max(_SPLIT_ROWS, _SPLIT_ROWS_A_THREAD * threads):
        return 1
    segments: int = -(-max(step.ends.tolist()) // SEGMENT)
    return segments if rows <= _SPLIT_ROWS or rows * segments <= _MOST_PARTIALS else 1


class CpuBackend:
    remote = accelerated = False

    def __init__(
        self, threads: int | None = None, isa: str | None = None, notify: Callable[[str], None] | None = None
    ) -> None:
        if threads is not None and not 1 <= threads <= MOST_THREADS:
            raise InputError(f"threads must be from 1 to {MOST_THREADS}, not {threads}")
        self.threads = threads or system.default_threads()
        self.isa = choose(isa)
        self.jit = Jit(self.isa, notify)
        self.weights = Weights(self.jit, self.threads)
        self.team = Team(self.jit, self.threads)
        self.turn = threading.Lock()
        self.experts: CachedExperts | None = None
        self.expert_caches: Sequence[ExpertCache] = ()
        # A `Profile` puts its own here.
        self.make_plan: Callable[[CpuBackend, Graph, Calls, Scratch], CpuPlan] = CpuPlan

    def cache_experts(self, stacks: Sequence[Tensor], budget: int) -> None:
        with self.turn:
            self.experts = CachedExperts(stacks, budget, self.weights, self.team)
            self.expert_caches = (self.experts.cache,)

    def load(self, graph: Graph, progress: Progress | None = None) -> None:
        with self.turn:
            self.weights.load(graph.matrices, progress)

    def free_bytes(self) -> int:
        # Slots that are still empty are not yet counted as used.
        return max(system.free_memory() - sum(cache.budget - cache.held for cache in self.expert_caches), 0)

    def storage(
        self, states: Sequence[State], pages: int, kv_type: Layout, window_pages: int = 0, slots: int = 0
    ) -> "CpuStorage":
        paged = [state for state in states if isinstance(state, Paged)]
        whole = Pool([state for state in paged if not state.window], pages, kv_type)
        windowed = Pool([state for state in paged if state.window], window_pages or pages, kv_type)
        recurrent = {state: Slots(state, slots) for state in states if isinstance(state, Recurrent)}
        return CpuStorage(self, whole, windowed, recurrent)

    def close(self) -> None:
        # A plan holds the weights that it reads, so they go with the last one, and never from under a step.
        with self.turn:
            self.team.close()
            self.weights, self.experts = Weights(self.jit, self.threads), None


class CpuStorage:
    def __init__(self, backend: CpuBackend, whole: Pool, windowed: Pool, slots: dict[Recurrent, Slots]) -> None:
        self._backend, self._pools, self._slots = backend, (whole, windowed), slots
        self._pages = whole.states | windowed.states
        self._scratch = Scratch()

    def plan(self, graph: Graph) -> "CpuPlan":
        self._backend.load(graph)
        calls = Calls(self._backend.jit, self._backend.weights, self._pages, self._slots)
        lower(graph, calls)
        return self._backend.make_plan(self._backend, graph, calls, self._scratch)

    def copy(self, source: int, target: int, windowed: bool = False) -> None:
        pages = self._pools[windowed].data
        pages[target] = pages[source]

    def read(self, state: State, pages: Sequence[int]) -> NDArray[np.uint8]:
        return self._held(state).read(pages)

    def write(self, state: State, pages: Sequence[int], rows: NDArray[np.uint8]) -> None:
        self._held(state).write(pages, rows)

    def _held(self, state: State) -> Pages | Slots:
        return self._pages[state] if isinstance(state, Paged) else self._slots[state]


class CpuPlan:
    def __init__(self, backend: CpuBackend, graph: Graph, calls: Calls, scratch: Scratch) -> None:
        self._backend, self._experts = backend, backend.experts
        self._outputs = {name: (node, calls.buffers[node]) for name, node in graph.outputs.items()}
        self._results = dict(self._outputs.values())
        self.program = Program(calls.made, self._results.values(), backend.threads, scratch)

    def run(self, step: Step) -> dict[str, NDArray[np.float32]]:
        rows, outputs = len(step.tokens), len(step.outputs)
        runs = step.runs.repeat(step.runs[:, 1], axis=0)
        splits = _splits(step, self._backend.threads)
        arrays = (step.tokens, step.embeddings, step.positions, step.tags, step.indices, step.ends, runs, step.pages)
        addresses = [array.ctypes.data for array in (*arrays, step.outputs)]
        counts = [1, rows, outputs, -(-rows // BAND), -(-outputs // BAND), splits, rows * splits]
        window = addresses[Register.PAGES] if step.window_pages is None else step.window_pages.ctypes.data
        recurrent = [0, 0, 0] if step.slots is None else [step.slots.ctypes.data, step.runs.ctypes.data, len(step.runs)]
        scales = 0 if step.scales is None else step.scales.ctypes.data
        results = {
            node: np.empty((outputs if node.cropped else rows, buffer.size // 4), np.float32)
            for node, buffer in self._results.items()
        }
        with self._backend.turn:
            self.program.registers[: len(Register)] = [*addresses, *counts, window, *recurrent, scales]
            for node, buffer in self._results.items():
                self.program.place(buffer, results[node].ctypes.data)
            self.program.fit()
            self._run_legs()
        return {name: np.ascontiguousarray(results[node][:, : node.width]) for name, (node, _) in self._outputs.items()}

    def _run_legs(self) -> None:
        team, registers = self._backend.team, self.program.registers_address
        for leg in self.program.legs:
            for last in self._experts.groups(leg.fetches) if self._experts and leg.fetches else (True,):
                team.run(leg.whole if last else leg.products, registers)
