"""Runs a vision encoder's graphs, on rows that belong to no context."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from plait.backends.base import Backend, Plan, Storage
from plait.graph.graph import Graph
from plait.graph.ops import Remember
from plait.graph.state import PAGE
from plait.graph.step import Ints, Step
from plait.models.vision.stage import Floats, Stage
from plait.quant.layouts import F16

# A plan keeps its buffers, which saves time over a picture's tiles.
_KEPT_PLANS = 3
# The buffers for more rows than this are not worth their memory.
_SMALL_TILE = 2048


def _step(rows: Floats, positions: Ints | None, spans: Sequence[int]) -> Step:
    """Each span is a whole bidirectional sequence, on pages of its own."""
    count, lengths = len(rows), np.array(spans, np.int32)
    pages = -(-lengths // PAGE)
    starts, numbers = np.cumsum(lengths, dtype=np.int32) - lengths, np.arange(count, dtype=np.int32)
    axes = np.zeros((count, 4), np.int32)
    if positions is not None:
        axes[:, : positions.shape[1]] = positions
    return Step(
        tokens=-1 - numbers,
        embeddings=np.ascontiguousarray(rows, np.float32),
        positions=axes,
        tags=np.zeros(count, np.int32),
        indices=numbers - starts.repeat(lengths),
        ends=lengths.repeat(lengths),
        runs=np.stack([starts, lengths, np.cumsum(pages, dtype=np.int32) - pages], axis=1),
        pages=np.arange(pages.sum(), dtype=np.int32),
        outputs=np.empty(0, np.int32),
    )


def _piece(whole: Step, start: int, stop: int) -> Step:
    """Some rows of a step that has one span."""
    cut = {name: getattr(whole, name)[start:stop] for name in ("embeddings", "positions", "tags", "indices", "ends")}
    count = len(cut["tags"])
    return replace(whole, **cut, tokens=whole.tokens[:count], runs=np.array([[0, count, 0]], np.int32))


def _batches(spans: Sequence[int], most: int) -> list[list[int]]:
    """Consecutive spans with at most `most` rows between them, or else one span."""
    batches: list[list[int]] = []
    room = 0
    for span in spans:
        if span > room:
            batches.append([])
            room = most
        batches[-1].append(span)
        room -= span
    return batches


class Runner:
    """Holds scratch memory, so keep one for a picture and then drop it. The backend keeps the weights.

    `pause` is called before each step, so that other work can go in between. A stage takes as many steps as keep each
    within `STEP_WORK`, with the same bits as one step would give.
    """

    def __init__(self, backend: Backend, pause: Callable[[], None] | None = None) -> None:
        self._backend, self._pause = backend, pause
        self._plans: dict[tuple[Stage, int], Plan] = {}

    def __call__(
        self, stage: Stage, rows: Floats, positions: Ints | None = None, spans: Sequence[int] | None = None
    ) -> Floats:
        spans = spans or [len(rows)]
        # Kernels have no bounds checks.
        if rows.shape != (sum(spans), stage.inputs):
            raise ValueError(f"rows of shape {rows.shape} do not fit the stage or its spans")
        most, start = stage.rows_in_a_step(max(spans)), 0
        results: list[Floats] = []
        for batch in _batches(spans, most):
            own = slice(start, start := start + sum(batch))
            step = _step(rows[own], None if positions is None else positions[own], batch)
            # A second layer's keys would depend on rows that the first has not reached.
            if sum(batch) <= most or len(stage.attention) > 1:
                results.append(self._run(self._plan(stage, step), step))
            else:
                results += self._in_pieces(stage, step, most)
        return results[0] if len(results) == 1 else np.concatenate(results)

    def _run(self, plan: Plan, step: Step) -> Floats:
        if self._pause:
            self._pause()
        return plan.run(step)["rows"]

    def _storage(self, stage: Stage, step: Step) -> Storage:
        return self._backend.storage(stage.graph.states, len(step.pages), F16)

    def _plan(self, stage: Stage, step: Step) -> Plan:
        key = (stage, len(step.pages))
        plan = self._plans.pop(key, None) or self._storage(stage, step).plan(stage.graph)
        if len(step.tokens) <= _SMALL_TILE:
            self._plans = dict([*self._plans.items(), (key, plan)][-_KEPT_PLANS:])
        return plan

    def _in_pieces(self, stage: Stage, whole: Step, most: int) -> list[Floats]:
        """A first pass stores every row's keys and values, so that in the second each piece can see them all."""
        count, storage = len(whole.tokens), self._storage(stage, whole)
        size = math.ceil(count / math.ceil(count / most))
        pieces = [_piece(whole, start, start + size) for start in range(0, count, size)]
        for node in stage.attention:
            assert isinstance(node.memory, Remember)
            # Only attention makes a backend store keys, and attention to a single row costs next to nothing.
            storing = storage.plan(Graph({"rows": replace(node, queries=node.memory.keys)}))
            for piece in pieces:
                self._run(storing, replace(piece, ends=np.ones_like(piece.ends)))
            del storing
        plan = storage.plan(stage.graph)
        return [self._run(plan, piece) for piece in pieces]
