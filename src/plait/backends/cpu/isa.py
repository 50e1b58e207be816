"""Instruction sets. Each gives a vector width, tile shapes and an integer dot product; the kernels are shared."""

import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from plait.backends.cpu.simd import Type, Value, call, i8, i16, i32, u8
from plait.errors import UnsupportedError


class Dot:
    """An exact running sum, in each 32-bit lane, of four weight codes times four signed activation bytes.

    This is the portable form. `largest` bounds the codes, or is None if they are signed bytes.
    """

    takes_signed = True

    def __init__(self, lanes: int, largest: int | None) -> None:
        self.lanes, self.largest = lanes, largest
        self.sum: Value | None = None

    def add(self, codes: Value, quad: Value) -> None:
        # Products of two bytes fit 16 bits, where even the oldest vector units multiply.
        a, b = codes.view(i16), quad.broadcast(codes.lanes).view(i16)
        for products in (((a << 8) >> 8) * ((b << 8) >> 8), (a >> 8) * (b >> 8)):
            pairs = products.view(i32)
            self.accumulate(((pairs << 16) >> 16) + (pairs >> 16))

    def total(self) -> Value:
        assert self.sum is not None
        return self.sum

    def accumulate(self, terms: Value) -> None:
        self.sum = terms if self.sum is None else self.sum + terms

    def native(self, name: str, result: Type, *operands: Value) -> Value:
        """Apply an instruction to each register's worth of the operands."""
        builder, lanes = operands[0].builder, self.lanes * 32 // result.bits
        pieces = zip(*(operand.split(self.lanes * 32 // operand.type.bits) for operand in operands), strict=True)
        results = [call(builder, name, result.llvm(lanes), *(part.ir for part in piece)) for piece in pieces]
        return Value.join([Value(builder, value, result, lanes) for value in results])


class VnniDot(Dot):
    takes_signed = False

    def instruction(self) -> str:
        return f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"

    def add(self, codes: Value, quad: Value) -> None:
        start = Value.constant(codes.builder, [0] * codes.lanes, i32) if self.sum is None else self.sum
        self.sum = self.native(self.instruction(), i32, start, codes.view(u8), quad.broadcast(codes.lanes).view(i8))


class NeonDot(VnniDot):
    takes_signed = True

    def instruction(self) -> str:
        return "llvm.aarch64.neon.sdot.v4i32.v16i8"


class Avx2Dot(Dot):
    """AVX2 multiplies into 16-bit sums of two. Those are added up for as long as they cannot overflow."""

    def __init__(self, lanes: int, largest: int | None) -> None:
        super().__init__(lanes, largest)
        self.room = 32767 // (2 * 127 * (largest or 128))
        self.pairs: Value | None = None
        self.held = 0

    def add(self, codes: Value, quad: Value) -> None:
        weights, activations = codes.view(i8), quad.broadcast(codes.lanes).view(i8)
        if self.largest is None:
            # The instruction's first operand is unsigned, so the weights hand their signs to the activations.
            weights, activations = abs(weights), self.native("llvm.x86.avx2.psign.b", i8, activations, weights)
        pairs = self.native("llvm.x86.avx2.pmadd.ub.sw", i16, weights, activations)
        self.pairs = pairs if self.pairs is None else self.pairs + pairs
        self.held += 1
        if self.held == self.room:
            self._widen()

    def total(self) -> Value:
        self._widen()
        return super().total()

    def _widen(self) -> None:
        if self.pairs is not None:
            self.accumulate(self.native("llvm.x86.avx2.pmadd.wd", i32, *self.pairs.align(1)))
        self.pairs, self.held = None, 0


@dataclass(frozen=True)
class Isa:
    name: str
    machine: str  # how a target triple starts
    features: tuple[str, ...]
    dot: type[Dot]
    lanes: int  # 32-bit lanes in a register
    panel: int  # weight rows in a tile
    integer_rows: int  # activation rows in a tile, for quantized weights
    float_rows: int  # and for float weights
    queries: int  # queries in an attention tile, which is a page of keys wide

    @property
    def fused(self) -> bool:
        """Whether there are instructions for multiply-add and for float16 conversion."""
        return bool(self.features)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
# Best first.
ISAS = (
    Isa("avx512-vnni", "x86_64", _AVX512, VnniDot, 16, 32, 6, 8, 8),
    Isa("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), VnniDot, 8, 16, 5, 6, 3),
    Isa("avx2", "x86_64", _AVX2, Avx2Dot, 8, 16, 4, 6, 3),
    Isa("neon", "aarch64", ("neon", "dotprod"), NeonDot, 4, 16, 3, 6, 3),
    Isa("portable", "", (), Dot, 4, 8, 2, 4, 1),
)


def host_machine() -> str:
    return str(llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64"))


def host_features() -> frozenset[str]:
    if "aarch64" in host_machine() and "apple" in llvm.get_process_triple():
        # LLVM reports nothing on Apple's processors, which all have these.
        return frozenset(("neon", "dotprod"))
    try:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    except RuntimeError:
        return frozenset()


def available() -> list[Isa]:
    """The sets that this processor runs, best first."""
    features = host_features()
    return [isa for isa in ISAS if features.issuperset(isa.features)]


def choose(name: str | None = None) -> Isa:
    """The set with this name, or the one in PLAIT_ISA, or the best."""
    name = name or os.environ.get("PLAIT_ISA")
    choices = available()
    for isa in choices:
        if not name or isa.name == name.strip().lower():
            return isa
    names = ", ".join(isa.name for isa in choices)
    raise UnsupportedError(f"this processor has no instruction set named {name!r}; it runs {names}")
