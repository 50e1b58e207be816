"""Run micro-batches, and join their results in the caller's order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plait.backends.base import Storage
from plait.graph.graph import Graph
from plait.runtime.steps import MicroBatch

Floats = NDArray[np.float32]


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
        self._cropped = {name: node.cropped for name, node in graph.outputs.items()}

    def run(self, micro_batches: Sequence[MicroBatch]) -> dict[str, Floats]:
        if len(micro_batches) == 1:
            return self._run_one(micro_batches[0])
        totals = {name: sum(part.result_rows(crop) for part in micro_batches) for name, crop in self._cropped.items()}
        filled = dict.fromkeys(totals, 0)
        joined: dict[str, Floats] = {}
        for micro_batch in micro_batches:
            for name, part in self._run_one(micro_batch).items():
                if len(part) == totals[name]:
                    joined[name] = part
                elif len(part):
                    # Filling one array, rather than joining at the end, keeps a long run of logits in memory once.
                    if name not in joined:
                        joined[name] = np.empty((totals[name], part.shape[1]), np.float32)
                    joined[name][filled[name] : filled[name] + len(part)] = part
                    filled[name] += len(part)
        return joined

    def _run_one(self, micro_batch: MicroBatch) -> dict[str, Floats]:
        copies, step, shown = micro_batch
        for source, target, windowed in copies:
            self._storage.copy(source, target, windowed)
        results = self._plan.run(step)
        if shown is None:
            return results
        return {name: rows if self._cropped[name] else rows[shown] for name, rows in results.items()}
