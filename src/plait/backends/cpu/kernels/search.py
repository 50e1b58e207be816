"""Choose the scales and codes that lose the least, for any block layout.

A vector lane is a whole block, so the search reads as if for one block and never combines lanes. It minimises a
weighted squared error. Rounding a group with a trial scale yields five sums, and those give both the error of any
scale and offset with the same codes and the best pair outright.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from plait.backends.cpu.kernel import Kernel
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.simd import Index, Pointer, Value, f32, i32, u8
from plait.quant.layouts import Blocks, Field

# Blocks searched at once. On AVX2 that is two registers, which hides the latency of the sums.
LANES = 16
# Trial scales in a sweep. Twice as many gain about one percent.
_SWEEP = 16
_SMALLEST_HALF = 2.0**-24
# Multiples of these, less their whole parts, cover a square evenly.
_STRIDES = (0.7548777, 0.5698403)


class Table:
    """Scratch memory that holds one vector at each index."""

    def __init__(self, start: Pointer) -> None:
        self.start = start

    def __getitem__(self, index: Index) -> Value:
        return self.start.load(index * LANES, LANES)

    def __setitem__(self, index: Index, value: Value) -> None:
        self.start[index * LANES] = value


class Sums(NamedTuple):
    """Over values x with weights w and levels q: the sums of w, wx, wq, wqq and wqx."""

    w: Value
    x: Value
    q: Value
    qq: Value
    qx: Value

    def error(self, scale: Value, offset: Value) -> Value:
        """Of scale * q + offset, less the sum of wxx, which no choice changes."""
        return scale * (scale * self.qq + 2 * (offset * self.q - self.qx)) + offset * (offset * self.w - 2 * self.x)


def _rounded(x: Value) -> Value:
    return (x + 1.5 * 2**23) - 1.5 * 2**23


def _field_range(field: Field, signed: bool = False, zero: int = 0) -> tuple[int, int]:
    count = 1 << sum(piece.width for piece in field)
    lowest = -(count // 2) if signed else -zero
    return lowest, lowest + count - 1


class _Best:
    """In each lane, the values that were offered with the least error."""

    def __init__(self, k: Kernel, count: int) -> None:
        self._error = k.variable(k.constant(3e38, f32, LANES))
        self.values = [k.zeros(LANES) for _ in range(count)]

    def offer(self, error: Value, *values: Value) -> None:
        better = error < self._error
        for kept, value in zip((self._error, *self.values), (error, *values), strict=True):
            kept.set(better.select(value, kept))


class Search:
    """Fill `x` and `w` with values and their importance, and `run`.

    That leaves the factors in `d` and `m`, and each group's whole numbers in `scales` and `mins`.
    """

    def __init__(self, k: Kernel, layout: Blocks, scratch: Pointer, guided: Value) -> None:
        # With an importance matrix, clipping idle columns hard can pay, and a second sweep tries that.
        self.trials = (1 + guided) * _SWEEP
        self.k, self.layout, self.groups = k, layout, layout.block // layout.group
        self.x, self.w, self.scales, self.mins = (Table(scratch + i * layout.block * LANES) for i in range(4))
        self.levels = [code - layout.zero for code in layout.codebook or range(1 << layout.code_bits)]
        self.has_offset = layout.m is not None
        self.zero = k.constant(0, f32, LANES)
        self.d, self.m = k.zeros(LANES), k.zeros(LANES)

    def run(self, codes: Table) -> None:
        self._weigh()
        for group in self.k.range(self.groups):
            self.scales[group], self.mins[group] = self._fit(group)
        if self.layout.scales:
            self._share_factors()
            self._round_scales()
        else:
            self._set_factors(self.scales[0], self.mins[0] * self.layout.min_sign)
            self.scales[0] = self.mins[0] = self.zero + 1
        for group in self.k.range(self.groups):
            scale, offset = self.d * self.scales[group], self.m * self.mins[group] * self.layout.min_sign
            for i, _, code in self._levels(group, scale, offset):
                codes[i] = code

    def _weigh(self) -> None:
        """Large weights count for a little more, since clipping them is no random error."""
        k, squares = self.k, self.k.zeros(LANES)
        for i in k.range(self.layout.block):
            squares.set(k.fma(self.x[i], self.x[i], squares))
        unit = numerics.reciprocal(squares * (1 / self.layout.block))
        for i in k.range(self.layout.block):
            self.w[i] *= k.fma(self.x[i] * self.x[i], unit, 2).math("sqrt")

    def _members(self, group: Value) -> Iterator[Value]:
        """The indices in a group, two to a turn of the loop."""
        first = group * self.layout.group
        for start in self.k.range(first, first + self.layout.group, 2):
            yield from (start, start + 1)

    def _nearest(self, y: Value) -> tuple[Value, Value]:
        """The level nearest to `y`, and its code."""
        k, layout = self.k, self.layout
        y = y.max(self.levels[0]).min(self.levels[-1])
        if not layout.codebook:
            level = _rounded(y)
            return level, level.to(i32) + layout.zero
        # A codebook is smooth enough for a curve through its midpoints to stand in for fifteen comparisons.
        midpoints = [(low + high) / 2 for low, high in pairwise(self.levels)]
        curve = np.polynomial.polynomial.polyfit(midpoints, range(1, len(self.levels)), 5)
        code = numerics.polynomial(k, y, curve.astype(np.float32).tolist()).to(i32)
        dot = k.isa.dot(k.isa.lanes, 1)
        entries = Value.join([dot.look_up(layout.codebook, part.view(u8)) for part in code.split(k.isa.lanes)])
        return ((entries.view(i32) & 0xFF) - layout.zero).to(f32), code

    def _levels(self, group: Value, scale: Value, offset: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Each member's index, level and code."""
        inverse = numerics.reciprocal(scale)
        shift = -offset * inverse
        for i in self._members(group):
            yield i, *self._nearest(self.k.fma(self.x[i], inverse, shift) if self.has_offset else self.x[i] * inverse)

    def _totals(self, group: Value) -> tuple[Value, Value]:
        """The sums that no rounding changes."""
        w, x = self.k.zeros(LANES), self.k.zeros(LANES)
        for i in self._members(group) if self.has_offset else ():
            w += self.w[i]
            x += self.w[i] * self.x[i]
        return w, x

    def _try(self, group: Value, totals: tuple[Value, Value], scale: Value, offset: Value) -> Sums:
        k = self.k
        q, qq, qx = (k.zeros(LANES) for _ in range(3))
        for i, level, _ in self._levels(group, scale, offset):
            weighted = self.w[i] * level
            qq.set(k.fma(weighted, level, qq))
            qx.set(k.fma(weighted, self.x[i], qx))
            if self.has_offset:
                q += weighted
        return Sums(*totals, q, qq, qx)

    def _solve(self, sums: Sums, offset: Value) -> tuple[Value, Value]:
        """The best scale and offset. Where the levels are too alike to tell the two apart, `offset` stays."""
        if self.has_offset:
            determinant = sums.w * sums.qq - sums.q * sums.q
            solved = (sums.qq * sums.x - sums.q * sums.qx) / determinant
            offset = (determinant > 1e-5 * sums.w * sums.qq).select(solved, offset)
            offset = offset.min(0) if self.layout.mins else offset
        return (sums.qx - offset * sums.q) * numerics.reciprocal(sums.qq), offset

    def _guess(self, trial: Value, low: Value, high: Value) -> tuple[Value, Value]:
        """Trials put the group's extremes a little inside or outside the outermost levels."""
        first, last = self.levels[0], self.levels[-1]
        shrink = 1 / (1 + 0.08 * (trial - _SWEEP + 1).max(0).to(f32))
        low, high = low * shrink, high * shrink
        if self.has_offset:
            turns = [trial.to(f32) * stride + 0.4 for stride in _STRIDES]
            below, above = ((turn - turn.to(i32).to(f32)) * 1.6 - 1.2 for turn in turns)
            scale = (high - low) / (last + below + above)
            return scale, low + scale * below
        extreme, along = (high > -low).select(high, low), (trial % _SWEEP).to(f32) * (1 / (_SWEEP - 1))
        if self.layout.codebook:
            end = (trial & 1).equals(0).select(self.k.constant(first, f32), last)
            return extreme / (end * (0.85 + 0.4 * along)), self.zero
        # The lowest level has no twin above zero, so the largest value takes it, whatever its sign.
        inside = 0.5 - 0.14 * first
        return extreme / (first + inside - (inside + 0.9) * along), self.zero

    def _fit(self, group: Value) -> tuple[Value, Value]:
        """The best scale and offset for a group, as if they could be any floats."""
        k, totals, best = self.k, self._totals(group), _Best(self.k, 2)
        start = self.x[group * self.layout.group]
        # Types with mins can only subtract them.
        low, high = k.variable(start.min(0) if self.layout.mins else start), k.variable(start)
        for i in self._members(group):
            low.set(low.min(self.x[i]))
            high.set(high.max(self.x[i]))
        for trial in k.range(self.trials + 2):
            # The last two start from the best so far.
            fresh, guess = trial < self.trials, self._guess(trial, low, high)
            scale, offset = (fresh.select(new, old) for new, old in zip(guess, best.values, strict=True))
            sums = self._try(group, totals, scale, offset)
            scale, offset = self._solve(sums, offset)
            best.offer(sums.error(scale, offset), scale, offset)
        return best.values[0], best.values[1]

    def _set_factors(self, d: Value, m: Value) -> None:
        for factor, value in ((self.d, d), (self.m, m)):
            held = value.max(-numerics.LARGEST_HALF).min(numerics.LARGEST_HALF)
            factor.set(numerics.from_half(self.k, numerics.to_half(self.k, held)))

    def _ranges(self) -> tuple[tuple[int, int], tuple[int, int]]:
        layout = self.layout
        scales = _field_range(layout.scales[0], layout.signed_scales, int(layout.scale_zero))
        return scales, _field_range(layout.mins[0]) if layout.mins else (0, 0)

    def _share_factors(self) -> None:
        """Give the largest scale and min the largest numbers, and count the others in the same units."""
        k, (scales, mins) = self.k, self._ranges()
        scale, offset = k.zeros(LANES), k.zeros(LANES)
        for group in k.range(self.groups):
            scale.set((abs(self.scales[group]) > abs(scale)).select(self.scales[group], scale))
            offset.set(offset.min(self.mins[group]))
        d, m = scale / max(scales, key=abs), -offset / max(mins[1], 1)
        self._set_factors(abs(d).max(_SMALLEST_HALF).math("copysign", d), m.max(_SMALLEST_HALF))
        for group in k.range(self.groups):
            self.scales[group], self.mins[group] = self.scales[group] / self.d, self.mins[group] / -self.m

    def _neighbours(self, number: Value, limits: tuple[int, int]) -> Iterator[Value]:
        centre = _rounded(number.max(limits[0] + 1).min(limits[1] - 1))
        for step in self.k.range(-1, 2):
            yield centre + step.to(f32)

    def _round_scales(self) -> None:
        """Round each group again with the whole numbers around its scale and min, then fit the factors to the best."""
        k, (scales, mins) = self.k, self._ranges()
        block = [k.zeros(LANES) for _ in Sums._fields]
        for group in k.range(self.groups):
            totals, best = self._totals(group), _Best(k, 5)
            for a in self._neighbours(self.scales[group], scales):
                for b in self._neighbours(self.mins[group], mins) if self.has_offset else [self.zero]:
                    sums = self._try(group, totals, self.d * a, -self.m * b)
                    best.offer(sums.error(self.d * a, -self.m * b), a, b, sums.q, sums.qq, sums.qx)
            a, b, q, qq, qx = best.values
            self.scales[group], self.mins[group] = a, b
            for total, term in zip(
                block, (b * b * totals[0], b * totals[1], a * b * q, a * a * qq, a * qx), strict=True
            ):
                total += term
        d, offset = self._solve(Sums(*block), -self.m)
        self._set_factors(d, -offset)
