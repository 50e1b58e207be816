"""Weights in panels, and what each type contributes to the shared tile.

A panel is `isa.panel` rows of a matrix, interleaved so that a vector lane is a row. Each block is cut into units: a
float, or four bytes of packed integers. The unit at offset o of row r's block lies at o * panel + r * its size, so
one load gives the same unit of every row. Unpacking a group of columns yields *lines*: vectors of 32-bit lanes.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import reduce

from plait.backends.cpu.dots import Avx2WideDot
from plait.backends.cpu.isa import Isa
from plait.backends.cpu.kernel import Kernel
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.simd import Index, Pointer, Type, Value, Variable, f32, i8, i16, i32, u8, u16, u32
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
    holds_totals = True  # whether a tile has the registers for its totals
    activation_bytes: int  # bytes for 32 prepared activations
    activation_form: tuple[int, ...] = ()  # types that agree in this can share prepared activations

    @abstractmethod
    def pack(self, k: Kernel, source: Pointer, target: Pointer, row: Value) -> None:
        """Copy one row's block into a panel's block."""

    @abstractmethod
    def unpack(self, k: Kernel, block: Pointer, group: int, row: Index, lanes: int) -> Iterator[Value]:
        """A group's lines, for `lanes` rows from `row` on."""

    def operands(self, lines: Iterator[Value]) -> Iterator[Value]:
        """The lines as `multiply` takes them."""
        return lines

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
    """A group's lines are its codes, four columns to a line, then a scale and, if the type has mins, an offset.

    32 prepared activations are their int8 codes, their scale, and a word for each group: their sum, to multiply
    an offset by, or else the `Dot.correction` for the type's zero.
    """

    code_bytes = 1

    def __init__(self, layout: Blocks, isa: Isa) -> None:
        self.layout, self.panel, self.rows = layout, isa.panel, isa.integer_rows
        self.block, self.block_bytes, self.group = layout.block, layout.block_bytes, layout.group
        self.dot = isa.dot if self.code_bytes == 1 else Avx2WideDot
        self.holds_totals = isa.lanes != 8
        self.signed = layout.signed_codes and self.dot.takes_signed
        self.zero = 128 if layout.signed_codes and not self.signed else layout.zero
        self.has_offset = layout.m is not None
        self.words = self.group * self.code_bytes // 4
        self.lines = self.words + 1 + self.has_offset
        self.activation_bytes = 32 * self.code_bytes + 4 + 4 * (32 // self.group)
        self.activation_form = (self.code_bytes, self.group, self.zero, self.has_offset)
        self.units: dict[int, Type] = {}
        offset = 0
        while offset < layout.block_bytes:
            self.units[offset] = (u8 if layout.exponent else u16) if offset in (layout.d, layout.m) else u32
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
            return reduce(operator.or_, parts)

        def factor(half: int, fields: Sequence[Field], signed: bool) -> Value:
            value = numerics.from_exponent(unit(half)) if layout.exponent else numerics.from_half(k, unit(half))
            if not fields:
                return value
            number = gather(fields[group], 1).view(i32)
            return value * ((number << 24) >> 24 if signed else number).to(f32)

        for column in range(group * self.group, (group + 1) * self.group, 4):
            codes = gather(tuple(_packed_bits(plane, column) for plane in layout.planes), _EACH_BYTE)
            if layout.codebook:
                codes = k.isa.dot(k.isa.lanes, 1).look_up(layout.codebook, codes.view(u8)).view(u32)
            yield codes ^ 0x80 * _EACH_BYTE if layout.signed_codes and not self.signed else codes
        yield factor(layout.d, layout.scales, layout.signed_scales)
        if layout.m is not None:
            yield factor(layout.m, layout.mins, False) * layout.min_sign

    def weights(self, lines: Iterator[Value]) -> Iterator[Value]:
        codes = Value.join([next(lines).view(i8 if self.signed else u8) for _ in range(self.group // 4)])
        weights = (codes.to(i32) - self.zero).to(f32) * next(lines)
        yield weights + next(lines) if self.has_offset else weights

    def prepare(self, activations: Value, target: Pointer) -> None:
        codes, scale = numerics.to_int8(activations)
        stored = self.arranged(codes)
        target.view(stored.type)[0] = stored
        extras = (target + 32 * self.code_bytes).view(f32)
        extras[0] = scale
        for index, part in enumerate(codes.split(self.group), 1):
            if self.has_offset:
                extras[index] = part.to(i32).sum().to(f32) * scale
            elif self.zero:
                extras.view(i32)[index] = self.dot.correction(part, self.zero)

    def arranged(self, codes: Value) -> Value:
        """32 activation codes as they are stored."""
        return codes

    def multiply(
        self, k: Kernel, lines: Iterator[Value], column: int, rows: Sequence[Pointer], totals: Sequence[Variable]
    ) -> None:
        extras, own = [(row + 32 * self.code_bytes).view(f32) for row in rows], 1 + column // self.group
        largest = max(self.zero, max(self.layout.codebook, default=2**self.layout.code_bits - 1) - self.zero)
        dots = [self.dot(k.isa.lanes, largest, extra.view(i32)[own] if self.zero else None) for extra in extras]
        for word in range(self.words):
            codes = next(lines).view(u32)
            for row, dot in zip(rows, dots, strict=True):
                dot.add(codes, (row + column * self.code_bytes).view(u32)[word])
        scale, *offset = (line.view(f32) for line in lines)
        for extra, dot, total in zip(extras, dots, totals, strict=True):
            start = k.fma(offset[0], extra[own], total) if offset else total
            total.set(k.fma(dot.total().to(f32), scale * extra[0], start))


class WideFormat(BlockFormat):
    """Signed bytes where the byte product cannot take them. Four columns become two lines: even ones, then odd."""

    code_bytes = 2

    def operands(self, lines: Iterator[Value]) -> Iterator[Value]:
        for _ in range(self.group // 4):
            # Codes stay in the high byte, which saves two shifts; the scale takes the factor back, exactly.
            codes = next(lines).view(u16)
            yield from (codes << 8, codes & 0xFF00)
        yield next(lines) * (1 / 256)

    def arranged(self, codes: Value) -> Value:
        return codes.shuffle(first + i for first in range(0, 32, 4) for i in (0, 2, 1, 3)).to(i16)


def _packed_bits(plane: Plane, column: int) -> Bits:
    return Bits(plane.offset + column % 4, column // 4, 1) if plane.run == 1 else plane.bits(column)


def _deal_bits(word: Value) -> Value:
    """Move bit i to bit i // 4 of byte i % 4, where `_packed_bits` looks for it."""
    spread = (word >> Value.constant(word.builder, range(0, 32, 4), u32)) & 0xF
    # The product copies a nibble's four bits to the bottoms of four bytes.
    spread = (spread * 0x00204081) & _EACH_BYTE
    return (spread << Value.constant(word.builder, range(8), u32)).reduce(operator.or_)


def format_of(layout: Layout, isa: Isa) -> Format:
    if not isinstance(layout, Blocks):
        return FloatFormat(layout, isa)
    return (WideFormat if layout.signed_codes and not isa.dot.takes_bytes else BlockFormat)(layout, isa)
