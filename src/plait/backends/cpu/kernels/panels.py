"""Weights in panels, and what each type contributes to the shared tile.

A panel is `isa.panel` rows of a matrix, interleaved so that a vector lane is a row. Each block is cut into units: a
float, or four bytes of packed integers. The unit at offset o of row r's block lies at o * panel + r * its size, so
one load gives the same unit of every row. Unpacking a group of columns yields *lines*: vectors of 32-bit lanes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import reduce

from plait.backends.cpu.isa import Isa
from plait.backends.cpu.kernel import Kernel
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.simd import Index, Pointer, Type, Value, Variable, f32, i8, i32, u8, u16, u32
from plait.quant.layouts import BF16, F32, Bits, Blocks, Field, Layout, Plane

_EACH_BYTE = 0x01010101


def load_floats(k: Kernel, source: Pointer, lanes: int, layout: Layout) -> Value:
    """float32 from numbers stored in one of the float types."""
    if layout == F32:
        return source.view(f32).load(0, lanes)
    bits = source.view(u16).load(0, lanes)
    return numerics.from_bfloat(bits) if layout == BF16 else numerics.from_half(k, bits)


class Format(ABC):
    """How a weight type is packed, unpacked and multiplied."""

    block: int  # columns in a block
    block_bytes: int
    group: int  # columns in a group
    lines: int  # lines in a group
    rows: int  # activation rows in a tile
    activation_bytes: int  # bytes for 32 prepared activations

    @abstractmethod
    def pack(self, k: Kernel, source: Pointer, target: Pointer, row: Value) -> None:
        """Copy one row's block into a panel's block."""

    @abstractmethod
    def unpack(self, k: Kernel, block: Pointer, group: int, row: Index, lanes: int) -> Iterator[Value]:
        """A group's lines, for `lanes` rows from `row` on."""

    @abstractmethod
    def weights(self, lines: Iterator[Value]) -> Iterator[Value]:
        """A group's weights as floats, a few at a time, from the lines of a single row."""

    @abstractmethod
    def prepare(self, activations: Value, target: Pointer) -> None:
        """Store 32 activations in the form that `multiply` reads."""

    @abstractmethod
    def multiply(
        self, k: Kernel, lines: Iterator[Value], column: int, rows: Sequence[Pointer], totals: Sequence[Variable]
    ) -> None:
        """Add a group times each row's prepared activations, from `column` of their 32 on, to the row's total."""


class FloatFormat(Format):
    """A line is one column's weights. Each total is one chain of multiply-adds, in column order."""

    block = group = lines = 32
    activation_bytes = 128

    def __init__(self, layout: Layout, isa: Isa) -> None:
        self.layout, self.panel, self.rows = layout, isa.panel, isa.float_rows
        self.block_bytes = layout.row_bytes(self.block)

    def pack(self, k: Kernel, source: Pointer, target: Pointer, row: Value) -> None:
        unit = u32 if self.layout == F32 else u16
        for column in range(self.block):
            target.view(unit)[row + column * self.panel] = source.view(unit)[column]

    def unpack(self, k: Kernel, block: Pointer, group: int, row: Index, lanes: int) -> Iterator[Value]:
        for column in range(self.group):
            yield load_floats(k, block + (row + column * self.panel) * self.layout.block_bytes, lanes, self.layout)

    def weights(self, lines: Iterator[Value]) -> Iterator[Value]:
        return lines

    def prepare(self, activations: Value, target: Pointer) -> None:
        target.view(f32)[0] = activations

    def multiply(
        self, k: Kernel, lines: Iterator[Value], column: int, rows: Sequence[Pointer], totals: Sequence[Variable]
    ) -> None:
        for offset, line in enumerate(lines):
            for row, total in zip(rows, totals, strict=True):
                total.set(k.fma(line.view(f32), row.view(f32)[offset], total))


