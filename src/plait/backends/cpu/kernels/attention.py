"""Attention over pages, whose layout segments.py gives.

A sequence is cut into segments at fixed rows. Each segment gives a *partial*: the sum of values weighted by
exp(score - top), the top score, and the sum of the weights. Partials are merged in order, so a result is the same
whether one item walks all its segments or each segment is an item of its own.
"""

import math

from plait.backends.cpu.kernel import Bytes, Float, Floats, Int, Ints, Kernel, Row
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.kernels.encode import store
from plait.backends.cpu.kernels.rows import padded
from plait.backends.cpu.kernels.segments import NOTHING, SEGMENT, Heads, Segment, value_columns
from plait.backends.cpu.simd import Pointer, Value, f32, i64, u16
from plait.graph.state import PAGE
from plait.quant.layouts import Layout

# The most rows of a run that one item takes.
TILE = 24


def rounded(k: Kernel, source: Pointer, width: int, target: Pointer, kind: Layout) -> None:
    for column, lanes in k.chunks(width, 32):
        # An infinity would turn the zero weight of a masked row into a NaN.
        finite = source.load(column, lanes).max(-numerics.LARGEST_HALF).min(numerics.LARGEST_HALF)
        store(k, finite, target + column // kind.block * kind.block_bytes, kind)


def remember(
    k: Kernel,
    new_keys: Row,
    new_values: Row,
    memory: Bytes,
    stride: Int,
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
    for head in k.range(heads.count):
        keys = memory + page * stride + head * heads.page
        if not heads.latent:
            row = keys + heads.key_page + slot * (heads.value_page // PAGE)
            rounded(k, new_values + head * heads.value_width, heads.value_width, row, kind)
        row = scratch.view(memory.type)
        rounded(k, new_keys + head * heads.key_width, heads.key_width, row, kind)
        for offset in k.range(0, heads.key_page // PAGE, kind.block_bytes):
            target = keys + offset * PAGE
            target.view(u16)[slot] = (row + offset).view(u16)[0]
            for code in range(2, kind.block_bytes):
                target[slot + code * PAGE] = row[offset + code]


def shelved(
    k: Kernel, memory: Bytes, stride: Int, indices: Ints, runs: Ints, pages: Ints, back: Int, out: Row, *, heads: Heads
) -> None:
    """The values of a state with one head, `back` rows before this one; or zeros."""
    index = indices[k.item].to(i64) - back
    with k.when(index < 0):
        for column, lanes in k.chunks(heads.value_width):
            out[column] = k.constant(0, f32, lanes)
    with k.when(index >= 0):
        page = pages[runs[k.item * 3 + 2].to(i64) + index // PAGE].to(i64)
        row = memory + page * stride + heads.key_page + index % PAGE * (heads.value_page // PAGE)
        for column, lanes in k.chunks(heads.value_width, 32):
            out[column] = value_columns(k, heads.kv_type, row, column)(0, lanes)


def attend(
    k: Kernel,
    queries: Floats,
    memory: Bytes,
    stride: Int,
    indices: Ints,
    ends: Ints,
    runs: Ints,
    pages: Ints,
    rows: Int,
    splits: Int,
    window: Int,
    reach: Int,
    skipped: Int,
    scale: Float,
    partials: Floats,
    scratch: Row,
    *,
    heads: Heads,
    soft_cap: float,
    sharpen_after: int,
    chunked: bool,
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
        back = index % window if chunked else window - 1
        return (index - back).max(index.min(skipped)), ends[row].to(i64).min(index + reach)

    def sharpness(row: Value) -> Value | float:
        if not sharpen_after:
            return 1.0
        return (numerics.log(k, indices[row].max(1).to(f32)) * (1 / math.log(sharpen_after))).max(1)

    def result(query: Value) -> Pointer:
        slot = (row + query // group) * splits + split
        return partials + ((slot * heads.count + head) * group + query % group) * heads.partial

    with k.when(((row - first) % TILE).equals(0)):
        count = (first + length - row).min(TILE)
        for query in k.range(count * group):
            _clear(k, result(query), heads)
        start, end = visible(row)[0] // SEGMENT * SEGMENT, visible(row + count - 1)[1]
        start = (splits > 1).select(start.max(split * SEGMENT), start)
        stop = (splits > 1).select(end.min((split + 1) * SEGMENT), end)
        keys = memory + head // heads.parts * heads.page
        for origin in k.range(start, stop, SEGMENT):
            segment = Segment(k, heads, keys, stride, pages + table + origin // PAGE, end - origin, scratch)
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
                            segment.cap(i, low, high, soft_cap, sharpness(row + (query + i) // group))
                        segment.soften(i, low, high, own_low - origin, own_high - origin)
                    (segment.weigh_keys if heads.latent else segment.weigh)(size, low, high)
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
    total[heads.value_width], total[heads.value_width + 1] = NOTHING, 0.0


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
