"""Kernels whose item is one row. Consecutive ones run back to back on a row, while it is in the cache."""

import math
from collections.abc import Callable

from plait.backends.cpu.kernel import LANES, Float, Floats, Int, Ints, Kernel, Row
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.simd import Index, Pointer, Value, f32, i32, i64


def padded(width: int) -> int:
    """The floats from one row of a buffer to the next. Kernels may read and spoil the columns past `width`."""
    return -(-width // LANES) * LANES


def _mean(k: Kernel, width: int, term: Callable[[Index, int], Value]) -> Value:
    total, rest = k.zeros(LANES), k.zeros(1)
    for column, lanes in k.chunks(width):
        if lanes == LANES:
            total += term(column, lanes)
        else:
            rest += term(column, lanes).sum()
    return (total.sum() + rest) / width


def norm(k: Kernel, x: Row, weight: Floats, eps: Float, out: Row, *, width: int, group: int, center: bool) -> None:
    for start in k.range(0, width, group):
        values = x + start
        if center:
            mean = _mean(k, group, values.load)
            for column, lanes in k.chunks(group):
                out[start + column] = values.load(column, lanes) - mean
            values = out + start

        def square(column: Index, lanes: int, load: Callable[[Index, int], Value] = values.load) -> Value:
            value = load(column, lanes)
            return value * value

        factor = 1 / (_mean(k, group, square) + eps).math("sqrt")
        for column, lanes in k.chunks(group):
            out[start + column] = values.load(column, lanes) * factor * weight.load(column, lanes)


def magnitude(k: Kernel, x: Row, floor: Float, out: Row, *, width: int, center: bool, reciprocal: bool) -> None:
    mean = _mean(k, width, x.load) if center else k.constant(0, f32)

    def square(column: Index, lanes: int) -> Value:
        value = x.load(column, lanes) - mean
        return value * value

    root = _mean(k, width, square).max(floor).math("sqrt")
    out[0] = 1 / root if reciprocal else root


def combine_vector(k: Kernel, x: Row, vector: Floats, out: Row, *, width: int, group: int, kind: str) -> None:
    if group == 1:
        for column, lanes in k.chunks(width):
            out[column] = _combined(kind, x.load(column, lanes), vector[0])
        return
    for start in k.range(0, width, group):
        combine(k, x + start, vector, out + start, width=group, kind=kind)


def activate(k: Kernel, x: Row, out: Row, *, width: int, kind: str) -> None:
    functions: dict[str, Callable[[Value], Value]] = {
        "silu": lambda v: v * numerics.sigmoid(k, v),
        "gelu": lambda v: v * numerics.normal_cdf(k, v),
        "gelu_tanh": lambda v: v * numerics.sigmoid(k, math.sqrt(8 / math.pi) * v * k.fma(v * v, 0.044715, 1)),
        "relu": lambda v: v.max(0),
        "relu_squared": lambda v: v.max(0) * v,
        "sigmoid": lambda v: numerics.sigmoid(k, v),
        "tanh": lambda v: numerics.tanh(k, v),
        "softplus": lambda v: numerics.softplus(k, v),
        "exp": lambda v: numerics.exp(k, v.min(80)),
        "signed_root": lambda v: abs(v).math("sqrt").math("copysign", v),
    }
    for column, lanes in k.chunks(width, 2 * k.isa.lanes):
        out[column] = functions[kind](x.load(column, lanes))


def scale(k: Kernel, x: Row, factor: Float, out: Row, *, width: int) -> None:
    for column, lanes in k.chunks(width):
        out[column] = x.load(column, lanes) * factor


def clamp(k: Kernel, x: Row, low: Float, high: Float, out: Row, *, width: int) -> None:
    for column, lanes in k.chunks(width):
        out[column] = x.load(column, lanes).max(low).min(high)


def _combined(kind: str, a: Value, b: Value) -> Value:
    return a + b if kind == "add" else a * b


def combine(k: Kernel, x: Row, y: Row, out: Row, *, width: int, kind: str) -> None:
    for column, lanes in k.chunks(width):
        out[column] = _combined(kind, x.load(column, lanes), y.load(column, lanes))


def gate(k: Kernel, x: Row, gates: Row, out: Row, *, runs: int, count: int) -> None:
    for run in k.range(runs):
        scale(k, x + run * count, gates[run], out + run * count, width=count)


def copy(k: Kernel, source: Pointer, target: Pointer, count: int) -> None:
    for column, lanes in k.chunks(count):
        target[column] = source.load(column, lanes)


def columns(k: Kernel, x: Row, start: Int, period: Int, out: Row, *, runs: int, count: int) -> None:
    for run in k.range(runs):
        copy(k, x + run * period + start, out + run * count, count)


def join(k: Kernel, x: Row, y: Row, out: Row, *, runs: int, counts: tuple[int, int]) -> None:
    for run in k.range(runs):
        copy(k, x + run * counts[0], out + run * sum(counts), counts[0])
        copy(k, y + run * counts[1], out + run * sum(counts) + counts[0], counts[1])


def crop(k: Kernel, x: Floats, outputs: Ints, out: Row, *, width: int) -> None:
    copy(k, x + outputs[k.item].to(i64) * padded(width), out, width)


def uncrop(k: Kernel, x: Floats, outputs: Ints, count: Int, out: Row, *, width: int) -> None:
    for column, lanes in k.chunks(width):
        out[column] = k.constant(0, f32, lanes)
    # Bisect for the last output row that is not after this one.
    low, high = k.variable(0), k.variable(count)
    with k.repeat(lambda: low + 1 < high):
        middle = (low + high) // 2
        after = outputs[middle].to(i64) > k.item
        low.set(after.select(low, middle))
        high.set(after.select(middle, high))
    with k.when(count > 0), k.when(outputs[low].to(i64).equals(k.item)):
        copy(k, x + low * padded(width), out, width)


def depthwise(
    k: Kernel, x: Floats, weight: Floats, side: Int, margin: Int, out: Row, *, width: int, size: int, stride: int
) -> None:
    top, left = k.item // side * stride - margin, k.item % side * stride - margin
    for column, lanes in k.chunks(width, 2 * LANES):
        total = k.zeros(lanes)
        for down in k.range(top.max(0), (top + size).min(side * stride)):
            for across in k.range(left.max(0), (left + size).min(side * stride)):
                pixel = x + (down // stride * side + across // stride) * padded(stride**2 * width)
                pixel += (down % stride * stride + across % stride) * width
                taps = weight + ((down - top) * size + across - left) * width
                total.set(k.fma(pixel.load(column, lanes), taps.load(column, lanes), total))
        out[column] = total


def angles(
    k: Kernel, positions: Ints, frequencies: Floats, axes: Ints, magnitude: Float, shift: Int, out: Row, *, pairs: int
) -> None:
    for pair, lanes in k.chunks(pairs, k.isa.lanes):
        position = k.constant(0, i32)
        for axis in range(4):
            position = axes.load(pair, lanes).equals(axis).select(positions[k.item * 4 + axis], position)
        cos, sin = numerics.cos_sin(k, (position + shift.to(i32)).to(f32) * frequencies.load(pair, lanes))
        out[pair], out[pairs + pair] = cos * magnitude, sin * magnitude


def temperature(k: Kernel, positions: Ints, scale: Float, length: Int, offset: Int, out: Row) -> None:
    steps = (positions[k.item * 4].to(i64) + offset) // length
    out[0] = k.fma(numerics.log(k, (steps + 1).to(f32)), scale, 1)


def rotate(k: Kernel, x: Row, turns: Row, out: Row, *, width: int, head: int, pairs: int, adjacent: bool) -> None:
    for start in k.range(0, width, head):
        source, target = x + start, out + start
        for pair, lanes in k.chunks(pairs, k.isa.lanes):
            if adjacent:
                both = source.load(2 * pair, 2 * lanes)
                a, b = both[0::2], both[1::2]
            else:
                a, b = source.load(pair, lanes), source.load(pairs + pair, lanes)
            cos, sin = turns.load(pair, lanes), turns.load(pairs + pair, lanes)
            a, b = a * cos - b * sin, b * cos + a * sin
            if not adjacent:
                target[pair], target[pairs + pair] = a, b
            elif lanes == 1:
                target[2 * pair], target[2 * pair + 1] = a, b
            else:
                target[2 * pair] = a.shuffle([i // 2 + i % 2 * lanes for i in range(2 * lanes)], b)
        copy(k, source + 2 * pairs, target + 2 * pairs, head - 2 * pairs)
