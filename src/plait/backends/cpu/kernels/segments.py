"""The arithmetic of attention: a few queries against one segment of a sequence's pages.

A state's pages are a stride apart, and each holds a head's keys, its values, and so on for the other heads. The values
are their rows one after another, as GGUF would store them, so that a vector lane is a column. The keys are the
transpose, so that a lane is a row: each number of the stored row (a float16, or one of Q8_0's codes) is followed by
that of the other rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from plait.backends.cpu.kernel import Kernel
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.kernels.rows import padded
from plait.backends.cpu.simd import Index, Pointer, Value, f32, i8, i32, i64, u16
from plait.graph.state import PAGE
from plait.quant.layouts import F16, Layout

SEGMENT = 8 * PAGE
# The top score of a partial that has seen nothing. It is finite, so that two of them merge without a NaN.
NOTHING = -1e30

# Loads floats, given the first and how many.
Line = Callable[[Index, int], Value]


@dataclass(frozen=True)
class Heads:
    """The shape of one layer's attention."""

    count: int  # key heads
    group: int  # query heads for each
    key_width: int
    value_width: int
    kv_type: Layout
    latent: bool = False  # the values are the first columns of the keys
    parts: int = 1  # each stored head counts as this many, which share out its query heads

    @property
    def key_page(self) -> int:
        return PAGE * self.kv_type.row_bytes(self.key_width)

    @property
    def value_page(self) -> int:
        return PAGE * self.kv_type.row_bytes(self.value_width)

    @property
    def page(self) -> int:
        """One head's bytes in a page."""
        return self.key_page + (0 if self.latent else self.value_page)

    @property
    def partial(self) -> int:
        """Floats in a partial: the weighted sum, the top score, the sum of weights, and padding to a cache line."""
        return -(-(self.value_width + 2) // 16) * 16

    def scratch_bytes(self, queries: int) -> int:
        return 4 * queries * (padded(self.key_width) + SEGMENT + self.partial)


@dataclass(frozen=True)
class Segment:
    """The work of a few queries on rows [low, high) of one segment of one key head."""

    k: Kernel
    heads: Heads
    keys: Pointer
    stride: Value
    pages: Pointer
    end: Value  # the rows that will be read, in this segment and after it
    scratch: Pointer

    def query(self, i: Index) -> Pointer:
        return self.scratch + i * (self.heads.scratch_bytes(1) // 4)

    def scores(self, i: Index) -> Pointer:
        return self.query(i) + padded(self.heads.key_width)

    def partial(self, i: Index) -> Pointer:
        return self.scores(i) + SEGMENT

    def _page(self, row: Value) -> Pointer:
        return self.keys + self.pages[row >> PAGE.bit_length() - 1].to(i64) * self.stride

    def _pages(self, low: Value, high: Value) -> Iterator[tuple[Value, Pointer]]:
        for start in self.k.range(low // PAGE * PAGE, high, PAGE):
            yield start, self._page(start)

    def _key_column(self, page: Pointer, column: Value) -> Line:
        """The floats of one column in a page of keys."""
        kind = self.heads.kv_type
        block = page + column // kind.block * (kind.block_bytes * PAGE)
        if kind == F16:
            return partial(_halves, self.k, block)
        codes = block + (2 + column % kind.block) * PAGE
        return partial(_scaled_bytes, codes, partial(_halves, self.k, block))

    def score(self, size: int, low: Value, high: Value) -> None:
        heads = self.heads
        for start, page in self._pages(low, high):
            tile = _Tile(self.k, size, PAGE)
            following = self._page((start + 2 * PAGE).min(self.end - 1))
            for column in self.k.range(heads.key_width):
                following.prefetch(column * (heads.key_page // heads.key_width))
                if not heads.latent:
                    page.prefetch(heads.key_page + column * (heads.value_page // heads.key_width))
                tile.add([self.query(i)[column] for i in range(size)], self._key_column(page, column))
            tile.store([self.scores(i) + start for i in range(size)])

    def cap(self, i: Value, low: Value, high: Value, limit: float, factor: Value | float) -> None:
        height = factor * limit
        for start in self.k.range(low // 16 * 16, high, 16):
            self.scores(i)[start] = numerics.tanh(self.k, self.scores(i).load(start, 16) * (1 / limit)) * height

    def soften(self, i: Value, low: Value, high: Value, own_low: Value, own_high: Value) -> None:
        """Turn a query's scores into weights. Rows that it cannot see get exactly 0, so they change no sum."""
        k, scores, lanes = self.k, self.scores(i), 16
        first = low // lanes * lanes
        tops = k.variable(k.constant(NOTHING, f32, lanes))
        for start in k.range(first, high, lanes):
            with k.when((start < own_low) | (start + lanes > own_high)):
                row = k.lane_numbers(lanes) + start.to(i32)
                seen = (row >= own_low.to(i32)) & (row < own_high.to(i32))
                scores[start] = seen.select(scores.load(start, lanes), 2 * NOTHING)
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
                # Scoring fetched these values. The next segment's keys keep memory busy meanwhile.
                following = self._page((start + SEGMENT).min(self.end - 1))
                following += column * heads.key_page // heads.value_width
                for slot in k.range((low - start).max(0), (high - start).min(PAGE)):
                    following.prefetch(slot * 64)
                    row = page + heads.key_page + slot * (heads.value_page // PAGE)
                    tile.add(
                        [(self.scores(i) + start)[slot] for i in range(size)],
                        value_columns(self.k, self.heads.kv_type, row, column),
                    )
            tile.store([self.partial(i) + column for i in range(size)])

    def weigh_keys(self, size: int, low: Value, high: Value) -> None:
        """`weigh` for a latent. A lane is a row here, so each lane sums its own rows and the lanes meet at the end."""
        k, heads, lanes = self.k, self.heads, self.k.isa.lanes
        for first, count in k.chunks(heads.value_width, 4 if lanes == 8 else 2):
            totals = [[k.zeros(lanes) for _ in range(size)] for _ in range(count)]
            whole = high // lanes * lanes
            # The rows past the last may hold anything, so its vector is masked.
            for begin, end, ragged in ((low // lanes * lanes, whole, False), (whole, high, True)):
                for row in k.range(begin, end, lanes):
                    page = self._page(row)
                    weights = [self.scores(i).load(row, lanes) for i in range(size)]
                    for column, sums in enumerate(totals):
                        values = self._key_column(page, k.constant(column) + first)(row & PAGE - 1, lanes)
                        if ragged:
                            values = (k.lane_numbers(lanes) < (high - row).to(i32)).select(values, 0)
                        for weight, total in zip(weights, sums, strict=True):
                            total.set(k.fma(values, weight, total))
            for i in range(size):
                for column, sums in enumerate(totals):
                    self.partial(i)[first + column] = sums[i].sum()


def value_columns(k: Kernel, kind: Layout, row: Pointer, column: Index) -> Line:
    """The floats of a row of values, from a column on. In Q8_0 that starts a block, and they end with it."""
    source = row + column // kind.block * kind.block_bytes
    if kind == F16:
        return partial(_halves, k, source)
    return partial(_scaled_bytes, source + 2, lambda *_: _halves(k, source, 0, 1))


def _halves(k: Kernel, source: Pointer, start: Index, lanes: int) -> Value:
    return numerics.from_half(k, source.view(u16).load(start, lanes))


def _scaled_bytes(source: Pointer, scales: Line, start: Index, lanes: int) -> Value:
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
