"""Attention over pages.

A state's keys and its values are each [heads, pages, page bytes]. A page of values is its rows one after another,
as GGUF would store them, so that a vector lane is a column. A page of keys is the transpose, so that a lane is a
row: each number of the stored row (a float16, or one of Q8_0's codes) is followed by that of the other rows.

A sequence is cut into segments at fixed rows. Each segment gives a *partial*: the sum of values weighted by
exp(score - top), the top score, and the sum of the weights. Partials are merged in order, so a result is the same
whether one item walks all its segments or each segment is an item of its own.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from plait.backends.cpu.kernel import Bytes, Float, Floats, Int, Ints, Kernel, Row
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.kernels.encode import store
from plait.backends.cpu.kernels.rows import padded
from plait.backends.cpu.simd import Index, Pointer, Value, f32, i8, i32, i64, u16
from plait.graph.state import PAGE
from plait.quant.layouts import F16, Layout

SEGMENT = 8 * PAGE
# The most rows of a run that one item takes.
TILE = 24
# The top score of a partial that has seen nothing. It is finite, so that two of them merge without a NaN.
_NOTHING = -1e30
# How far ahead keys are asked for, in bytes.
_AHEAD = 4096

# Loads floats, given the first and how many.
Line = Callable[[int, int], Value]


@dataclass(frozen=True)
class Heads:
    """The shape of one layer's attention."""

    count: int  # key heads
    group: int  # query heads for each
    key_width: int
    value_width: int
    kv_type: Layout

    @property
    def key_page(self) -> int:
        return PAGE * self.kv_type.row_bytes(self.key_width)

    @property
    def value_page(self) -> int:
        return PAGE * self.kv_type.row_bytes(self.value_width)

    @property
    def partial(self) -> int:
        """Floats in a partial: the weighted sum, the top score, the sum of weights, and padding to a cache line."""
        return -(-(self.value_width + 2) // 16) * 16

    def scratch_bytes(self, queries: int) -> int:
        return 4 * queries * (padded(self.key_width) + SEGMENT + self.partial)


def remember(
    k: Kernel,
    new_keys: Row,
    new_values: Row,
    keys: Bytes,
    values: Bytes,
    capacity: Int,
    indices: Ints,
    runs: Ints,
    pages: Ints,
    scratch: Row,
    *,
    heads: Heads,
) -> None:
    """Round one row into its page. `runs` is [rows, 3]: each row's run, as in `Step.runs`."""
    kind, index = heads.kv_type, indices[k.item].to(i64)
    page, slot = pages[runs[k.item * 3 + 2].to(i64) + index // PAGE].to(i64), index % PAGE

    def rounded(source: Pointer, width: int, target: Pointer) -> None:
        for column, lanes in k.chunks(width, 32):
            # An infinity would turn the zero weight of a masked row into a NaN.
            finite = source.load(column, lanes).max(-numerics.LARGEST_HALF).min(numerics.LARGEST_HALF)
            store(k, finite, target + column // kind.block * kind.block_bytes, kind)

    for head in k.range(heads.count):
        place = head * capacity + page
        row = values + place * heads.value_page + slot * (heads.value_page // PAGE)
        rounded(new_values + head * heads.value_width, heads.value_width, row)
        row = scratch.view(keys.type)
        rounded(new_keys + head * heads.key_width, heads.key_width, row)
        for offset in k.range(0, heads.key_page // PAGE, kind.block_bytes):
            target = keys + place * heads.key_page + offset * PAGE
            target.view(u16)[slot] = (row + offset).view(u16)[0]
            for code in range(2, kind.block_bytes):
                target[slot + code * PAGE] = row[offset + code]


def attend(
    k: Kernel,
    queries: Floats,
    keys: Bytes,
    values: Bytes,
    capacity: Int,
    indices: Ints,
    ends: Ints,
    runs: Ints,
    pages: Ints,
    rows: Int,
    splits: Int,
    window: Int,
    reach: Int,
    scale: Float,
    partials: Floats,
    scratch: Row,
    *,
    heads: Heads,
    soft_cap: float,
) -> None:
    """The item is (key head, split, row), and the first row of each tile does the tile's work.

    With one split it walks every segment, and otherwise only that of its number. `partials` is
    [rows, splits, query heads, partial]. A row sees `window` rows back and `reach` rows on, counting itself in both.
    """
    row, split, head = k.item % rows, k.item // rows % splits, k.item // (rows * splits)
    first, length, table = (runs[row * 3 + field].to(i64) for field in range(3))
    group, width = heads.group, heads.key_width

    def visible(row: Value) -> tuple[Value, Value]:
        index = indices[row].to(i64)
        return (index - window + 1).max(0), ends[row].to(i64).min(index + reach)

    def result(query: Value) -> Pointer:
        slot = (row + query // group) * splits + split
        return partials + ((slot * heads.count + head) * group + query % group) * heads.partial

    with k.when(((row - first) % TILE).equals(0)):
        count = (first + length - row).min(TILE)
        for query in k.range(count * group):
            _clear(k, result(query), heads)
        start, stop = visible(row)[0] // SEGMENT * SEGMENT, visible(row + count - 1)[1]
        start = (splits > 1).select(start.max(split * SEGMENT), start)
        stop = (splits > 1).select(stop.min((split + 1) * SEGMENT), stop)
        head_keys, head_values = keys + head * capacity * heads.key_page, values + head * capacity * heads.value_page
        for origin in k.range(start, stop, SEGMENT):
            segment = _Segment(k, heads, head_keys, head_values, pages + table + origin // PAGE, scratch)
            for query, size in k.tiles(count * group, k.isa.queries):
                low = (visible(row + query // group)[0] - origin).max(0)
                high = (visible(row + (query + size - 1) // group)[1] - origin).min(SEGMENT)
                with k.when(low < high):
                    for i in k.range(size):
                        source = queries + (row + (query + i) // group) * padded(heads.count * group * width)
                        source += (head * group + (query + i) % group) * width
                        for column, lanes in k.chunks(width):
                            segment.query(i)[column] = source.load(column, lanes) * scale
                    segment.score(size, low, high)
                    for i in k.range(size):
                        own_low, own_high = visible(row + (query + i) // group)
                        if soft_cap:
                            segment.cap(i, low, high, soft_cap)
                        segment.soften(i, low, high, own_low - origin, own_high - origin)
                    segment.weigh(size, low, high)
                    for i in k.range(size):
                        _merge(k, result(query + i), segment.partial(i), heads)


def conclude(k: Kernel, partials: Floats, splits: Int, sinks: Floats, scratch: Row, out: Row, *, heads: Heads) -> None:
    """Merge a row's partials and divide by the sum of weights. A head without a sink has one of minus infinity."""
    count, width = heads.count * heads.group, heads.value_width
    for head in k.range(count):
        _clear(k, scratch, heads)
        for split in k.range(splits):
            _merge(k, scratch, partials + ((k.item * splits + split) * count + head) * heads.partial, heads)
        factor = 1 / (scratch[width + 1] + numerics.exp(k, (sinks[head] - scratch[width]).min(80)))
        for column, lanes in k.chunks(width):
            out[head * width + column] = scratch.load(column, lanes) * factor


def _clear(k: Kernel, total: Pointer, heads: Heads) -> None:
    for column, lanes in k.chunks(heads.value_width):
        total[column] = k.constant(0, f32, lanes)
    total[heads.value_width], total[heads.value_width + 1] = _NOTHING, 0.0


def _merge(k: Kernel, total: Pointer, more: Pointer, heads: Heads) -> None:
    """Merging with a cleared partial, on either side, is exact."""
    width = heads.value_width
    leads = total[width] > more[width]
    fade, one = numerics.exp(k, -abs(total[width] - more[width])), k.constant(1, f32)
    old, new = leads.select(one, fade), leads.select(fade, one)
    for column, lanes in k.chunks(width):
        total[column] = k.fma(more.load(column, lanes), new, total.load(column, lanes) * old)
    total[width + 1] = k.fma(more[width + 1], new, total[width + 1] * old)
    total[width] = leads.select(total[width], more[width])


@dataclass(frozen=True)
class _Segment:
    """The work of a few queries on rows [low, high) of one segment of one key head."""

    k: Kernel
    heads: Heads
    keys: Pointer
    values: Pointer
    pages: Pointer
    scratch: Pointer

    def query(self, i: Index) -> Pointer:
        return self.scratch + i * (self.heads.scratch_bytes(1) // 4)

    def scores(self, i: Index) -> Pointer:
        return self.query(i) + padded(self.heads.key_width)

    def partial(self, i: Index) -> Pointer:
        return self.scores(i) + SEGMENT

    def _pages(self, low: Value, high: Value) -> Iterator[tuple[Value, Value]]:
        for start in self.k.range(low // PAGE * PAGE, high, PAGE):
            yield start, self.pages[start // PAGE].to(i64)

    def _key_columns(self, page: Pointer) -> Iterator[tuple[Value, Pointer, Line]]:
        """Each column of a page of keys: its number, its address and its floats."""
        k, kind = self.k, self.heads.kv_type
        if kind == F16:
            for column in k.range(self.heads.key_width):
                line = page + column * (2 * PAGE)
                yield column, line, partial(_halves, k, line)
            return
        for first in k.range(0, self.heads.key_width, kind.block):
            block = page + first // kind.block * (kind.block_bytes * PAGE)
            for code in k.range(kind.block):
                line = block + (2 + code) * PAGE
                yield first + code, line, partial(_scaled_bytes, line, partial(_halves, k, block))

    def _value_columns(self, row: Pointer, column: Index) -> Line:
        kind = self.heads.kv_type
        source = row + column // kind.block * kind.block_bytes
        if kind == F16:
            return partial(_halves, self.k, source)
        return partial(_scaled_bytes, source + 2, lambda *_: _halves(self.k, source, 0, 1))

    def score(self, size: int, low: Value, high: Value) -> None:
        heads = self.heads
        for start, page in self._pages(low, high):
            tile = _Tile(self.k, size, PAGE)
            values = self.values + page * heads.value_page
            for column, address, line in self._key_columns(self.keys + page * heads.key_page):
                address.prefetch(_AHEAD)
                values.prefetch(column * (heads.value_page // heads.key_width))
                tile.add([self.query(i)[column] for i in range(size)], line)
            tile.store([self.scores(i) + start for i in range(size)])

    def cap(self, i: Value, low: Value, high: Value, limit: float) -> None:
        for start in self.k.range(low // 16 * 16, high, 16):
            self.scores(i)[start] = numerics.tanh(self.k, self.scores(i).load(start, 16) * (1 / limit)) * limit

    def soften(self, i: Value, low: Value, high: Value, own_low: Value, own_high: Value) -> None:
        """Turn a query's scores into weights. Rows that it cannot see get exactly 0, so they change no sum."""
        k, scores, lanes = self.k, self.scores(i), 16
        first = low // lanes * lanes
        tops = k.variable(k.constant(_NOTHING, f32, lanes))
        for start in k.range(first, high, lanes):
            with k.when((start < own_low) | (start + lanes > own_high)):
                row = k.lane_numbers(lanes) + start.to(i32)
                seen = (row >= own_low.to(i32)) & (row < own_high.to(i32))
                scores[start] = seen.select(scores.load(start, lanes), 2 * _NOTHING)
            tops.set(scores.load(start, lanes).max(tops))
        top, sums = tops.reduce(Value.max), k.zeros(lanes)
        for start in k.range(first, high, lanes):
            scores[start] = weights = numerics.exp(k, scores.load(start, lanes) - top)
            sums += weights
        self.partial(i)[self.heads.value_width] = top
        self.partial(i)[self.heads.value_width + 1] = sums.sum()

    def weigh(self, size: int, low: Value, high: Value) -> None:
        k, heads = self.k, self.heads
        for column, lanes in k.chunks(heads.value_width, 32):
            tile = _Tile(k, size, lanes)
            for start, page in self._pages(low, high):
                for slot in k.range((low - start).max(0), (high - start).min(PAGE)):
                    row = self.values + page * heads.value_page + slot * (heads.value_page // PAGE)
                    tile.add([(self.scores(i) + start)[slot] for i in range(size)], self._value_columns(row, column))
            tile.store([self.partial(i) + column for i in range(size)])


def _halves(k: Kernel, source: Pointer, start: int, lanes: int) -> Value:
    return numerics.from_half(k, source.view(u16).load(start, lanes))


def _scaled_bytes(source: Pointer, scales: Line, start: int, lanes: int) -> Value:
    return source.view(i8).load(start, lanes).to(f32) * scales(start, lanes)


class _Tile:
    """A sum of outer products, in registers. Lines are loaded a register at a time, so that the sums never spill."""

    def __init__(self, k: Kernel, rows: int, width: int) -> None:
        self.k = k
        parts = {start: min(k.isa.lanes, width - start) for start in range(0, width, k.isa.lanes)}
        self.totals = {start: [k.zeros(lanes) for _ in range(rows)] for start, lanes in parts.items()}

    def add(self, factors: list[Value], line: Line) -> None:
        for start, totals in self.totals.items():
            part = line(start, totals[0].lanes)
            for factor, total in zip(factors, totals, strict=True):
                total.set(self.k.fma(part, factor, total))

    def store(self, rows: list[Pointer]) -> None:
        for start, totals in self.totals.items():
            for row, total in zip(rows, totals, strict=True):
                row[start] = total
