"""Kernels by which a row's token or kind chooses its weights. The grid is rows, and blocks of columns."""

import triton
import triton.language as tl

from plait.backends.cuda.kernels.common import read, start_of, take_turn, write


@triton.jit
def marks(
    tokens: tl.tensor,
    TOKENS: tl.constexpr,
    members: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    take_turn()
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token, mask = tl.maximum(tl.load(start_of(tokens, TOKENS, row)), -1), columns < OUT.width
    found = tl.zeros((BLOCK,), tl.float32)
    for level in range(DEPTH):
        found = tl.where(tl.load(members + level * OUT.width + columns, mask) == token, 1.0, found)
    write(out, OUT, row, columns, mask, found)


@triton.jit
def digits(
    positions: tl.tensor,
    POSITIONS: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    BLOCK: tl.constexpr,
    AXIS: tl.constexpr,
) -> None:
    take_turn()
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    number = tl.load(start_of(positions, POSITIONS, row) + AXIS) + 1
    write(out, OUT, row, columns, columns < OUT.width, ((number >> columns) & 1).to(tl.float32))


@triton.jit
def either(
    x: tl.tensor,
    X: tl.constexpr,
    y: tl.tensor,
    Y: tl.constexpr,
    choice: tl.tensor,
    CHOICE: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    expert, mask = tl.load(start_of(choice, CHOICE, row)).to(tl.int32), columns < OUT.width
    values = read(x, X, row, columns, mask & (expert == 0)) + read(y, Y, row, columns, mask & (expert != 0))
    write(out, OUT, row, columns, mask, values)
