"""Products of weight panels and rows, and the other kernels that read or write panels.

A packed matrix is [panels, blocks, panel * block bytes]. Prepared activations are cut into bands of rows, and a band is
[chunks, rows, chunk bytes], where a chunk is CHUNK columns: one unpacked chunk of a panel meets them as one stream.
"""

from collections.abc import Callable, Iterator

from plait.backends.cpu.kernel import Bytes, Float, Floats, Int, Ints, Kernel, Row
from plait.backends.cpu.kernels.blocks import pack_block, pack_panel
from plait.backends.cpu.kernels.panels import Format, format_of
from plait.backends.cpu.simd import Index, Operand, Pointer, Value, Variable, f32, i64, u32
from plait.quant.layouts import Layout

CHUNK = 256
# The most rows in one item. More would push their totals out of the fastest cache.
BAND = 120
# Holds an unpacked chunk and a band's totals, for the widest panel.
SCRATCH_BYTES = (CHUNK + BAND) * 32 * 4
# How far ahead of its use a weight is asked for, in bytes for each row of a panel.
_AHEAD = 256


def pack(k: Kernel, source: Bytes, target: Bytes, panels: Int, blocks: Int, *, layout: Layout) -> None:
    """Interleave whole panels of rows, given as the file has them."""
    form, panel = format_of(layout, k.isa), k.isa.panel
    for index in k.range(panels):
        start = index * blocks * (panel * form.block_bytes)
        for block in k.range(blocks):
            home = target + start + block * (panel * form.block_bytes)
            pack_panel(k, layout, source + start + block * form.block_bytes, blocks * form.block_bytes, home)


