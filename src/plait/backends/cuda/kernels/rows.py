"""Kernels that treat each row by itself. The grid is rows, and blocks of columns."""

import triton
import triton.language as tl

from plait.backends.cuda.kernels.common import activated, covering, read, start_of, take_turn, write


@triton.jit
def elementwise(
    x: tl.tensor,
    X: tl.constexpr,
    y: tl.tensor,
    Y: tl.constexpr,
    kept: tl.tensor,
    KEPT: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr = None,
    FACTOR: tl.constexpr = 1.0,
    COMBINE: tl.constexpr = None,
) -> None:
    """FACTOR * ACTIVATION(x), combined with y, for all rows or those in `kept`.

    Each column of a narrower y stands for a run of x's.
    """
    take_turn()
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, mask = row if kept is None else tl.load(start_of(kept, KEPT, row)), columns < OUT.width
    values = FACTOR * activated(read(x, X, source, columns, mask), ACTIVATION)
    if COMBINE == "add":
        values += read(y, Y, source, columns, mask)
    elif COMBINE == "multiply":
        values *= read(y, Y, source, columns // (OUT.width // Y.width), mask)
    write(out, OUT, row, columns, mask, values)


@triton.jit
def affine(
    x: tl.tensor,
    X: tl.constexpr,
    weight: tl.tensor,
    WEIGHTS: tl.constexpr,
    bias: tl.tensor,
    BIASES: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    BLOCK: tl.constexpr,
    low: tl.tensor = None,
    high: tl.tensor = None,
) -> None:
    """x * weight + bias, kept within bounds. The vectors repeat along the row."""
    take_turn()
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = read(x, X, row, columns, columns < OUT.width)
    if weight is not None:
        values *= tl.load(weight + columns % WEIGHTS)
    if bias is not None:
        values += tl.load(bias + columns % BIASES)
    if low is not None:
        values = tl.where(values < low, low, tl.where(values > high, high, values))
    write(out, OUT, row, columns, columns < OUT.width, values)


@triton.jit
def rearrange(
    x: tl.tensor,
    X: tl.constexpr,
    y: tl.tensor,
    Y: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    BLOCK: tl.constexpr,
    RUNS: tl.constexpr,
    START: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Each run of `out` is COUNT columns of x's run from START on, and then all of y's."""
    take_turn()
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    run, within, mask = columns // (OUT.width // RUNS), columns % (OUT.width // RUNS), columns < OUT.width
    values = read(x, X, row, run * (X.width // RUNS) + START + within, mask & (within < COUNT))
    if y is not None:
        values += read(y, Y, row, run * (Y.width // RUNS) + within - COUNT, mask & (within >= COUNT))
    write(out, OUT, row, columns, mask, values)


@triton.jit
def norm(
    x: tl.tensor,
    X: tl.constexpr,
    y: tl.tensor,
    Y: tl.constexpr,
    total: tl.tensor,
    TOTAL: tl.constexpr,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    GROUP: tl.constexpr,
    EPS: tl.constexpr,
    CENTER: tl.constexpr,
) -> None:
    """Normalize one group of columns of x, or of x + y, which is then also kept in `total`."""
    within = tl.arange(0, covering(GROUP))
    row, columns, mask = tl.program_id(0), tl.program_id(1) * GROUP + within, within < GROUP
    gain = tl.load(weight + within, mask)
    take_turn()
    values = read(x, X, row, columns, mask)
    if y is not None:
        values += read(y, Y, row, columns, mask)
        write(total, TOTAL, row, columns, mask, values)
    if CENTER:
        values = tl.where(mask, values - tl.sum(values) / GROUP, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / GROUP + EPS) * gain
    if bias is not None:
        values += tl.load(bias + within, mask)
    write(out, OUT, row, columns, mask, values)


@triton.jit
def magnitude(
    x: tl.tensor,
    X: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    CENTER: tl.constexpr,
    FLOOR: tl.constexpr,
    RECIPROCAL: tl.constexpr,
) -> None:
    take_turn()
    row, columns = tl.program_id(0), tl.arange(0, covering(X.width))
    values = read(x, X, row, columns, columns < X.width)
    if CENTER:
        values = tl.where(columns < X.width, values - tl.sum(values) / X.width, 0.0)
    root = tl.sqrt(tl.maximum(tl.sum(values * values) / X.width, FLOOR))
    tl.store(start_of(out, OUT, row), 1 / root if RECIPROCAL else root)


@triton.jit
def uncrop(
    x: tl.tensor,
    X: tl.constexpr,
    kept: tl.tensor,
    KEPT: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """`kept` is padded with zeros, so the first match counts. Row 0 may get a padding row's values."""
    take_turn()
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = tl.arange(0, covering(COUNT))
    source = tl.min(tl.where(tl.load(start_of(kept, KEPT, places), places < COUNT, -1) == row, places, COUNT))
    values = read(x, X, source, columns, (columns < X.width) & (source < COUNT))
    write(out, OUT, row, columns, columns < OUT.width, values)


@triton.jit
def depthwise(
    x: tl.tensor,
    X: tl.constexpr,
    weight: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    MARGIN: tl.constexpr,
) -> None:
    take_turn()
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, mask = tl.zeros((BLOCK,), tl.float32), columns < OUT.width
    for tap in tl.static_range(SIZE * SIZE):
        down, across = row // SIDE * STRIDE - MARGIN + tap // SIZE, row % SIDE * STRIDE - MARGIN + tap % SIZE
        inside = (tl.minimum(down, across) >= 0) & (tl.maximum(down, across) < SIDE * STRIDE)
        source, first = down // STRIDE * SIDE + across // STRIDE, (down % STRIDE * STRIDE + across % STRIDE) * OUT.width
        taps = tl.load(weight + tap * OUT.width + columns, mask)
        total += read(x, X, source, first + columns, mask & inside) * taps
    write(out, OUT, row, columns, mask, total)


@triton.jit
def angles(
    positions: tl.tensor,
    POSITIONS: tl.constexpr,
    frequencies: tl.tensor,
    axes: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    SHIFT: tl.constexpr,
) -> None:
    take_turn()
    PAIRS: tl.constexpr = OUT.width // 2
    row, pair = tl.program_id(0), tl.arange(0, covering(PAIRS))
    mask = pair < PAIRS
    position = read(positions, POSITIONS, row, tl.load(axes + pair, mask, 0), mask) + SHIFT
    angle = position * tl.load(frequencies + pair, mask)
    write(out, OUT, row, pair, mask, MAGNITUDE * tl.cos(angle))
    write(out, OUT, row, PAIRS + pair, mask, MAGNITUDE * tl.sin(angle))


@triton.jit
def temperature(
    positions: tl.tensor,
    POSITIONS: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    SCALE: tl.constexpr,
    LENGTH: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    take_turn()
    row, column = tl.program_id(0), tl.arange(0, 1)
    steps = (tl.load(start_of(positions, POSITIONS, row) + column).to(tl.int64) + OFFSET) // LENGTH
    write(out, OUT, row, column, column < 1, 1 + SCALE * tl.log((steps + 1).to(tl.float32)))


@triton.jit
def rotated(
    x: tl.tensor,
    X: tl.constexpr,
    turns: tl.tensor,
    TURNS: tl.constexpr,
    ADJACENT: tl.constexpr,
    row: tl.tensor,
    head: tl.tensor,
    within: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """The columns `within` the heads that start at columns `head`, after RoPE if there are `turns`."""
    values = read(x, X, row, head + within, mask)
    if turns is not None:
        PAIRS: tl.constexpr = TURNS.width // 2
        turned = within < 2 * PAIRS
        pair = within // 2 if ADJACENT else within % PAIRS
        second = within % 2 == 1 if ADJACENT else within >= PAIRS
        DISTANCE: tl.constexpr = 1 if ADJACENT else PAIRS
        partner = read(x, X, row, head + within + tl.where(second, -DISTANCE, DISTANCE), mask & turned)
        cosine, sine = read(turns, TURNS, row, pair, turned), read(turns, TURNS, row, PAIRS + pair, turned)
        values = tl.where(turned, values * cosine + partner * tl.where(second, sine, -sine), values)
    return values


@triton.jit
def rotate(
    x: tl.tensor,
    X: tl.constexpr,
    turns: tl.tensor,
    TURNS: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    HEAD: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> None:
    take_turn()
    row, head, within = tl.program_id(0), tl.program_id(1) * HEAD, tl.arange(0, covering(HEAD))
    values = rotated(x, X, turns, TURNS, ADJACENT, row, head, within, within < HEAD)
    write(out, OUT, row, head + within, within < HEAD, values)
