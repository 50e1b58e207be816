"""Kernels for a residual of several streams."""

import triton
import triton.language as tl

from plait.backends.cuda.kernels.common import activated, covering, read, take_turn, write


@triton.jit
def mix(
    x: tl.tensor,
    X: tl.constexpr,
    shares: tl.tensor,
    SHARES: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    BLOCK: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    take_turn()
    WIDTH: tl.constexpr = X.width // RUNS
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, total = columns < OUT.width, tl.zeros((BLOCK,), tl.float32)
    for run in tl.static_range(RUNS):
        values = read(x, X, row, run * WIDTH + columns % WIDTH, mask)
        if shares is not None:
            values *= read(shares, SHARES, row, run * (OUT.width // WIDTH) + columns // WIDTH, mask)
        total += values
    write(out, OUT, row, columns, mask, total)


@triton.jit
def shares(
    logits: tl.tensor,
    LOGITS: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    STREAMS: tl.constexpr,
    ROUNDS: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    take_turn()
    row, stream = tl.program_id(0), tl.arange(0, covering(STREAMS))
    live = stream < STREAMS
    write(out, OUT, row, stream, live, activated(read(logits, LOGITS, row, stream, live), "sigmoid") + EPS)
    writes = 2 * activated(read(logits, LOGITS, row, STREAMS + stream, live), "sigmoid")
    write(out, OUT, row, (1 + STREAMS) * STREAMS + stream, live, writes)
    cells, inside = stream[:, None] * STREAMS + stream[None, :], live[:, None] & live[None, :]
    square = tl.where(live[None, :], read(logits, LOGITS, row, 2 * STREAMS + cells, inside), float("-inf"))
    square = tl.exp(square - tl.max(square, 1)[:, None])
    square = tl.where(inside, square / tl.sum(square, 1)[:, None] + EPS, 0.0)
    square /= tl.where(live, tl.sum(square, 0) + EPS, 1.0)[None, :]
    for _ in range(1, ROUNDS):
        square /= tl.where(live, tl.sum(square, 1) + EPS, 1.0)[:, None]
        square /= tl.where(live, tl.sum(square, 0) + EPS, 1.0)[None, :]
    write(out, OUT, row, STREAMS + cells, inside, square)
