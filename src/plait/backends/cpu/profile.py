"""Where a step's time goes. Plans made under a `Profile` wrap each kernel in a timer; other plans have none."""

import re
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from plait.backends.cpu.backend import CpuBackend, CpuPlan
from plait.backends.cpu.kernel import Int, Kernel, Words
from plait.backends.cpu.lower.calls import Calls
from plait.backends.cpu.program import Call, Fetch, Scratch
from plait.backends.cpu.simd import Value, call, i64
from plait.graph.experts import ExpertLinear
from plait.graph.graph import Graph
from plait.graph.ops import Attend, Linear, Node
from plait.graph.step import Step

# Each thread adds to a count of its own, this many words from the next, so that none share a cache line.
_SPACING = 16


def _ticks(k: Kernel) -> Value:
    """A clock with a fixed rate: the time-stamp counter on x86, and the virtual counter on ARM."""
    return Value(k.builder, call(k.builder, "llvm.readcyclecounter", i64.llvm()), i64)


def clock(k: Kernel, now: Words) -> None:
    now[0] = _ticks(k)


def timed(k: Kernel, kernel: Int, counts: Words) -> None:
    """Run `kernel` on the arguments that follow these two."""
    start = _ticks(k)
    k.call(kernel, k.arguments + 2, k.registers, k.item, k.thread)
    counts[k.thread * _SPACING] += _ticks(k) - start


@dataclass(frozen=True)
class Line:
    """`seconds` is the mean over the threads, so that a report's lines add up to the time that passed."""

    op: str
    kernel: str
    seconds: float
    bytes: int = 0  # of weights, or of keys and values, counted once a step
    macs: int = 0


@dataclass
class _Account:
    ticks: NDArray[np.int64]
    bytes: int = 0
    macs: int = 0


class Profile:
    """Times the contexts that first decode after it is made."""

    def __init__(self, backend: CpuBackend) -> None:
        self._threads, self._clock = backend.threads, backend.jit.kernel(clock)
        self.accounts: dict[tuple[str, str], _Account] = defaultdict(
            lambda: _Account(np.zeros(_SPACING * backend.threads, np.int64))
        )
        self.native_seconds = self.counting_seconds = 0.0
        self._start = self._now()
        backend.make_plan = partial(_TimedPlan, self)

    def _now(self) -> tuple[float, int]:
        ticks = np.zeros(1, np.int64)
        self._clock(ticks)
        return time.perf_counter(), int(ticks[0])

    def take(self) -> list[Line]:
        """All the time since the last call, longest first, but for that spent on counting bytes and products."""
        (start, first), (end, last) = self._start, self._now()
        tick = (end - start) / max(last - first, 1) / self._threads
        lines = [
            Line(*key, int(account.ticks.sum()) * tick, account.bytes, account.macs)
            for key, account in self.accounts.items()
            if account.ticks.any()
        ]
        lines.append(Line("Waiting", "", self.native_seconds - sum(line.seconds for line in lines)))
        lines.append(Line("Python", "", end - start - self.native_seconds - self.counting_seconds))
        for account in self.accounts.values():
            account.ticks[:] = account.bytes = account.macs = 0
        self.native_seconds = self.counting_seconds = 0.0
        self._start = self._now()
        return sorted(lines, key=lambda line: -line.seconds)


class _TimedPlan(CpuPlan):
    def __init__(self, profile: Profile, backend: CpuBackend, graph: Graph, calls: Calls, scratch: Scratch) -> None:
        self._profile = profile
        # A node's work is put down to its last call that is not a row kernel.
        self._work: dict[Node, tuple[_Account, NDArray[np.int64] | None]] = {}
        timer, wrapped = backend.jit.kernel(timed), dict[Call | None, Call]()
        for made, node in zip(calls.made, calls.origins, strict=True):
            heavy = made.spread is not None
            account = profile.accounts[_label(node) if heavy else type(node).__name__, made.kernel.name]
            arguments = (made.kernel.address, account.ticks, *made.arguments)
            wrapped[made] = replace(made, kernel=timer, arguments=arguments, after=wrapped.get(made.after))
            if heavy:
                demands = (calls.shared.get((Fetch, buffer)) for buffer in made.buffers)
                self._work[node] = account, next((demand for demand in demands if demand is not None), None)
        self._pages, calls.made = calls.pages, list(wrapped.values())
        super().__init__(backend, graph, calls, scratch)

    def run(self, step: Step) -> dict[str, NDArray[np.float32]]:
        results = super().run(step)
        start = time.perf_counter()
        for node, (account, demand) in self._work.items():
            size, macs = self._work_of(node, step, demand)
            account.bytes += size
            account.macs += macs
        self._profile.counting_seconds += time.perf_counter() - start
        return results

    def _run_legs(self) -> None:
        start = time.perf_counter()
        super()._run_legs()
        self._profile.native_seconds += time.perf_counter() - start

    def _work_of(self, node: Node, step: Step, demand: NDArray[np.int64] | None) -> tuple[int, int]:
        """The bytes that a node must read in a step, and the products that it must add."""
        rows = len(step.outputs if node.cropped else step.tokens)
        if rows and isinstance(node, Linear):
            return node.weight.nbytes, rows * node.weight.rows * node.weight.width
        if rows and isinstance(node, ExpertLinear) and demand is not None:
            size = node.weight.nbytes // len(demand) * int(np.count_nonzero(demand))
            return size, rows * node.width * node.weight.width
        if isinstance(node, Attend):
            state = node.memory.state
            firsts = np.maximum(step.indices + 1 - state.window, 0) if state.window else np.zeros_like(step.ends)
            starts, counts = step.runs[:, 0], step.runs[:, 1]
            stored = int((step.ends[starts + counts - 1] - firsts[starts]).sum())
            row_bytes = state.heads * sum(map(self._pages[state].kv_type.row_bytes, state.stored_widths))
            seen = int((step.ends - firsts).sum())
            return stored * row_bytes, seen * node.heads * (state.key_width + state.value_width)
        return 0, 0


def _label(node: Node) -> str:
    """Products are told apart by their matrix, whatever its layer."""
    if isinstance(node, Linear | ExpertLinear):
        name = re.sub(r"^blk\.\d+\.|\.weight", "", node.weight.name)
        return f"{type(node).__name__} {name} {node.weight.layout}"
    return type(node).__name__
