"""Floats to blocks of any layout: lay blocks side by side, search, and put each number's bits where they belong."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from plait.backends.cpu.kernel import Bytes, Floats, Int, Ints, Kernel, Words
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.kernels.panels import load_floats
from plait.backends.cpu.kernels.search import LANES, Search, Table
from plait.backends.cpu.simd import Value, i32, u16
from plait.quant.layouts import Bits, Blocks, Layout

_PIECE_FIELDS = 5


def can_write(layout: Layout) -> bool:
    """The search knows float16 factors, and unsigned codes in planes whose levels rise with them."""
    if not isinstance(layout, Blocks) or layout.exponent or layout.signed_codes:
        return False
    return bool(layout.planes) and isinstance(layout.d, int) and list(layout.codebook) == sorted(layout.codebook)


def scratch_floats(layout: Blocks) -> int:
    """Four tables for the search, two for a block's numbers and one for its bits."""
    return 7 * layout.block * LANES


def pieces_of(layout: Blocks) -> NDArray[np.int32]:
    """A row for each run of bits: which number it is from, its shift and mask there, and its 16-bit word and shift.

    The numbers are the codes, then the scales, the mins, `d` and `m`.
    """
    codes = [tuple(plane.bits(weight) for plane in layout.planes) for weight in range(layout.block)]
    absent = [()] * (layout.block // layout.group)
    halves = [(Bits(byte, 0, 16),) if isinstance(byte, int) else () for byte in (layout.d, layout.m)]
    rows = []
    for number, field in enumerate([*codes, *(layout.scales or absent), *(layout.mins or absent), *halves]):
        taken = 0
        for byte, shift, width in field:
            rows.append((number, taken, (1 << width) - 1, byte // 2, byte % 2 * 8 + shift))
            taken += width
    return np.array(rows, np.int32)


def _transposed(rows: Sequence[Value]) -> Sequence[Value]:
    """Each perfect shuffle moves one bit of the row number into the lane number."""
    half = LANES // 2
    orders = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [rows[i].shuffle(order, rows[i + half]) for i in range(half) for order in orders]
    return rows


def quantize(
    k: Kernel,
    source: Bytes,
    target: Bytes,
    count: Int,
    guided: Int,
    importance: Floats,
    places: Words,
    pieces: Ints,
    scratch: Floats,
    *,
    before: Layout,
    after: Blocks,
) -> None:
    """Write `count` blocks. Block i's columns have their importance from `importance[places[i]]` on.

    `guided` is 1 if that comes from an importance matrix, and 0 if it is even.
    """
    search, words = Search(k, after, scratch, guided), after.block_bytes // 2
    numbers, packed = (Table(scratch.view(i32) + i * after.block * LANES) for i in (4, 6))
    for first in k.range(0, count, LANES):
        # Lanes past the end repeat the last block.
        blocks = [(first + lane).min(count - 1) for lane in range(LANES)]
        for column in k.range(0, after.block, LANES):
            starts = [source + (block * after.block + column) * before.block_bytes for block in blocks]
            for i, values in enumerate(_transposed([load_floats(k, start, LANES, before) for start in starts])):
                search.x[column + i] = values
            for i, values in enumerate(_transposed([importance.load(places[b] + column, LANES) for b in blocks])):
                search.w[column + i] = values
        search.run(numbers)

        for group in k.range(search.groups):
            numbers[after.block + group] = search.scales[group].to(i32) + int(after.scale_zero)
            numbers[after.block + search.groups + group] = search.mins[group].to(i32)
        for i, factor in enumerate((search.d, search.m), after.block + 2 * search.groups):
            numbers[i] = numerics.to_half(k, factor).to(i32)
        for word in k.range(words):
            packed[word] = k.constant(0, i32, LANES)
        for at in k.range(0, pieces_of(after).size, _PIECE_FIELDS):
            number, taken, mask, word, shift = (pieces[at + i] for i in range(_PIECE_FIELDS))
            packed[word] |= (numbers[number] >> taken & mask) << shift
        for word in k.range(words):
            for block, value in zip(blocks, packed[word].split(1), strict=True):
                target.view(u16)[block * words + word] = value.to(u16)
