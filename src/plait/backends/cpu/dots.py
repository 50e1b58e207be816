"""Dot products: exact integer ones, with a class for each kind of instruction, and one for BF16."""

from types import MappingProxyType

from llvmlite import ir

from plait.backends.cpu.simd import Type, Value, call, f32, i8, i16, i32, u8
from plait.quant.layouts import Blocks

# The byte shuffle for registers of so many 32-bit lanes.
_SHUFFLES = MappingProxyType(
    {4: "llvm.aarch64.neon.tbl1.v16i8", 8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}
)


class Dot:
    """A running sum, in each 32-bit lane, of that lane's weight codes times a word of int8 activations.

    `largest` bounds the size of a code less its type's zero. `start` is a word made by `correction`.
    This is the portable form.
    """

    takes_signed = True  # whether codes are read as signed bytes
    shuffles = False

    def __init__(self, lanes: int, largest: int, start: Value | None = None) -> None:
        self.lanes, self.largest = lanes, largest
        self.sum = None if start is None else start.view(i32)

    @classmethod
    def suited_to(cls, layout: Blocks) -> "type[Dot]":
        """The form of this product that is exact for a type's codes."""
        return cls

    @staticmethod
    def largest_of(layout: Blocks) -> int:
        return max(layout.zero, layout.largest_code - layout.zero)

    @staticmethod
    def correction(activations: Value, zero: int) -> Value:
        """The word to start from, so that the sum is as if `zero` had been taken from every code."""
        return activations.to(i32).sum() * -zero

    def add(self, codes: Value, word: Value) -> None:
        # Products of two bytes fit 16 bits, where even the oldest vector units multiply.
        a, b = codes.view(i16), word.broadcast(codes.lanes).view(i16)
        for products in (((a << 8) >> 8) * ((b << 8) >> 8), (a >> 8) * (b >> 8)):
            pairs = products.view(i32)
            self.accumulate(((pairs << 16) >> 16) + (pairs >> 16))

    def total(self) -> Value:
        assert self.sum is not None
        return self.sum

    def look_up(self, table: tuple[int, ...], indices: Value) -> Value:
        """Each byte's entry in a table of 16."""
        entries = [Value.constant(indices.builder, [entry], u8) for entry in table]
        if self.shuffles and indices.lanes >= 4 * self.lanes:
            tables = Value.constant(indices.builder, table * (indices.lanes // 16), u8)
            return self.native(_SHUFFLES[self.lanes], u8, tables, indices)
        for bit in (1, 2, 4, 8):
            pairs = zip(entries[::2], entries[1::2], strict=True)
            entries = [(indices & bit).equals(0).select(clear, set_) for clear, set_ in pairs]
        return entries[0]

    def accumulate(self, terms: Value) -> None:
        self.sum = terms if self.sum is None else self.sum + terms

    def native(self, name: str, result: Type, *operands: Value) -> Value:
        """Apply an instruction to each register's worth of the operands."""
        builder, lanes = operands[0].builder, self.lanes * 32 // result.bits
        pieces = zip(*(operand.split(self.lanes * 32 // operand.type.bits) for operand in operands), strict=True)
        results = [call(builder, name, result.llvm(lanes), *(part.ir for part in piece)) for piece in pieces]
        return Value.join([Value(builder, value, result, lanes) for value in results])


class VnniDot(Dot):
    shuffles = True
    takes_signed = False

    def instruction(self) -> str:
        return f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"

    def add(self, codes: Value, word: Value) -> None:
        start = Value.constant(codes.builder, [0], i32) if self.sum is None else self.sum
        operands = (start.broadcast(codes.lanes), codes.view(u8), word.broadcast(codes.lanes).view(i8))
        self.sum = self.native(self.instruction(), i32, *operands)


class NeonDot(VnniDot):
    takes_signed = True

    def instruction(self) -> str:
        return "llvm.aarch64.neon.sdot.v4i32.v16i8"


class Avx2Dot(Dot):
    """AVX2 multiplies into saturating 16-bit sums of two. Those are added up for as long as the total must fit."""

    takes_signed = False
    shuffles = True

    def __init__(self, lanes: int, largest: int, start: Value | None = None) -> None:
        super().__init__(lanes, largest, start)
        self.pairs: Value | None = None
        self.held = 0

    @classmethod
    def suited_to(cls, layout: Blocks) -> type[Dot]:
        if not _room(layout.largest_code):
            return Avx2WideDot
        return Avx2NarrowDot if _room(Dot.largest_of(layout)) >= layout.group // 4 else Avx2Dot

    @staticmethod
    def largest_of(layout: Blocks) -> int:
        return layout.largest_code

    def add(self, codes: Value, word: Value) -> None:
        pairs = self.native("llvm.x86.avx2.pmadd.ub.sw", i16, codes.view(u8), word.broadcast(codes.lanes).view(i8))
        self.pairs = pairs if self.pairs is None else self.pairs + pairs
        self.held += 1
        if self.held == _room(self.largest):
            self._widen()

    def total(self) -> Value:
        self._widen()
        return super().total()

    def _widen(self) -> None:
        if self.pairs is not None:
            self.accumulate(self.native("llvm.x86.avx2.pmadd.wd", i32, *self.pairs.align(1)))
        self.pairs, self.held = None, 0


def _room(largest: int) -> int:
    """How many sums of two products fit 16 bits."""
    return 32767 // (2 * 127 * largest)


class Avx2NarrowDot(Avx2Dot):
    """A whole group in 16 bits, its correction too. The additions wrap, so only the corrected total has to fit."""

    def __init__(self, lanes: int, largest: int, start: Value | None = None) -> None:
        super().__init__(lanes, largest)
        self.start = start

    largest_of = staticmethod(Dot.largest_of)

    @staticmethod
    def correction(activations: Value, zero: int) -> Value:
        pairs = activations.to(i16).view(i32)
        pairs = (pairs + (pairs >> 16)).to(i16)
        return (pairs.view(i32).reduce(lambda a, b: (a.view(i16) + b.view(i16)).view(i32)).view(i16) * -zero).view(i32)

    def add(self, codes: Value, word: Value) -> None:
        if self.start is not None and self.pairs is None:
            self.pairs = self.start.broadcast(codes.lanes).view(i16)
        super().add(codes, word)


class Avx2WideDot(Dot):
    """For codes that would saturate `Avx2Dot`. Codes and activations are both int16, two to a word."""

    shuffles = True

    def add(self, codes: Value, word: Value) -> None:
        operands = (codes.view(i16), word.broadcast(codes.lanes).view(i16))
        self.accumulate(self.native("llvm.x86.avx2.pmadd.wd", i32, *operands))


class _BfloatType(ir.Type):  # type: ignore[misc]
    """llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BfloatType)

    def __hash__(self) -> int:
        return hash(_BfloatType)


def add_bfloat_pairs(total: Value, a: Value, b: Value) -> Value:
    """`total`, plus in each lane the products of the two BF16 numbers in a's word with those in b's."""
    builder, pairs, sums = total.builder, ir.VectorType(_BfloatType(), 32), []
    for start, *words in zip(*(value.split(16) for value in (total, a, b)), strict=True):
        operands = (builder.bitcast(word.ir, pairs) for word in words)
        sums.append(start.like(call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", f32.llvm(16), start.ir, *operands)))
    return Value.join(sums)
