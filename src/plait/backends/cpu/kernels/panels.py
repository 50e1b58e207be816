"""Weights in panels, and what each type contributes to the shared tile.

A panel is `isa.panel` rows of a matrix, interleaved so that a vector lane is a row: in the units that blocks.py
gives. Unpacking a group of columns yields *lines*: vectors of 32-bit lanes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from plait.backends.cpu.dots import Avx2WideDot, add_bfloat_pairs
from plait.backends.cpu.isa import Isa
from plait.backends.cpu.kernel import Kernel
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.kernels.blocks import EACH_BYTE, Reader
from plait.backends.cpu.simd import Index, Pointer, Value, Variable, f32, i8, i16, i32, u8, u16, u32
from plait.quant.layouts import BF16, F32, Blocks, Layout


def load_floats(k: Kernel, source: Pointer, lanes: int, layout: Layout) -> Value:
    """float32 from numbers stored in one of the float types."""
    if layout == F32:
        return source.view(f32).load(0, lanes)
    bits = source.view(u16).load(0, lanes)
    return numerics.from_bfloat(bits) if layout == BF16 else numerics.from_half(k, bits)


class Format(ABC):
    """How a weight type is unpacked and multiplied."""

    block: int  # columns in a block
    block_bytes: int
    group: int  # columns in a group
    lines: int  # lines in a group
    rows: int  # activation rows in a tile
    holds_totals = True  # whether a tile has the registers for its totals
    activation_bytes: int  # bytes for 32 prepared activations
    activation_form: tuple[object, ...] = ()  # types that agree in this can share prepared activations

    @abstractmethod
    def unpack(self, k: Kernel, block: Pointer, row: Index, lanes: int) -> Iterator[Iterator[Value]]:
        """Each group's lines, for `lanes` rows from `row` on."""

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

    def unpack(self, k: Kernel, block: Pointer, row: Index, lanes: int) -> Iterator[Iterator[Value]]:
        starts = (block + (row + column * self.panel) * self.layout.block_bytes for column in range(self.group))
        yield (load_floats(k, start, lanes, self.layout) for start in starts)

    def weights(self, lines: Iterator[Value]) -> Iterator[Value]:
        return lines

    def prepare(self, activations: Value, target: Pointer) -> None:
        target.view(f32)[0] = activations

    def multiply(
        self, k: Kernel, lines: Iterator[Value], column: int, rows: Sequence[Pointer], totals: Sequence[Variable]
    ) -> None:
        for offset, line in enumerate(lines):
            for row, total in zip(rows, totals, strict=True):
                total.set(self.product(k, line.view(f32), row.view(f32)[offset], total))

    def product(self, k: Kernel, line: Value, activation: Value, total: Value) -> Value:
        return k.fma(line, activation, total)


class BfloatFormat(FloatFormat):
    """Two columns share a word, and a shift and a mask make them float32."""

    def unpack(self, k: Kernel, block: Pointer, row: Index, lanes: int) -> Iterator[Iterator[Value]]:
        yield (block.view(u32).load(row + pair * self.panel, lanes) for pair in range(self.group // 2))

    def operands(self, lines: Iterator[Value]) -> Iterator[Value]:
        return self.weights(lines)

    def weights(self, lines: Iterator[Value]) -> Iterator[Value]:
        return (half.view(f32) for pair in lines for half in (pair << 16, pair & 0xFFFF0000))


class PairFormat(BfloatFormat):
    """For a processor that multiplies two BF16 columns at once. The activations are rounded to BF16."""

    lines, activation_bytes, activation_form = 16, 64, (BF16,)

    def operands(self, lines: Iterator[Value]) -> Iterator[Value]:
        return lines

    def prepare(self, activations: Value, target: Pointer) -> None:
        target.view(u16)[0] = numerics.to_bfloat(activations)

    def product(self, k: Kernel, line: Value, activation: Value, total: Value) -> Value:
        return add_bfloat_pairs(total, line, activation.broadcast(line.lanes))


class BlockFormat(Format):
    """A group's lines are its codes, four columns to a line, then a scale and, if the type has mins, an offset.

    32 prepared activations are their int8 codes, their scale, and a word for each group: their sum, to multiply
    an offset by, or else the `Dot.correction` for the type's zero.
    """

    code_bytes = 1

    def __init__(self, layout: Blocks, isa: Isa) -> None:
        self.layout, self.panel, self.rows = layout, isa.panel, isa.integer_rows
        self.block, self.block_bytes, self.group = layout.block, layout.block_bytes, layout.group
        self.dot = isa.dot.suited_to(layout)
        self.holds_totals = isa.lanes != 8
        self.signed = layout.largest_code > 127 and self.dot.takes_signed
        self.zero = 0 if self.signed else layout.zero + 128 * layout.signed_codes
        self.has_offset = layout.m is not None
        self.words = self.group * self.code_bytes // 4
        self.lines = self.words + 1 + self.has_offset
        self.activation_bytes = 32 * self.code_bytes + 4 + 4 * (32 // self.group)
        self.activation_form = (self.code_bytes, self.group, self.has_offset, self.zero and (self.zero, self.dot))

    def unpack(self, k: Kernel, block: Pointer, row: Index, lanes: int) -> Iterator[Iterator[Value]]:
        reader = Reader(k, self.layout, block, row, lanes)
        return (self._lines(k, reader, group) for group in range(self.block // self.group))

    def _lines(self, k: Kernel, reader: Reader, group: int) -> Iterator[Value]:
        layout = self.layout
        codebook = tuple((code - layout.zero + self.zero) % 256 for code in layout.codebook)
        for codes in reader.stored(range(group * self.group, (group + 1) * self.group)):
            if codebook:
                codes = self.dot(k.isa.lanes, 1).look_up(codebook, codes.view(u8)).view(u32)
            yield codes ^ 0x80 * EACH_BYTE if layout.signed_codes and not self.signed else codes
        yield reader.scale(group)
        if self.has_offset:
            yield reader.offset(group)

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
        largest = self.dot.largest_of(self.layout)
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


def format_of(layout: Layout, isa: Isa) -> Format:
    if layout == BF16:
        return (PairFormat if "avx512bf16" in isa.features else BfloatFormat)(layout, isa)
    if not isinstance(layout, Blocks):
        return FloatFormat(layout, isa)
    return (WideFormat if isa.dot.suited_to(layout) is Avx2WideDot else BlockFormat)(layout, isa)
