"""What more rows in a step cost, learned from the steps that run."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

# The curve is kept at these numbers of rows, and is straight between them.
KNOTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64, 128, 256, 512)
# Before anything is measured: the rows at which a step's arithmetic takes as long as reading the weights.
CPU_KNEE = 4
GPU_KNEE = 32
# The spread of the logarithm of the ratio of two like steps, and the most spreads that one surprise counts for.
NOISE = 0.15
OUTLIER = 2.0
# The share by which each step moves the curve back to its start, so that a size that was dear once is tried again.
FADING = 0.001
# A size that never changes teaches nothing. So one step in so many is planned on a curve this many spreads off.
LEAN_EVERY = 6
LEAN = 1.5


class Costs:
    """A Kalman filter on the curve's logarithm.

    It is fed only the ratio of neighbouring steps, which cancels the context's length and the machine's other load.
    Routed experts and cache misses need no model: they make the curve steeper.
    """

    def __init__(self, accelerated: bool) -> None:
        rows = np.array(KNOTS, float)
        times = np.hypot(rows, GPU_KNEE if accelerated else CPU_KNEE)
        self._prior = np.log(times / times[0])
        size = np.log(rows)
        # The whole curve may be steeper, it may bend, and a kernel's tile may put a step in it.
        tiles = 0.002 * np.diag((rows > 1) & (rows < 8))
        self._doubt = 0.03 * np.outer(size, size) + 0.02 * np.minimum.outer(size, size) + tiles
        self._curve, self._covariance = self._prior, self._doubt
        self._weights = np.array([np.interp(np.arange(KNOTS[-1] + 1), rows, knot) for knot in np.eye(len(rows))]).T
        self._table = self._tabulated(self._curve)
        self._plans = 0
        self._last = (0, 0, 0.0)
        self._steps = 0  # since the curve was last changed
        self.unit = 0.0  # seconds of a one-row step, lately

    def of(self, rows: int) -> float:
        """A step's time, in one-row steps."""
        return _read(self._table, rows)

    def to_plan(self, rows: int) -> Callable[[int], float]:
        """`of`, for a step of at least `rows`. Now and then it is too hopeful or too gloomy, as far as it is unsure."""
        self._plans += 1
        turn, wait = divmod(self._plans, LEAN_EVERY)
        if wait or rows > KNOTS[-1]:
            return self.of
        change = np.eye(len(KNOTS)) - self._weights[rows]
        spread = np.sqrt(np.abs((change @ self._covariance * change).sum(axis=1))) * (np.array(KNOTS) > rows)
        return partial(_read, self._tabulated(self._curve + (LEAN if turn % 2 else -LEAN) * spread))

    def record(self, sequences: int, rows: int, seconds: float) -> None:
        (before, other, took), self._last = self._last, (sequences, rows, seconds)
        unit = seconds / self.of(rows)
        # A step may stall to compile, but none is quick by accident.
        self.unit = min(unit, 1.1 * self.unit) if before == sequences else unit
        self._steps += 1
        if before == sequences and rows != other and max(rows, other) <= KNOTS[-1]:
            self._learn(rows, other, math.log(seconds / took))
        elif self._steps * FADING > 0.1:
            self._learn(rows=1, other=1, ratio=0.0)

    def _learn(self, rows: int, other: int, ratio: float) -> None:
        faded, self._steps = self._steps * FADING, 0
        curve = self._curve + faded * (self._prior - self._curve)
        covariance = self._covariance + faded * (self._doubt - self._covariance)
        change = self._weights[rows] - self._weights[other]
        shared = covariance @ change
        variance = float(change @ shared) + NOISE**2
        bound = OUTLIER * math.sqrt(variance)
        surprise = min(max(ratio - float(change @ curve), -bound), bound)
        self._curve = curve + shared * (surprise / variance)
        self._covariance = covariance - np.outer(shared, shared / variance)
        self._table = self._tabulated(self._curve)

    def _tabulated(self, curve: NDArray[np.float64]) -> list[float]:
        table: list[float] = np.maximum.accumulate(np.exp(self._weights @ curve)).tolist()
        return table


def _read(table: list[float], rows: int) -> float:
    return table[rows] if rows <= KNOTS[-1] else table[-1] * rows / KNOTS[-1]