def decode(k: Kernel, source: Bytes, target: Floats, count: Int, scratch: Bytes, *, layout: Layout) -> None:
    """`count` weights as floats, from the file's blocks. `scratch` has room for a panel's block."""
    form = format_of(layout, k.isa)
    for block in k.range(count // form.block):
        pack_block(layout, k.isa.panel, source + block * form.block_bytes, scratch, 0)
        _write_block(k, form, scratch, 0, target + block * form.block, 1)


def _write_block(k: Kernel, form: Format, block: Pointer, row: Index, target: Pointer, scale: Operand) -> None:
    for lines in form.unpack(k, block, row, 1):
        for weights in form.weights(lines):
            target[0] = weights * scale
            target += weights.lanes


def lookup(
    k: Kernel,
    table: Bytes,
    blocks: Int,
    indices: Ints,
    stride: Int,
    embeddings: Floats,
    scale: Float,
    out: Row,
    *,
    layout: Layout,
    width: int,
    padding: int,
    passes: bool,
) -> None:
    """Unpack the row of `table` that `indices[item * stride]` names. The last `padding` columns are zeros.

    Index -1 - i is row i of `embeddings` if it `passes` them through, and else the table's first row.
    """
    form, panel = format_of(layout, k.isa), k.isa.panel
    index = indices[k.item * stride].to(i64)
    if passes:
        with k.when(index < 0):
            for column, lanes in k.chunks(width):
                out[column] = embeddings.load((-1 - index) * width + column, lanes)
    else:
        index = index.max(0)
    with k.when(index >= 0):
        for block in k.range(blocks):
            source = table + (index // panel * blocks + block) * (panel * form.block_bytes)
            _write_block(k, form, source, index % panel, out + block * form.block, scale)
        for column, lanes in k.chunks(padding):
            out[column + (width - padding)] = k.constant(0, f32, lanes)


def prepared_bytes(form: Format, width: int) -> int:
    return -(-width // CHUNK) * (CHUNK // 32) * form.activation_bytes


def prepare_row(k: Kernel, form: Format, x: Pointer, target: Pointer, chunk_stride: Index, width: int) -> None:
    """Put a row in the form that `multiply_band` reads, padded with zeros to a multiple of 32 columns."""
    for column, lanes in k.chunks(width, 32):
        values = x.load(column, lanes)
        if lanes < 32:
            spread = values.broadcast(32) if lanes == 1 else values.shuffle(i % lanes for i in range(32))
            values = (k.lane_numbers(32) < lanes).select(spread, 0)
        form.prepare(values, target + column // CHUNK * chunk_stride + column % CHUNK // 32 * form.activation_bytes)


def prepare(k: Kernel, x: Row, out: Bytes, rows: Int, *, layout: Layout, width: int) -> None:
    form, first = format_of(layout, k.isa), k.item - k.item % BAND
    chunk_bytes = prepared_bytes(form, 1)
    target = out + first * prepared_bytes(form, width) + (k.item - first) * chunk_bytes
    prepare_row(k, form, x, target, (rows - first).min(BAND) * chunk_bytes, width)


def multiply(
    k: Kernel,
    weights: Bytes,
    panels: Int,
    blocks: Int,
    x: Bytes,
    row_bytes: Int,
    rows: Int,
    out: Floats,
    stride: Int,
    scratch: Row,
    *,
    layout: Layout,
) -> None:
    """One panel times one band of rows."""
    first, index = k.item // panels * BAND, k.item % panels
    band, count = x + first * row_bytes, (rows - first).min(BAND)

    def target(row: Index) -> Pointer:
        return out + (first + row) * stride + index * k.isa.panel

    multiply_band(k, format_of(layout, k.isa), weights, index, blocks, band, count, scratch, target)


def multiply_band(
    k: Kernel,
    form: Format,
    weights: Pointer,
    index: Value,
    blocks: Value,
    band: Pointer,
    count: Value,
    scratch: Pointer,
    target: Callable[[Index], Pointer],
) -> None:
    """Panel `index` times a band's `count` rows. `target` says where a row's results go."""
    panel = k.isa.panel
    source = weights + index * blocks * (panel * form.block_bytes)
    with k.when(count.equals(1)):
        target(0)[0] = _one_row(k, form, source, blocks, band)
    with k.when(count > 1):
        totals = scratch + CHUNK * panel
        for row in k.range(count):
            totals[row * panel] = k.constant(0, f32, panel)
        chunk_blocks, chunk_bytes = CHUNK // form.block, prepared_bytes(form, 1)
        for first in k.range(0, blocks, chunk_blocks):
            held = (blocks - first).min(chunk_blocks)
            chunk = source + first * (panel * form.block_bytes)
            # Unpacking and the tiles each ask for half of a later chunk, so that memory never waits for either.
            later = chunk + (_AHEAD // 2 + chunk_blocks * form.block_bytes) * panel
            _unpack_chunk(k, form, chunk, held, scratch.view(u32), later)
            later += held * (panel * form.block_bytes // 2)
            activations = band + first // chunk_blocks * count * chunk_bytes
            for row, size in k.tiles(count, form.rows):
                pointers = [activations + (row + i) * chunk_bytes for i in range(size)]
                _tile(k, form, later, scratch.view(u32), held * (form.block // 32), pointers, totals + row * panel)
        for row in k.range(count):
            target(row)[0] = totals.load(row * panel, panel)


def _ask_for(place: Pointer, size: int) -> None:
    """Spread out between products, a few prefetches at a time keep memory busy and never stall."""
    for offset in range(0, size, 64):
        place.prefetch(offset)


def _groups(k: Kernel, form: Format, block: Pointer) -> Iterator[tuple[int, Iterator[Value]]]:
    """Each group of a panel's block, as its first column and its lines."""
    for group, lines in enumerate(form.unpack(k, block, 0, k.isa.panel)):
        yield group * form.group, form.operands(lines)


def _one_row(k: Kernel, form: Format, source: Pointer, blocks: Value, x: Pointer) -> Value:
    """With nothing to reuse them for, weights go from memory straight into the product."""
    total, share = k.zeros(k.isa.panel), k.isa.panel * form.block_bytes * form.group // form.block
    for block in k.range(blocks):
        activations = x + block * (form.block // 32 * form.activation_bytes)
        start = source + block * (k.isa.panel * form.block_bytes)
        for column, lines in _groups(k, form, start):
            _ask_for(start + _AHEAD * k.isa.panel + column // form.group * share, share)
            form.multiply(k, lines, column % 32, [activations + column // 32 * form.activation_bytes], [total])
    return total


def _unpack_chunk(k: Kernel, form: Format, source: Pointer, blocks: Value, unpacked: Pointer, later: Pointer) -> None:
    panel, share = k.isa.panel, k.isa.panel * form.block_bytes * form.group // form.block // 2
    for block in k.range(blocks):
        target = unpacked + block * (form.block // form.group * form.lines * panel)
        for column, lines in _groups(k, form, source + block * (panel * form.block_bytes)):
            _ask_for(later + block * (panel * form.block_bytes // 2) + column // form.group * share, share)
            for line in lines:
                target[0] = line.view(u32)
                target += panel


def _tile(
    k: Kernel, form: Format, later: Pointer, unpacked: Pointer, steps: Value, rows: list[Pointer], totals: Pointer
) -> None:
    """Add `steps` times 32 unpacked columns to a few rows' totals."""
    panel, share = k.isa.panel, k.isa.panel * form.block_bytes * 32 // form.block // 2
    homes = [Variable(totals + i * panel, panel) for i in range(len(rows))]
    sums = [k.variable(home) for home in homes] if form.holds_totals else homes
    for step in k.range(steps):
        _ask_for(later + step * share, share)
        streamed = len(rows) * form.activation_bytes
        _ask_for(rows[0] + (step + CHUNK // 32) * streamed, streamed)
        for column in range(0, 32, form.group):
            start = unpacked + (step * (32 // form.group) + column // form.group) * (form.lines * panel)
            lines = (start.load(line * panel, panel) for line in range(form.lines))
            form.multiply(k, lines, column, [row + step * form.activation_bytes for row in rows], sums)
    if form.holds_totals:
        for home, total in zip(homes, sums, strict=True):
            home.set(total)
