"""Reading the codes and scales of a panel's quantized blocks, as their layouts describe them.

A block is cut into units of up to four bytes. The unit at offset o of row r's block lies at o * panel + r * its size,
so one load gives the same unit of every row.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property, reduce
from itertools import pairwise

import numpy as np

from plait.backends.cpu.kernel import Kernel
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.kernels.transposing import runs_in, transpose
from plait.backends.cpu.simd import Index, Pointer, Type, Value, f32, i8, i32, i64, u8, u16, u32
from plait.quant.layouts import F16, Bits, Blocks, Field, Grid, Layout, Plane

EACH_BYTE = 0x01010101
# A product with this copies seven bits four times, so that bits i and i + 4 land in the nibbles of byte i.
_SPREAD = 0x00204081


@cache
def units_of(layout: Layout) -> Mapping[int, Type]:
    """By offset. Each of the block's floats and planes starts a unit. A float type's block is 32 numbers."""
    if not isinstance(layout, Blocks):
        unit = u16 if layout == F16 else u32
        return dict.fromkeys(range(0, 32 * layout.block_bytes, unit.bits // 8), unit)
    floats = [start for start in (layout.d, layout.m) if isinstance(start, int)]
    ends = [start + (1 if layout.exponent else 2) for start in floats]
    cuts = sorted({0, *floats, *ends, *(plane.offset for plane in layout.planes), layout.block_bytes})
    sizes = {offset: min(stop - offset, 4) for start, stop in pairwise(cuts) for offset in range(start, stop, 4)}
    return {offset: {1: u8, 2: u16, 4: u32}[size] for offset, size in sizes.items()}


def pack_block(layout: Layout, panel: int, source: Pointer, target: Pointer, row: Index) -> None:
    _pack_units(layout, units_of(layout), panel, source, target, row)


def pack_panel(k: Kernel, layout: Layout, source: Pointer, stride: Value, target: Pointer) -> None:
    """`pack_block` for all of a panel's rows, which are `stride` bytes apart."""
    panel, units, bitwise = k.isa.panel, dict(units_of(layout)), _bitwise(layout)
    for run in runs_in({offset: unit for offset, unit in units.items() if offset not in bitwise}):
        transpose(source + run.start, stride, (target + run.start * panel).view(units[run.start]), panel)
        for offset in run:
            del units[offset]
    for row in k.range(panel):
        _pack_units(layout, units, panel, source + stride * row, target, row)


def _pack_units(
    layout: Layout, units: Mapping[int, Type], panel: int, source: Pointer, target: Pointer, row: Index
) -> None:
    for offset, unit in units.items():
        value = (source + offset).view(unit)[0]
        places = _bitwise(layout).get(offset)
        (target + offset * panel).view(unit)[row] = _deal_bits(value, places) if places else value


def _bitwise(layout: Layout) -> dict[int, tuple[int, ...]]:
    """The units that hold a bit for each column, and where in its byte `_deal_bits` puts each four columns' bit."""
    if not isinstance(layout, Blocks):
        return {}
    if layout.grid:
        return {bits.byte: (0, 4, 1, 5, 2, 6, 3, 7) for bits in layout.grid.signs[::4] if bits.width == 8}
    return {plane.offset: tuple(range(8)) for plane in layout.planes if plane.run == 1}


