"""Runs a vision encoder's graphs, on rows that belong to no context."""

from collections.abc import Callable, Sequence

import numpy as np

from plait.backends.base import Backend, Plan
from plait.graph.state import PAGE
from plait.graph.step import Ints, Step
from plait.models.vision.stage import SMALL_TILE, Floats, Stage
from plait.quant.layouts import F16

# A plan keeps its buffers, which saves time over a picture's tiles.
_KEPT_PLANS = 3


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


class Runner:
    """Holds scratch memory, so keep one for a picture and then drop it. The backend keeps the weights.

    `pause` is called before each stage. A large tile has a stage for each layer, so other work can go in between.
    """

    def __init__(self, backend: Backend, pause: Callable[[], None] | None = None) -> None:
        self._backend, self._pause = backend, pause
        self._plans: dict[tuple[Stage, int], Plan] = {}

    def __call__(
        self, stage: Stage, rows: Floats, positions: Ints | None = None, spans: Sequence[int] | None = None
    ) -> Floats:
        # Kernels have no bounds checks.
        if rows.shape != (sum(spans or [len(rows)]), stage.inputs):
            raise ValueError(f"rows of shape {rows.shape} do not fit the stage or its spans")
        if self._pause:
            self._pause()
        step = _step(rows, positions, spans or [len(rows)])
        key = (stage, len(step.pages))
        plan = self._plans.pop(key, None)
        plan = plan or self._backend.storage(stage.graph.states, len(step.pages), F16).plan(stage.graph)
        if len(rows) <= SMALL_TILE:
            self._plans = dict([*self._plans.items(), (key, plan)][-_KEPT_PLANS:])
        return plan.run(step)["rows"]
