"""Recurrences. An item is some columns of one run, and takes its rows in order.

Each row reads its state from one slot and writes it to the same or another, so a snapshot costs no copy.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from plait.backends.cpu.kernel import Floats, Int, Ints, Kernel
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.kernels.rows import padded
from plait.backends.cpu.simd import Index, Pointer, Value, f32, i64

# The columns in an item of a convolution.
SPAN = 256
# The most in an item of a pooling.
POOLED = 64
# Rows lie too far apart for the processor to see the next ones coming, so they are asked for this far ahead.
_AHEAD = 3
_LINE = 16


@dataclass(frozen=True)
class Heads:
    count: int
    width: int
    key_count: int
    key_width: int
    strip: int
    tiled: bool
    decays: int  # for each head: one, or one for each row of S

    @property
    def strips(self) -> int:
        return self.count * self.width // self.strip


def _rows(k: Kernel, runs: Pointer, parts: int) -> tuple[Value, Value, Value]:
    """This item's part, and its run's first row and end."""
    run = runs + k.item // parts * 3
    return k.item % parts, run[0].to(i64), (run[0] + run[1]).to(i64)


def _slots(states: Pointer, size: Index, slots: Pointer, row: Value) -> Iterator[Pointer]:
    """The state that a row reads, and the one that it writes."""
    return (states + slots[2 * row + side].to(i64) * size for side in range(2))


def convolve(
    k: Kernel, x: Floats, weight: Floats, states: Floats, size: Int, runs: Ints, slots: Ints, out: Floats,
    *, width: int, taps: int,
) -> None:  # fmt: skip
    """`weight` is [taps, width]."""
    part, first, end = _rows(k, runs, -(-width // SPAN))
    whole = part < width // SPAN
    for count, applies in ((min(width // SPAN, 1) * SPAN, whole), (width % SPAN, whole.equals(0))):
        with k.when(applies):
            for row in k.range(first, end):
                source, target = _slots(states, size, slots, row)
                for offset, lanes in k.chunks(count, _LINE):
                    column = part * SPAN + offset
                    place = row * padded(width) + column
                    for buffer in (x, out):
                        buffer.prefetch(place + _AHEAD * padded(width))
                    window = [*(source.load(tap * width + column, lanes) for tap in range(taps - 1))]
                    window.append(x.load(place, lanes))
                    total = window[0] * weight.load(column, lanes)
                    for tap in range(1, taps):
                        total = k.fma(window[tap], weight.load(tap * width + column, lanes), total)
                        target[(tap - 1) * width + column] = window[tap]
                    out[place] = total


class _Product:
    """A vector times a strip of S. Even and odd rows of S are summed apart, to hide an addition's latency."""

    def __init__(self, k: Kernel, vector: Pointer, strip: int) -> None:
        self._k, self._vector, self._sums = k, vector, (k.zeros(strip), k.zeros(strip))

    def add(self, start: Index, offset: int, values: Value) -> None:
        total = self._sums[offset % 2]
        total.set(self._k.fma(values, self._vector[start + offset], total))

    @property
    def total(self) -> Value:
        return self._sums[0] + self._sums[1]


