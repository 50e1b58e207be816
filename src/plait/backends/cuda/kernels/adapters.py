"""Low-rank terms. A table has an entry for each RANKS ranks of each term, in the order of a shrunk row.

An entry is the address of a float32 factor, [experts, RANKS, columns], the elements from one expert's to the next,
and the term's column of the scales. A program takes TILE rows, or one where each row has experts of its own.
"""

import triton
import triton.language as tl

from plait.backends.cuda.kernels.common import read, start_of, take_turn, write
from plait.graph.adapters import RANK_STEP

RANKS = tl.constexpr(RANK_STEP)
TILE = tl.constexpr(16)
ENTRY = tl.constexpr(3)


@triton.jit
def _rows(choices: tl.tensor, CHOICES: tl.constexpr, slot: tl.tensor, count: int) -> tuple[tl.tensor, ...]:
    """A column of this program's rows, a mask of those that are its own, and their expert."""
    within = tl.arange(0, TILE)[:, None]
    if choices is None:
        rows, expert = tl.program_id(0) * TILE + within, slot
        own = rows < count
    else:
        rows, own = tl.program_id(0) + within, within == 0
        expert = tl.load(start_of(choices, CHOICES, tl.program_id(0)) + slot).to(tl.int32)
    return rows, own, expert


@triton.jit
def _factor(entry: tl.tensor, expert: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.float32)) + expert * tl.load(entry + 1), 16)


@triton.jit
def shrink(
    table: tl.tensor,
    scales: tl.tensor,
    SCALES: tl.constexpr,
    choices: tl.tensor,
    CHOICES: tl.constexpr,
    x: tl.tensor,
    X: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    count: int,
    entries: int,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is rows, each slot's entries, and the parts that the columns are dealt to."""
    take_turn()
    slot, part, ranks = tl.program_id(1) // entries, tl.program_id(2), tl.arange(0, RANKS)[None, :]
    entry = table + tl.program_id(1) % entries * ENTRY
    rows, own, expert = _rows(choices, CHOICES, slot, count)
    scale, total = read(scales, SCALES, rows, tl.load(entry + 2), own), tl.zeros((TILE, RANKS), tl.float32)
    if tl.max(tl.abs(scale)) > 0:
        a, start = _factor(entry, expert) + ranks * COLUMNS, slot * COLUMNS if X.width > COLUMNS else 0
        for first in range(part * BLOCK, COLUMNS, OUT.parts * BLOCK):
            columns = first + tl.arange(0, BLOCK)
            values = read(x, X, rows, start + columns[None, :], (scale != 0) & (columns[None, :] < COLUMNS))
            total = tl.dot(values, tl.load(a + columns[:, None], columns[:, None] < COLUMNS, 0.0), total)
    write(out, OUT, rows, part * OUT.stride + tl.program_id(1) * RANKS + ranks, own, total * scale)


@triton.jit
def pick(
    table: tl.tensor,
    scales: tl.tensor,
    SCALES: tl.constexpr,
    indices: tl.tensor,
    INDICES: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    PASSES: tl.constexpr,
) -> None:
    """The grid is rows and entries. If it `PASSES` embedding rows, they give zeros."""
    take_turn()
    row, entry, ranks = tl.program_id(0), table + tl.program_id(1) * ENTRY, tl.arange(0, RANKS)
    index = 0 if indices is None else tl.load(start_of(indices, INDICES, row))
    scale = read(scales, SCALES, row, tl.load(entry + 2) + 0 * ranks, ranks < RANKS)
    if PASSES:
        scale = tl.where(index < 0, 0.0, scale)
    values = tl.load(_factor(entry, 0) + ranks * COLUMNS + tl.maximum(index, 0))
    write(out, OUT, row, tl.program_id(1) * RANKS + ranks, ranks < RANKS, values * scale)


@triton.jit
def expand(
    table: tl.tensor,
    scales: tl.tensor,
    SCALES: tl.constexpr,
    choices: tl.tensor,
    CHOICES: tl.constexpr,
    shrunk: tl.tensor,
    SHRUNK: tl.constexpr,
    y: tl.tensor,
    Y: tl.constexpr,
    count: int,
    entries: int,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is rows, blocks of columns and slots. The terms are added to the first part of y."""
    take_turn()
    slot, ranks = tl.program_id(2), tl.arange(0, RANKS)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows, own, expert = _rows(choices, CHOICES, slot, count)
    total, changed = tl.zeros((TILE, BLOCK), tl.float32), rows < 0
    for number in range(entries):
        entry = table + number * ENTRY
        scale = read(scales, SCALES, rows, tl.load(entry + 2), own)
        if tl.max(tl.abs(scale)) > 0:
            low = read(shrunk, SHRUNK, rows, (slot * entries + number) * RANKS + ranks[None, :], scale != 0)
            b = tl.load(_factor(entry, expert) + ranks[:, None] * COLUMNS + columns, columns < COLUMNS, 0.0)
            total, changed = tl.dot(low, b, total), changed | (scale != 0)
    at, mask = start_of(y, Y, rows) + slot * COLUMNS + columns, changed & (columns < COLUMNS)
    tl.store(at, tl.load(at, mask) + total, mask)