class BlockFormat(Format):
    """A group's lines are its codes, four columns to a line, then a scale and perhaps an offset.

    A weight is code * scale + offset. 32 prepared activations are their int8 codes, then four floats: their scale,
    their sum, and the sums of their two halves.
    """

    activation_bytes = 48

    def __init__(self, layout: Blocks, isa: Isa) -> None:
        self.layout, self.panel, self.rows = layout, isa.panel, isa.integer_rows
        self.block, self.block_bytes, self.group = layout.block, layout.block_bytes, layout.group
        self.signed = layout.signed_codes and isa.dot.takes_signed
        self.zero = 128 if layout.signed_codes and not self.signed else layout.zero
        self.has_offset = bool(self.zero) or layout.m is not None
        self.lines = self.group // 4 + 1 + self.has_offset
        self.units: dict[int, Type] = {}
        offset = 0
        while offset < layout.block_bytes:
            self.units[offset] = u16 if offset in (layout.d, layout.m) else u32
            offset += self.units[offset].bits // 8

    def pack(self, k: Kernel, source: Pointer, target: Pointer, row: Value) -> None:
        bitwise = [plane.offset for plane in self.layout.planes if plane.run == 1]
        for offset, unit in self.units.items():
            value = (source + offset).view(unit)[0]
            (target + offset * self.panel).view(unit)[row] = _deal_bits(value) if offset in bitwise else value

    def unpack(self, k: Kernel, block: Pointer, group: int, row: Index, lanes: int) -> Iterator[Value]:
        layout = self.layout

        def unit(offset: int) -> Value:
            return (block + offset * self.panel).view(self.units[offset]).load(row, lanes)

        def gather(pieces: Field, repeat: int) -> Value:
            """Join the pieces of a number; with `repeat`, of four numbers in neighbouring bytes at once."""
            parts, filled = [], 0
            for byte, shift, width in pieces:
                offset = max(start for start in self.units if start <= byte)
                move = 8 * (byte - offset) + shift - filled
                word = unit(offset) >> move if move >= 0 else unit(offset) << -move
                parts.append(word & repeat * ((1 << width) - 1 << filled))
                filled += width
            return reduce(Value.__or__, parts)

        def factor(half: int, fields: Sequence[Field], signed: bool) -> Value:
            value = numerics.from_half(k, unit(half))
            if not fields:
                return value
            number = gather(fields[group], 1).view(i32)
            return value * ((number << 24) >> 24 if signed else number).to(f32)

        for column in range(group * self.group, (group + 1) * self.group, 4):
            codes = gather(tuple(_packed_bits(plane, column) for plane in layout.planes), _EACH_BYTE)
            yield codes ^ 0x80 * _EACH_BYTE if layout.signed_codes and not self.signed else codes
        scale = factor(layout.d, layout.scales, layout.signed_scales)
        yield scale
        if layout.m is not None:
            yield factor(layout.m, layout.mins, False) * layout.min_sign
        elif self.zero:
            yield scale * -self.zero

    def weights(self, lines: Iterator[Value]) -> Iterator[Value]:
        codes = Value.join([next(lines).view(i8 if self.signed else u8) for _ in range(self.group // 4)])
        weights = codes.to(f32) * next(lines)
        yield weights + next(lines) if self.has_offset else weights

    def prepare(self, activations: Value, target: Pointer) -> None:
        codes, scale = numerics.to_int8(activations)
        target.view(i8)[0] = codes
        low, high = (half.sum() for half in codes.to(i32).split(16))
        floats = (target + 32).view(f32)
        floats[0] = scale
        for index, total in enumerate((low + high, low, high), 1):
            floats[index] = total.to(f32) * scale

    def multiply(
        self, k: Kernel, lines: Iterator[Value], column: int, rows: Sequence[Pointer], totals: Sequence[Variable]
    ) -> None:
        dots = [k.isa.dot(k.isa.lanes, None if self.signed else 2**self.layout.code_bits - 1) for _ in rows]
        for quad in range(column // 4, (column + self.group) // 4):
            codes = next(lines).view(u32)
            for row, dot in zip(rows, dots, strict=True):
                dot.add(codes, row.view(u32)[quad])
        scale, *offset = (line.view(f32) for line in lines)
        for row, dot, total in zip(rows, dots, totals, strict=True):
            floats = (row + 32).view(f32)
            if offset:
                total.set(k.fma(offset[0], floats[1 if self.group == 32 else 2 + column // 16], total))
            total.set(k.fma(dot.total().to(f32), scale * floats[0], total))


def _packed_bits(plane: Plane, column: int) -> Bits:
    return Bits(plane.offset + column % 4, column // 4, 1) if plane.run == 1 else plane.bits(column)


def _deal_bits(word: Value) -> Value:
    """Move bit i to bit i // 4 of byte i % 4, where `_packed_bits` looks for it."""
    spread = (word >> Value.constant(word.builder, range(0, 32, 4), u32)) & 0xF
    # The product copies a nibble's four bits to the bottoms of four bytes.
    spread = (spread * 0x00204081) & _EACH_BYTE
    return (spread << Value.constant(word.builder, range(8), u32)).reduce(Value.__or__)


def format_of(layout: Layout, isa: Isa) -> Format:
    return BlockFormat(layout, isa) if isinstance(layout, Blocks) else FloatFormat(layout, isa)