def scan(
    k: Kernel, x: Floats, queries: Floats, keys: Floats, probes: Floats, decays: Floats, strengths: Floats,
    states: Floats, size: Int, runs: Ints, slots: Ints, out: Floats, *, heads: Heads, delta: bool,
) -> None:  # fmt: skip
    """One walk of a strip for each row. It updates S, reads the result, and tries the next row's key on it.

    `probes` are the keys to try. That is before S decays, so if its rows have decays of their own, they include those.
    """
    strip, depth, by_key = heads.strip, heads.key_width, heads.decays > 1
    part, first, end = _rows(k, runs, heads.strips)
    head = part // (heads.width // strip)
    key_head = head % heads.key_count if heads.tiled else head // (heads.count // heads.key_count)
    stride, key_stride = padded(heads.count * heads.width), padded(heads.key_count * depth)
    queries, keys, states = queries + key_head * depth, keys + key_head * depth, states + part * depth * strip
    x, out, decays, strengths = x + part * strip, out + part * strip, decays + head * heads.decays, strengths + head
    probes, decay_stride = probes + key_head * depth, padded(heads.count * heads.decays)

    recalled = k.variable(k.constant(0, f32, strip))
    if delta:
        source, _ = _slots(states, size, slots, first)
        trial = _Product(k, probes + first * key_stride, strip)
        for start, count in k.chunks(depth, _LINE):
            for offset in range(count):
                trial.add(start, offset, source.load((start + offset) * strip, strip))
        recalled.set(trial.total)

    for row in k.range(first, end):
        source, target = _slots(states, size, slots, row)
        for buffer, step in ((x, stride), (out, stride), (decays, decay_stride), (strengths, padded(heads.count))):
            buffer.prefetch((row + _AHEAD) * step)
        own_decays, news = decays + row * decay_stride, x.load(row * stride, strip)
        decay = own_decays[0].broadcast(strip)
        if delta:
            news = news - recalled if by_key else k.fma(recalled, -decay, news)
        news *= strengths[row * padded(heads.count)]
        key, result = keys + row * key_stride, _Product(k, queries + row * key_stride, strip)
        trial = _Product(k, probes + (row + 1).min(end - 1) * key_stride, strip)
        for start, count in k.chunks(depth, _LINE):
            for buffer in (queries, keys, probes, decays) if by_key else (queries, keys):
                buffer.prefetch((row + _AHEAD) * key_stride + start)
            for offset in range(count):
                place = (start + offset) * strip
                # The next item's strip comes in from memory while this one is worked on.
                source.prefetch(place + depth * strip)
                if by_key:
                    decay = own_decays[start + offset]
                # Fusing the decay's product keeps a tiny decay from making slow subnormal numbers.
                values = target[place] = k.fma(source.load(place, strip), decay, news * key[start + offset])
                result.add(start, offset, values)
                if delta:
                    trial.add(start, offset, values)
        out[row * stride] = result.total
        recalled.set(trial.total)


def compress(
    k: Kernel, x: Floats, gates: Floats, offsets: Floats, ratio: Int, states: Floats, size: Int, runs: Ints,
    slots: Ints, out: Floats, *, width: int, halves: int,
) -> None:  # fmt: skip
    """A softmax that takes its rows one at a time. A sum of weights of zero marks a group with no rows yet."""
    span, zero = math.gcd(width, POOLED), k.constant(0, f32)
    part, first, end = _rows(k, runs, width // span)
    for row in k.range(first, end):
        source, target = _slots(states, size, slots, row)
        place = source[part * span].to(i64)
        whole = (place + 1).equals(ratio)
        for offset, lanes in k.chunks(span, k.isa.lanes):
            column, groups = part * span + offset, []
            for group in range(halves):
                within = (halves - 1 - group) * width + column
                at = row * padded(halves * width) + within
                gate = gates.load(at, lanes) + offsets.load(place * (halves * width) + within, lanes)
                top, mass, total = (source.load((1 + 3 * group + i) * width + column, lanes) for i in range(3))
                top = (mass > 0).select(top, gate)
                higher = top.max(gate)
                fade, weight = numerics.exp(k, top - higher), numerics.exp(k, gate - higher)
                groups.append((higher, k.fma(mass, fade, weight), k.fma(total, fade, weight * x.load(at, lanes))))
            out[row * padded(width) + column] = groups[0][2] / groups[0][1]
            target[column] = whole.select(zero, (place + 1).to(f32)).broadcast(lanes)
            for group, (own, following) in enumerate(pairwise([*groups, (zero.broadcast(lanes),) * 3])):
                for i in range(3):
                    target[(1 + 3 * group + i) * width + column] = whole.select(following[i], own[i])
