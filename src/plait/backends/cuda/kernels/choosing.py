"""An indexer's choices: rank every entry in sight, narrow the least rank taken a byte at a time, and list the rest.

A rank is an integer that is ordered as a score is. Each kernel's grid is rows from `first` on, and parts of their
entries, so that one row can fill the device. `ranks` and `tallies` hold only those rows. `sight` is from inputs.py.
"""

import triton
import triton.language as tl

from plait.backends.cuda.kernels.attention import _operand, _queries, _recall
from plait.backends.cuda.kernels.common import read, start_of, take_turn, write
from plait.backends.cuda.kernels.sparse import entry_at, in_sight

BYTES, BINS = tl.constexpr(4), tl.constexpr(256)
_LOWEST = tl.constexpr(-(2**31))


@triton.jit(do_not_specialize=["first"])
def rank(
    first: tl.tensor,
    sight: tl.tensor,
    SIGHT: tl.constexpr,
    ranks: tl.tensor,
    RANKS: tl.constexpr,
    queries: tl.tensor,
    QUERIES: tl.constexpr,
    weights: tl.tensor,
    WEIGHTS: tl.constexpr,
    pages: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SKIPPED: tl.constexpr,
    COUNT: tl.constexpr,
    EVERY: tl.constexpr,
    AHEAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, head = first + tl.program_id(0), tl.arange(0, _operand(HEADS))
    own = start_of(sight, SIGHT, row)
    seen, hidden, table = (
        in_sight(own, EVERY, AHEAD),
        tl.minimum(tl.load(own), SKIPPED) // EVERY,
        pages + tl.load(own + 2),
    )
    take_turn()
    query = _queries(start_of(queries, QUERIES, row) + head * WIDTH, head < HEADS, WIDTH).to(tl.float16)
    weight = (head < HEADS).to(tl.float32) if weights is None else read(weights, WEIGHTS, row, head, head < HEADS)
    for start in range(tl.program_id(1) * BLOCK, tl.where(seen > COUNT, seen, 0), tl.num_programs(1) * BLOCK):
        entry = start + tl.arange(0, BLOCK)
        at = entry_at(table, entry * EVERY + (EVERY - 1), entry < seen, EVERY) * WIDTH
        products = tl.dot(_recall(codes, scales, at, entry < seen, WIDTH), query.T)
        scores = tl.sum(tl.maximum(products, 0.0) * weight[None, :], 1)
        # The two zeros are tied.
        bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
        found = tl.where(entry < hidden, _LOWEST, bits ^ (bits >> 31 & 0x7FFFFFFF))
        write(ranks, RANKS, tl.program_id(0), entry, entry < seen, found)


@triton.jit
def _share(seen: tl.tensor, PARTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    size = tl.cdiv(seen, PARTS)
    return tl.program_id(1) * size, tl.minimum((tl.program_id(1) + 1) * size, seen)


@triton.jit
def _narrowed(
    tallies: tl.tensor, KNOWN: tl.constexpr, COUNT: tl.constexpr, PARTS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """From a row's tallies, [BYTES, PARTS, BINS]: the least rank taken, with a zero for the byte after those known.

    Then how many that start so are wanted, and how many in the earlier parts are higher, and are tied.
    """
    bins, parts = tl.arange(0, BINS), tl.arange(0, PARTS)[:, None]
    least, wanted = tl.cast(-BINS // 2, tl.int32), tl.cast(COUNT, tl.int32)
    higher, tied = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for byte in tl.static_range(KNOWN):
        counts = tl.load(tallies + (byte * PARTS + parts) * BINS + bins[None, :])
        totals, earlier = tl.sum(counts, 0), tl.sum(tl.where(parts < tl.program_id(1), counts, 0), 0)
        digit = tl.max(tl.where(tl.sum(totals) - tl.cumsum(totals, 0) + totals >= wanted, bins, 0))
        wanted -= tl.sum(tl.where(bins > digit, totals, 0))
        higher += tl.sum(tl.where(bins > digit, earlier, 0))
        tied = tl.sum(tl.where(bins == digit, earlier, 0))
        least = (least + digit) * (BINS if byte < BYTES - 1 else 1)
    return least, wanted, higher, tied


@triton.jit(do_not_specialize=["first"])
def tally(
    first: tl.tensor,
    sight: tl.tensor,
    SIGHT: tl.constexpr,
    ranks: tl.tensor,
    RANKS: tl.constexpr,
    tallies: tl.tensor,
    TALLIES: tl.constexpr,
    KNOWN: tl.constexpr,
    PARTS: tl.constexpr,
    COUNT: tl.constexpr,
    EVERY: tl.constexpr,
    AHEAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Count each value of the next byte, among the ranks that start with the bytes known."""
    seen = in_sight(start_of(sight, SIGHT, first + tl.program_id(0)), EVERY, AHEAD)
    take_turn()
    if seen > COUNT:
        own = start_of(tallies, TALLIES, tl.program_id(0))
        least, counts = _narrowed(own, KNOWN, COUNT, PARTS)[0], tl.zeros((BINS,), tl.int32)
        begin, stop = _share(seen, PARTS)
        for start in range(begin, stop, BLOCK):
            entry = start + tl.arange(0, BLOCK)
            found = tl.load(start_of(ranks, RANKS, tl.program_id(0)) + entry, entry < stop, 0) >> 8 * (
                BYTES - 1 - KNOWN
            )
            alike = (entry < stop) & (found >= least) & (found <= least + (BINS - 1))
            counts += tl.histogram(tl.where(alike, found - least, 0), BINS, alike)
        tl.store(own + (KNOWN * PARTS + tl.program_id(1)) * BINS + tl.arange(0, BINS), counts)


@triton.jit(do_not_specialize=["first"])
def choose(
    first: tl.tensor,
    sight: tl.tensor,
    SIGHT: tl.constexpr,
    ranks: tl.tensor,
    RANKS: tl.constexpr,
    tallies: tl.tensor,
    TALLIES: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    PARTS: tl.constexpr,
    COUNT: tl.constexpr,
    EVERY: tl.constexpr,
    AHEAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = first + tl.program_id(0)
    seen = in_sight(start_of(sight, SIGHT, row), EVERY, AHEAD)
    take_turn()
    if seen > COUNT:
        least, ties, higher, tied = _narrowed(start_of(tallies, TALLIES, tl.program_id(0)), BYTES, COUNT, PARTS)
        begin, stop = _share(seen, PARTS)
        for start in range(begin, stop, BLOCK):
            entry = start + tl.arange(0, BLOCK)
            found = tl.load(start_of(ranks, RANKS, tl.program_id(0)) + entry, entry < stop, 0)
            above, level = (
                ((entry < stop) & (found > least)).to(tl.int32),
                ((entry < stop) & (found == least)).to(tl.int32),
            )
            tied_so_far = tied + tl.cumsum(level, 0)
            place = higher + tl.cumsum(above, 0) + tl.minimum(tied_so_far, ties) - 1
            write(out, OUT, row, place, (above > 0) | (level > 0) & (tied_so_far <= ties), entry.to(tl.float32))
            higher, tied = higher + tl.sum(above), tied + tl.sum(level)
    else:
        for start in range(tl.program_id(1) * BLOCK, COUNT, PARTS * BLOCK):
            entry = start + tl.arange(0, BLOCK)
            write(out, OUT, row, entry, entry < COUNT, tl.where(entry < seen, entry, -1).to(tl.float32))
