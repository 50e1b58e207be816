"""Products with packed matrices, and looking up their rows.

The weights are the tensor cores' left operand, which may stay in registers, so they are unpacked straight into it.
"""

import triton
import triton.language as tl

from plait.backends.cuda.kernels.common import activated, overlaps, read, start_of, take_turn, write
from plait.backends.cuda.kernels.unpack import PANEL, unpack


@triton.jit
def product(
    matrix: tl.tensor,
    F: tl.constexpr,
    outputs: tl.tensor,
    x_rows: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    first: tl.tensor,
    last: tl.tensor,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """[outputs, rows]: the sum over chunks `first` to `last`, for the `live` rows that `x_rows` points to."""
    CHUNKS: tl.constexpr = (WIDTH + F.chunk - 1) // F.chunk
    total = tl.zeros((outputs.shape[0], x_rows.shape[0]), tl.float32)
    for chunk in tl.range(first, last, num_stages=STAGES):
        columns = chunk * F.chunk + tl.arange(0, F.chunk)[:, None]
        mask = live[None, :] & (columns < WIDTH) if WIDTH % F.chunk else live[None, :]
        x = tl.load(x_rows[None, :] + columns, mask, 0.0)
        weights = unpack(matrix, F, CHUNKS, outputs, chunk, x.dtype)
        total = tl.dot(weights, x, total, input_precision="tf32x3")
    return total


@triton.jit
def _prefetch(records: tl.tensor, F: tl.constexpr, count: tl.tensor) -> None:
    """Start bringing records into the cache, which keeps memory busy while the kernels before this one finish."""
    size = count * (F.record * records.dtype.element_ty.primitive_bitwidth // 8)
    text: tl.constexpr = (
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
    )
    tl.inline_asm_elementwise(text, "=&r,l,r", [records, size], tl.int32, False, 1)


@triton.jit
def _start(records: tl.tensor, F: tl.constexpr, count: tl.tensor, T: tl.constexpr, BESIDE: tl.constexpr) -> None:
    """`take_turn` in reverse, so that no more than one product waits on the device."""
    if overlaps():
        if T.prefetch:
            _prefetch(records, F, tl.minimum(count, T.prefetch))
        if not BESIDE:
            tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x: tl.tensor,
    X: tl.constexpr,
    matrices: tl.tuple,
    biases: tl.tuple,
    out: tl.tensor,
    OUT: tl.constexpr,
    rows: tl.tensor,
    F: tl.constexpr,
    HEIGHTS: tl.constexpr,
    T: tl.constexpr,
    BESIDE: tl.constexpr,
) -> None:
    """x times several matrices, whose results lie side by side in `out`, each padded to whole tiles.

    The grid is row tiles, output tiles, and parts of the sum, which readers of `out` add up.
    BESIDE says that the kernel before is a product of the same x, which starts this one only when x is ready.
    """
    CHUNKS: tl.constexpr = (X.width + F.chunk - 1) // F.chunk
    start, matrix, height = tl.program_id(1) * T.outputs, matrices[0], HEIGHTS[0]
    bias = biases[0] if biases is not None else matrix
    for index in tl.static_range(1, len(matrices)):
        later = start >= height
        start = tl.where(later, start - tl.cdiv(height, T.outputs) * T.outputs, start)
        matrix, height = tl.where(later, matrices[index], matrix), tl.where(later, HEIGHTS[index], height)
        if biases is not None:
            bias = tl.where(later, biases[index], bias)
    outputs = tl.multiple_of(start, PANEL) + tl.arange(0, T.outputs)
    part = tl.program_id(2)
    first, last = part * CHUNKS // OUT.parts, (part + 1) * CHUNKS // OUT.parts
    _start(matrix + (start // PANEL * CHUNKS + first).to(tl.int64) * F.record, F, last - first, T, BESIDE)

    row = tl.program_id(0) * T.rows + tl.arange(0, T.rows)
    # A tall tile may reach past a matrix's last panel.
    stored = outputs % (tl.cdiv(height, PANEL) * PANEL) if T.outputs > PANEL else outputs
    total = product(matrix, F, stored, start_of(x, X, row), row < rows, X.width, first, last, T.stages)
    if biases is not None:
        total += tl.load(bias + outputs, (outputs < height) & (part == 0), 0.0)[:, None]
    columns = part * OUT.stride + tl.program_id(1) * T.outputs + tl.arange(0, T.outputs)
    write(out, OUT, row[None, :], columns[:, None], row[None, :] < rows, total)
    if BESIDE and overlaps():
        # The next kernel waits only for this one.
        tl.extra.cuda.gdc_wait()


@triton.jit(do_not_specialize=["rows"])
def multiply_gated(
    x: tl.tensor,
    X: tl.constexpr,
    gate: tl.tensor,
    partner: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    rows: tl.tensor,
    F: tl.constexpr,
    ACTIVATION: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """ACTIVATION(x times `gate`) * (x times `partner`). The grid is row tiles and output tiles.

    A tile takes eight outputs from each matrix in turn, since a tensor core leaves sums eight apart in one thread.
    """
    CHUNKS: tl.constexpr = (X.width + F.chunk - 1) // F.chunk
    HALF: tl.constexpr = T.outputs // 2
    start, lane = tl.program_id(1) * HALF, tl.arange(0, T.outputs)
    # Two tiles share a panel of each matrix, and each prefetches one.
    fetched = tl.where(tl.program_id(1) % 2 == 0, gate, partner)
    _start(fetched + (start // PANEL * CHUNKS).to(tl.int64) * F.record, F, CHUNKS, T, False)

    row = tl.program_id(0) * T.rows + tl.arange(0, T.rows)
    matrix, outputs = tl.where(lane // 8 % 2 == 0, gate, partner), start + lane // 16 * 8 + lane % 8
    total = product(matrix, F, outputs, start_of(x, X, row), row < rows, X.width, 0, CHUNKS, T.stages)
    gates, partners = total.reshape(HALF // 8, 2, 8, T.rows).permute(0, 2, 3, 1).reshape(HALF, T.rows, 2).split()
    columns = start + tl.arange(0, HALF)[:, None]
    mask = (row[None, :] < rows) & (columns < OUT.width)
    write(out, OUT, row[None, :], columns, mask, activated(gates, ACTIVATION) * partners)


@triton.jit
def lookup(
    table: tl.tensor,
    indices: tl.tensor,
    INDICES: tl.constexpr,
    given: tl.tensor,
    GIVEN: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    F: tl.constexpr,
    SCALE: tl.constexpr,
    STORED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is rows, and blocks of chunks. A negative index stands for a row of `given`, or else row 0."""
    take_turn()
    row, chunk = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(start_of(indices, INDICES, row))
    columns = chunk[:, None] * F.chunk + tl.arange(0, F.chunk)
    CHUNKS: tl.constexpr = (STORED + F.chunk - 1) // F.chunk
    values = SCALE * unpack(
        table, F, CHUNKS, tl.full((BLOCK,), tl.maximum(index, 0), tl.int32), chunk % CHUNKS, tl.float32
    )
    values = tl.where(columns < STORED, values, 0.0)
    if given is not None:
        passed = read(given, GIVEN, -1 - index, columns, (columns < OUT.width) & (index < 0))
        values = tl.where(index < 0, passed, values)
    write(out, OUT, row, columns, columns < OUT.width, values)
