"""Low-rank terms. An item is a piece of a factor that fits the fastest cache, and a band of rows.

Each row is computed by itself, in one order, so its bits do not depend on its neighbours. Factors are stored in the
narrowest of `STORED` that holds them exactly, and widened as they are read.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from plait.backends.cpu.kernel import Floats, Int, Ints, Kernel, Row, Words
from plait.backends.cpu.kernels import numerics, rows
from plait.backends.cpu.kernels.matmul import BAND
from plait.backends.cpu.simd import Index, Pointer, Value, f32, i64, u16, u32

STORED = ("bfloat16", "float16", "float32")
# `shrink` takes this many ranks together, and this many columns at a time.
RANKS = 8
_CHUNK = 512
# `expand` keeps this many registers of totals, and its item is this many columns.
REGISTERS = 8
BLOCK = 256


class Entry(NamedTuple):
    """A row of a kernel's table: a term, or for `shrink` a few of its ranks."""

    address: int
    stored: int  # its place in STORED
    expert_bytes: int  # 0 if all experts share the factor
    column: int  # of the scales
    start: int  # in a slot of a shrunk row
    rank: int
    gain: int  # the bits of a float32


ADDRESS, KIND, EXPERT_BYTES, COLUMN, START, RANK, GAIN = range(len(Entry._fields))


class Slots(NamedTuple):
    number: int
    routed: bool


def scales(k: Kernel, given: Floats, out: Row, *, width: int) -> None:
    rows.copy(k, given + k.item * width, out, width)


def _factor(entry: Pointer, route: Pointer, row: Value, slot: Value, slots: Slots) -> Value:
    """The address of the factor that a slot of a row takes."""
    expert = route[row * rows.padded(2 * slots.number) + slots.number + slot].to(i64) if slots.routed else slot
    return entry[ADDRESS] + expert * entry[EXPERT_BYTES]


def _each_type(k: Kernel, entry: Pointer, address: Value) -> Iterator[Callable[[Index, int], Value]]:
    """A function that loads a factor's numbers as float32. The loop's body is compiled once for each type."""
    for number, name in enumerate(STORED):
        source = Pointer.at(address, f32 if name == "float32" else u16)

        def load(offset: Index, lanes: int, source: Pointer = source, name: str = name) -> Value:
            found = source.load(offset, lanes)
            if name == "float16":
                return numerics.from_half(k, found)
            return found if name == "float32" else (found.to(u32) << 16).view(f32)

        with k.when(entry[KIND].equals(number)):
            yield load


def _band(k: Kernel, band: Value, count: Value) -> Iterator[Value]:
    return k.range(band * BAND, ((band + 1) * BAND).min(count))


def _whole_vector(k: Kernel, x: Value) -> Value:
    """Followed by zeros."""
    lanes = k.isa.lanes
    spread = x.broadcast(lanes) if x.lanes == 1 else x.shuffle(i % x.lanes for i in range(lanes))
    return x if x.lanes == lanes else (k.lane_numbers(lanes) < x.lanes).select(spread, 0)


def shrink(
    k: Kernel,
    table: Words,
    entries: Int,
    count: Int,
    scales: Floats,
    scales_stride: Int,
    route: Floats,
    x: Floats,
    x_stride: Int,
    x_slot: Int,
    out: Floats,
    out_stride: Int,
    out_slot: Int,
    *,
    width: int,
    slots: Slots,
) -> None:
    """An entry's part of `a` is [vectors of columns, RANKS, lanes]."""
    entry, lanes = table + k.item % entries * len(Entry._fields), k.isa.lanes
    for first, columns in k.chunks(width, _CHUNK):
        for row in _band(k, k.item // entries, count):
            scale = scales[row * scales_stride + entry[COLUMN]]
            with k.when(scale.differs(0)):
                for slot in k.range(slots.number):
                    source, totals = x + row * x_stride + slot * x_slot + first, [k.zeros(lanes) for _ in range(RANKS)]
                    for load in _each_type(k, entry, _factor(entry, route, row, slot, slots)):
                        for column, held in k.chunks(columns, lanes):
                            values = _whole_vector(k, source.load(column, held))
                            for rank, total in enumerate(totals):
                                total.set(k.fma(load((first + column) * RANKS + rank * lanes, lanes), values, total))
                    target = out + row * out_stride + slot * out_slot + entry[START]
                    gain = scale * (entry + GAIN).view(f32)[0]
                    before = (k.constant(0) + first > 0).select(target.load(0, RANKS), 0)
                    target[0] = before + _sums(list(totals)) * gain


def _sums(vectors: list[Value]) -> Value:
    """Each vector's sum, side by side."""
    joined = Value.join(vectors)
    while joined.lanes > len(vectors):
        joined = joined[0::2] + joined[1::2]
    return joined


def pick(
    k: Kernel, table: Words, entries: Int, scales: Row, indices: Ints, stride: Int, out: Row, *, by: str | None
) -> None:
    """An entry's `a` is float32, [indices, padded rank]."""
    index = indices[k.item * stride].to(i64) if by else k.constant(0)
    for number in k.range(entries):
        entry = table + number * len(Entry._fields)
        gain = scales[entry[COLUMN]] * (entry + GAIN).view(f32)[0]
        if by == "token":
            gain = (index >= 0).select(gain, 0)
        source = Pointer.at(entry[ADDRESS], f32) + index.max(0) * entry[RANK]
        for rank in k.range(0, entry[RANK], RANKS):
            out[entry[START] + rank] = source.load(rank, RANKS) * gain


def expand(
    k: Kernel,
    table: Words,
    entries: Int,
    count: Int,
    scales: Floats,
    scales_stride: Int,
    route: Floats,
    shrunk: Floats,
    shrunk_stride: Int,
    shrunk_slot: Int,
    y: Floats,
    y_stride: Int,
    *,
    width: int,
    slots: Slots,
) -> None:
    """An entry's `b` is [tiles of columns, rank, REGISTERS * lanes]."""
    blocks, tile = -(-width // BLOCK), REGISTERS * k.isa.lanes
    first, whole = k.item % blocks * BLOCK, width - width % tile

    def add(entry: Pointer, address: Value, low: Pointer, target: Pointer, column: Index, lanes: int) -> None:
        # Summing a term apart from y keeps its small parts from being rounded away one by one.
        total = k.zeros(tile)
        for load in _each_type(k, entry, address):
            for rank in k.range(entry[RANK]):
                total.set(k.fma(load(entry[RANK] * column + rank * tile, tile), low[rank], total))
        target[column] = target.load(column, lanes) + total[:lanes]

    for number in k.range(entries):
        entry = table + number * len(Entry._fields)
        for row in _band(k, k.item // blocks, count):
            with k.when(scales[row * scales_stride + entry[COLUMN]].differs(0)):
                for slot in k.range(slots.number):
                    low = shrunk + row * shrunk_stride + slot * shrunk_slot + entry[START]
                    where = (entry, _factor(entry, route, row, slot, slots), low, y + row * y_stride + slot * width)
                    for column in k.range(first, (first + BLOCK).min(whole), tile):
                        for line in range(0, tile, 16):
                            # The next row is far away, where the processor would not look.
                            where[-1].prefetch(y_stride + column + line)
                        add(*where, column, tile)
                    if whole < width:
                        with k.when(first + BLOCK > whole):
                            add(*where, whole, width - whole)