def _packed_bits(plane: Plane, column: int) -> Bits:
    return Bits(plane.offset + column % 4, column // 4, 1) if plane.run == 1 else plane.bits(column)


def _deal_bits(word: Value, places: tuple[int, ...]) -> Value:
    """Move bit i to bit `places[i // 4]` of byte i % 4."""
    nibbles = (word >> Value.constant(word.builder, range(0, 32, 4), u32)) & 0xF
    spread = (nibbles * _SPREAD) & EACH_BYTE
    return (spread << Value.constant(word.builder, places, u32)).reduce(operator.or_)


@cache
def _table(grid: Grid) -> list[int]:
    """Each of the grid's rows as a word, with weight i in nibble i // 4 of byte i % 4."""
    levels = grid.levels().astype(np.uint32)
    columns = np.arange(levels.shape[1])
    return [int(word) for word in (levels << (columns % 4 * 8 + columns // 4 * 4)).sum(1)]


class Reader:
    """One block of `lanes` rows of a panel, from `row` on."""

    def __init__(self, k: Kernel, layout: Blocks, block: Pointer, row: Index, lanes: int) -> None:
        self.k, self.layout, self.block, self.row, self.lanes = k, layout, block, row, lanes
        if layout.grid:
            self._entries = self._look_up(layout.grid)

    def stored(self, columns: range) -> Iterator[Value]:
        """Codes, or indices into the codebook, four columns to a word."""
        layout = self.layout
        for column in columns[:: 8 if layout.grid else 4]:
            if layout.grid:
                nibbles = self._nibbles(layout.grid, column)
                yield from (nibbles & 0xF * EACH_BYTE, (nibbles >> 4) & 0xF * EACH_BYTE)
            elif layout.trits:
                yield self._trits(*layout.trits[column])
            else:
                yield self._number([_packed_bits(plane, column) for plane in layout.planes], EACH_BYTE)

    def scale(self, group: int) -> Value:
        layout = self.layout
        if layout.d is None:
            return numerics.from_small_float(self._number(layout.scales[group])) * layout.factor
        if not layout.scales:
            return self._d
        number = self._number(layout.scales[group]).view(i32)
        return self._d * (((number << 24) >> 24 if layout.signed_scales else number).to(f32) - layout.scale_zero)

    def offset(self, group: int) -> Value:
        layout = self.layout
        assert layout.m is not None
        m = self._float(layout.m) * layout.min_sign
        return m * self._number(layout.mins[group]).view(i32).to(f32) if layout.mins else m

    @cached_property
    def _d(self) -> Value:
        assert self.layout.d is not None
        return self._float(self.layout.d) * self.layout.factor

    def _unit(self, offset: int) -> Value:
        return (self.block + offset * self.k.isa.panel).view(units_of(self.layout)[offset]).load(self.row, self.lanes)

    def _number(self, pieces: Sequence[Bits], repeat: int = 1) -> Value:
        """Join the pieces of a number; with `repeat`, of four numbers in neighbouring bytes at once."""
        parts, filled = [], 0
        for byte, shift, width in pieces:
            offset = max(start for start in units_of(self.layout) if start <= byte)
            unit, move = self._unit(offset).to(u32), 8 * (byte - offset) + shift - filled
            parts.append((unit >> move if move >= 0 else unit << -move) & repeat * ((1 << width) - 1 << filled))
            filled += width
        return reduce(operator.or_, parts)

    def _float(self, place: int | Field) -> Value:
        bits = self._unit(place) if isinstance(place, int) else self._number(place).to(u16)
        return numerics.from_exponent(bits) if self.layout.exponent else numerics.from_half(self.k, bits)

    def _trits(self, byte: int, power: int) -> Value:
        pairs = self._unit(byte).view(u16)
        # What is left of each fraction, less a half. Vector units multiply pairs of bytes, and compare signed ones.
        rest = ((pairs * power) & 0xFF | (pairs & 0xFF00) * power).view(i8) ^ 0x80
        return ((rest > -43).to(u8) + (rest > 42).to(u8)).view(u32)

    def _look_up(self, grid: Grid) -> Pointer:
        """The block's rows of the table, [entries, lanes]. A loop of single loads is faster than vector gathers."""
        k, count = self.k, len(grid.entries) * self.lanes
        table, words = k.table(_table(grid), u32), k.room(u32, count)
        for index, field in enumerate(grid.entries):
            words[index * self.lanes] = self._number(field)
        for start in k.range(0, count, 32):
            for place in (words + start + offset for offset in range(0, 32, 8)):
                pairs = [place.view(i64)[index] for index in range(4)]
                place[0] = Value.join([table[index] for pair in pairs for index in (pair.to(u32), pair >> 32)])
        return words

    def _nibbles(self, grid: Grid, column: int) -> Value:
        """Eight columns' codebook indices, placed as in `_table`."""
        count = len(grid.entries) * 8 // self.layout.block
        first = column // 8 * count
        parts = [self._entries.load((first + half) * self.lanes, self.lanes) << 4 * half for half in range(count)]
        bits = grid.signs[column // 8]
        if bits.width == 1:
            return reduce(operator.or_, parts, self._number([bits]) * (0x88 * EACH_BYTE))
        if bits.width == 8:
            signs = self._unit(grid.signs[column // 32 * 4].byte) << 3 - column // 8 % 4
            return reduce(operator.or_, parts, signs & 0x88 * EACH_BYTE)
        signs = (self._number([bits]) * (_SPREAD << 3)) & 0x88 * EACH_BYTE
        # The product adds the seven up in the top bit.
        return reduce(operator.or_, parts, signs | (signs * (0x11 * EACH_BYTE) & 1 << 31))
