"""The largest values of each row. In a wide row they lie in the groups of columns whose maxima are the largest."""

import triton
import triton.language as tl

from plait.backends.cuda.kernels.common import covering, read, take_turn, write


@triton.jit
def maxima(
    x: tl.tensor, X: tl.constexpr, out: tl.tensor, OUT: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr
) -> None:
    """NaN counts as the largest of all, so that it is found."""
    take_turn()
    row, groups = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)
    values = tl.where(columns < X.width, read(x, X, row, columns, columns < X.width), float("-inf"))
    write(out, OUT, row, groups, groups < OUT.width, tl.max(tl.where(values == values, values, float("inf")), 1))


@triton.jit
def _taken(values: tl.tensor, real: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """A mask of the COUNT largest, with ties going to the first. The least of them is found bit by bit."""
    bits = values.to(tl.uint32, bitcast=True)
    ranks = tl.where(bits >> 31 == 1, bits ^ 0xFFFFFFFF, bits | 0x80000000)
    ranks = tl.where(real, tl.where(values == values, ranks, 0xFFFFFFFF), 0)
    least, bit = tl.cast(0, tl.uint32), tl.cast(0x80000000, tl.uint32)
    for _ in range(32):
        least = tl.where(tl.sum((ranks >= least | bit).to(tl.int32)) >= COUNT, least | bit, least)
        bit >>= 1
    above, tied = ranks > least, ranks == least
    return above | tied & (tl.cumsum(tied.to(tl.int32), 0) <= COUNT - tl.sum(above.to(tl.int32)))


@triton.jit
def select(
    x: tl.tensor,
    X: tl.constexpr,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """`Largest` of one row, among all its columns or those of the `groups` that are named."""
    take_turn()
    SIZE: tl.constexpr = X.width if groups is None else GROUPS.width * GROUP
    row, columns = tl.program_id(0), tl.arange(0, covering(SIZE))
    real = columns < SIZE
    if groups is not None:
        columns = read(groups, GROUPS, row, columns // GROUP, real).to(tl.int32) * GROUP + columns % GROUP
        real &= columns < X.width
    values = read(x, X, row, columns, real)
    taken = _taken(values, real, OUT.width // 2)
    place = tl.cumsum(taken.to(tl.int32), 0) - 1
    write(out, OUT, row, place, taken, values)
    write(out, OUT, row, OUT.width // 2 + place, taken, columns.to(tl.float32))
