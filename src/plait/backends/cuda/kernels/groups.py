"""Kernels that sum up the last few rows of a sequence: pooled vectors, and hashed n-grams."""

import triton
import triton.language as tl

from plait.backends.cuda.kernels.common import covering, read, start_of, take_turn, write
from plait.backends.cuda.kernels.unpack import unpack
from plait.graph import ngrams as ops

MAX_TOKEN = tl.constexpr(ops.MAX_TOKEN)


@triton.jit
def _stored(codes: tl.tensor, scales: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    found = tl.load(codes + at, mask, 0).to(tl.float32)
    if scales is not None:
        found *= tl.load(scales + at // 32, mask, 0.0).to(tl.float32)
    return found


@triton.jit
def pooled(
    slots: tl.tensor,
    SLOTS: tl.constexpr,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    SLOT: tl.constexpr,
    VALUES: tl.constexpr,
    COUNT: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first MEMBERS of a group are weighed. A slot has SLOT codes, and its values start at VALUES.

    A group lies within a page, so its slots are consecutive.
    """
    row, columns = tl.program_id(0), (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    slot, member = tl.load(start_of(slots, SLOTS, row)).to(tl.int64), tl.arange(0, MEMBERS)[:, None]
    take_turn()
    at, inside = (slot - (COUNT - 1) + member) * SLOT + VALUES + columns, columns < OUT.width
    mask = inside & (slot >= 0) & (slot % COUNT == COUNT - 1)
    weights = tl.full((MEMBERS, BLOCK), 1.0, tl.float32)
    if offsets is not None:
        gates = _stored(codes, scales, at + OUT.width, mask) + tl.load(
            offsets + member * OUT.width + columns, mask, 0.0
        )
        weights = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
    total = tl.sum(weights * _stored(codes, scales, at, mask), 0, keep_dims=True)
    write(out, OUT, row, columns, inside, total / tl.sum(weights, 0, keep_dims=True))


@triton.jit
def tokens(ids: tl.tensor, IDS: tl.constexpr, out: tl.tensor, OUT: tl.constexpr, STAND_IN: tl.constexpr) -> None:
    take_turn()
    row, columns = tl.program_id(0), tl.arange(0, covering(OUT.width))
    token = tl.load(start_of(ids, IDS, row)) + 0 * columns
    write(out, OUT, row, columns, columns < OUT.width, tl.where(token < 0, STAND_IN, token).to(tl.float32))


@triton.jit
def ngrams(
    recent: tl.tensor,
    RECENT: tl.constexpr,
    table: tl.tensor,
    multipliers: tl.tensor,
    sizes: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    F: tl.constexpr,
    WIDTH: tl.constexpr,
    EACH: tl.constexpr,
    END: tl.constexpr,
) -> None:
    """The grid is rows and heads. A head is WIDTH wide, and there are EACH for each length of n-gram."""
    take_turn()
    row, head = tl.program_id(0), tl.program_id(1)
    mixed, ended = tl.full((), 0, tl.int64), head < 0
    LENGTH: tl.constexpr = RECENT.width
    for back in tl.static_range(LENGTH):
        token = tl.clamp(read(recent, RECENT, row, back, True), 0.0, MAX_TOKEN).to(tl.int64)
        if back > 0:
            ended |= token == END
        term = tl.where(ended, END, token) * tl.load(multipliers + back)
        mixed ^= tl.where(back < head // EACH + 2, term, 0)
    index = (mixed & 0x7FFFFFFFFFFFFFFF) % tl.load(sizes + head) + tl.load(offsets + head)
    CHUNKS: tl.constexpr = (WIDTH + F.chunk - 1) // F.chunk
    chunk = tl.arange(0, covering(CHUNKS))
    values = unpack(table, F, CHUNKS, index.to(tl.int32) + 0 * chunk, chunk % CHUNKS, tl.float32)
    columns = chunk[:, None] * F.chunk + tl.arange(0, F.chunk)
    write(out, OUT, row, head * WIDTH + columns, columns < WIDTH, values)
