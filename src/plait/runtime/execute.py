"""Run micro-batches, and join their results in the caller's order."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plait.backends.base import Pipelined, Storage
from plait.batch import Span
from plait.graph.graph import Graph
from plait.graph.step import Step
from plait.runtime.steps import MicroBatch

Floats = NDArray[np.float32]

# A batch for a pipeline is cut into this many micro-batches for each stage, so that stages seldom wait.
_CUTS_A_STAGE = 4
# With fewer rows, reading the weights once more would cost more than the overlap saves.
_LEAST_PIPED_ROWS = 64


@dataclass(frozen=True, slots=True, eq=False)
class Result:
    """What `Context.decode` computed, with rows in the order that they were added. The arrays are the caller's."""

    logits: Floats | None  # [output rows, vocabulary]; None if not asked for, or if the model has no head
    hidden: Floats | None  # [output rows or all rows, width]; None if not asked for
    taps: dict[int, Floats]  # each tapped layer's input
    # With a shortlist, the token that each of `logits` is for, ascending in each row. None if they are whole.
    tokens: NDArray[np.intp] | None = None


class Program:
    """A graph, lowered for one context's storage."""

    def __init__(self, graph: Graph, storage: Storage) -> None:
        self._storage = storage
        self._plan = storage.plan(graph)
        self._pipeline = self._plan if isinstance(self._plan, Pipelined) and self._plan.depth > 1 else None
        self._cropped = {name: node.cropped for name, node in graph.outputs.items()}

    def micro_batch(self, spans: Sequence[Span], most: int) -> int:
        """The rows at which to cut a batch."""
        if not self._pipeline:
            return most
        rows = sum(span.rows for span in spans)
        cuts = max(min(_CUTS_A_STAGE * self._pipeline.depth, rows // _LEAST_PIPED_ROWS), 1)
        return min(-(-rows // cuts), most)

    def run(self, micro_batches: Sequence[MicroBatch]) -> dict[str, Floats]:
        if len(micro_batches) == 1:
            return self._shown(micro_batches[0], self._plan.run(self._ready(micro_batches[0])))
        totals = {name: sum(part.result_rows(crop) for part in micro_batches) for name, crop in self._cropped.items()}
        filled = dict.fromkeys(totals, 0)
        joined: dict[str, Floats] = {}
        for micro_batch, results in zip(micro_batches, self._results(micro_batches), strict=True):
            for name, part in self._shown(micro_batch, results).items():
                if len(part) == totals[name]:
                    joined[name] = part
                elif len(part):
                    # Filling one array, rather than joining at the end, keeps a long run of logits in memory once.
                    if name not in joined:
                        joined[name] = np.empty((totals[name], part.shape[1]), np.float32)
                    joined[name][filled[name] : filled[name] + len(part)] = part
                    filled[name] += len(part)
        return joined

    def _results(self, micro_batches: Sequence[MicroBatch]) -> Iterator[dict[str, Floats]]:
        steps = map(self._ready, micro_batches)
        if not self._pipeline:
            yield from map(self._plan.run, steps)
            return
        started: deque[Callable[[], dict[str, Floats]]] = deque()
        for step in steps:
            started.append(self._pipeline.start(step))
            if len(started) > self._pipeline.depth:
                yield started.popleft()()
        yield from (wait() for wait in started)

    def _ready(self, micro_batch: MicroBatch) -> Step:
        for source, target, windowed in micro_batch.copies:
            self._storage.copy(source, target, windowed)
        return micro_batch.step

    def _shown(self, micro_batch: MicroBatch, results: dict[str, Floats]) -> dict[str, Floats]:
        if (shown := micro_batch.shown) is None:
            return results
        return {name: rows if self._cropped[name] else rows[shown] for name, rows in results.items()}
