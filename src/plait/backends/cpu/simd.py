"""Numbers, vectors and pointers whose operators emit LLVM instructions.

A vector may have any number of lanes: LLVM cuts it into the machine's registers. Scalars and Python numbers are
broadcast. Nothing here is marked fast-math, so floats are combined exactly as written.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal

from llvmlite import ir


@dataclass(frozen=True)
class Type:
    kind: Literal["float", "signed", "unsigned"]
    bits: int

    def llvm(self, lanes: int = 1) -> Any:
        return _llvm_type(self.kind == "float", self.bits, lanes)


# llvmlite spells each type and constant once for each object, so sharing them takes half the time off a trace.
@cache
def _llvm_type(floating: bool, bits: int, lanes: int) -> Any:
    scalar = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}[bits]() if floating else ir.IntType(bits)
    return scalar if lanes == 1 else ir.VectorType(scalar, lanes)


@lru_cache(4096)
def _llvm_constant(floating: bool, bits: int, numbers: tuple[Any, ...]) -> Any:
    """Floats are given in hexadecimal, which tells 0.0 from -0.0."""
    items = list(map(float.fromhex if floating else operator.index, numbers))
    return _llvm_type(floating, bits, len(items))(items if len(items) > 1 else items[0])


f16, f32, f64 = (Type("float", bits) for bits in (16, 32, 64))
i8, i16, i32, i64 = (Type("signed", bits) for bits in (8, 16, 32, 64))
boolean, u8, u16, u32 = (Type("unsigned", bits) for bits in (1, 8, 16, 32))


def _arithmetic(floats: str, signed: str, unsigned: str = "", swap: bool = False) -> Callable[..., "Value"]:
    def emit(self: "Value", other: "Operand") -> "Value":
        a, b = reversed(self.align(other)) if swap else self.align(other)
        name = {"float": floats, "signed": signed, "unsigned": unsigned or signed}[a.type.kind]
        return a.like(getattr(a.builder, name)(a.ir, b.ir))

    return emit


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def emit(self: "Value", other: "Operand") -> "Value":
        a, b = self.align(other)
        name = {"float": "fcmp_ordered", "signed": "icmp_signed", "unsigned": "icmp_unsigned"}[a.type.kind]
        return Value(a.builder, getattr(a.builder, name)(symbol, a.ir, b.ir), boolean, a.lanes)

    return emit


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic on raw LLVM values."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


class Value:
    """A scalar (one lane) or a vector. Integer `//` and `%` round towards zero."""

    def __init__(self, builder: Any, value: Any, type: Type, lanes: int = 1) -> None:
        self.builder, self._ir, self.type, self.lanes = builder, value, type, lanes

    @property
    def ir(self) -> Any:
        return self._ir

    @staticmethod
    def constant(builder: Any, numbers: Sequence[float], type: Type) -> "Value":
        floating = type.kind == "float"
        items = tuple(map(float.hex, map(float, numbers)) if floating else numbers)
        return Value(builder, _llvm_constant(floating, type.bits, items), type, len(items))

    def like(self, value: Any) -> "Value":
        return Value(self.builder, value, self.type, self.lanes)

    def align(self, *others: "Operand") -> list["Value"]:
        """This value and the others, all of its type and with the same lanes."""
        lanes = max(value.lanes for value in (self, *others) if isinstance(value, Value))
        values = [v if isinstance(v, Value) else Value.constant(self.builder, [v] * lanes, self.type) for v in others]
        assert all(value.type == self.type for value in values), "convert with .to() first"
        return [value.broadcast(lanes) for value in (self, *values)]

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __floordiv__, __mod__ = _arithmetic("", "sdiv", "udiv"), _arithmetic("", "srem", "urem")
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("this is not known until the kernel runs: use Kernel.when or Value.select")

    def __neg__(self) -> "Value":
        return self.like(self.builder.fneg(self.ir)) if self.type.kind == "float" else 0 - self

    def __abs__(self) -> "Value":
        return self.math("fabs") if self.type.kind == "float" else self.max(-self)

    def math(self, name: str, *others: "Operand") -> "Value":
        """One of LLVM's element-wise float functions, such as sqrt or copysign."""
        values = self.align(*others)
        lanes = values[0].lanes
        suffix = (f"v{lanes}" if lanes > 1 else "") + f"f{self.type.bits}"
        return values[0].like(
            call(self.builder, f"llvm.{name}.{suffix}", self.type.llvm(lanes), *(value.ir for value in values))
        )

    def select(self, yes: "Value", no: "Operand") -> "Value":
        """`yes` in the lanes where this is true, and `no` elsewhere."""
        yes, no = yes.broadcast(max(self.lanes, yes.lanes)).align(no)
        return yes.like(self.builder.select(self.ir, yes.ir, no.ir))

    def max(self, other: "Operand") -> "Value":
        """The greater; `other` if either is NaN."""
        return (self > other).select(self, other)

    def min(self, other: "Operand") -> "Value":
        return (self < other).select(self, other)

    def to(self, type: Type) -> "Value":
        """Convert each lane's number. Floats become integers by truncation."""
        source = self.type
        if source.kind == "float":
            name = "fptosi" if type.kind != "float" else "fpext" if type.bits > source.bits else "fptrunc"
        elif type.kind == "float":
            name = "sitofp" if source.kind == "signed" else "uitofp"
        else:
            name = "trunc" if type.bits < source.bits else "sext" if source.kind == "signed" else "zext"
        return Value(self.builder, getattr(self.builder, name)(self.ir, type.llvm(self.lanes)), type, self.lanes)

    def view(self, type: Type) -> "Value":
        """The same bits as another type."""
        lanes = self.lanes * self.type.bits // type.bits
        return Value(self.builder, self.builder.bitcast(self.ir, type.llvm(lanes)), type, lanes)

    def broadcast(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"{self.lanes} lanes meet {lanes}"
        first = self.builder.insert_element(self.type.llvm(lanes)(ir.Undefined), self.ir, i32.llvm()(0))
        return Value(self.builder, first, self.type, lanes).shuffle([0] * lanes)

    def shuffle(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by `other`."""
        picks = list(lanes)
        mask = Value.constant(self.builder, picks, i32).ir
        if len(picks) == 1:
            return Value(self.builder, self.builder.extract_element(self.ir, mask), self.type)
        shuffled = self.builder.shuffle_vector(self.ir, (self if other is None else other).ir, mask)
        return Value(self.builder, shuffled, self.type, len(picks))

    def __getitem__(self, lanes: int | slice) -> "Value":
        if self.lanes == 1:
            return self
        return self.shuffle(range(self.lanes)[lanes] if isinstance(lanes, slice) else [lanes])

    def split(self, lanes: int) -> list["Value"]:
        return [self[start : start + lanes] for start in range(0, self.lanes, lanes)]

    @staticmethod
    def join(parts: Sequence["Value"]) -> "Value":
        """The reverse of `split`, for a power of two of parts."""
        if len(parts) == 1:
            return parts[0]
        if parts[0].lanes == 1:
            vector = parts[0].broadcast(len(parts))
            for lane, part in enumerate(parts):
                vector = vector.like(vector.builder.insert_element(vector.ir, part.ir, i32.llvm()(lane)))
            return vector
        low, high = Value.join(parts[: len(parts) // 2]), Value.join(parts[len(parts) // 2 :])
        return low.shuffle(range(2 * low.lanes), high)

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Fold the lanes to one, in a fixed tree."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        folded = combine(self[:half], self[half : 2 * half]).reduce(combine)
        return combine(folded, self[self.lanes - 1]) if self.lanes % 2 else folded

    def sum(self) -> "Value":
        return self.reduce(Value.__add__)


Operand = Value | int | float
Index = Value | int


class Variable(Value):
    """A value that loops and branches may change, with `set` or `+=`. Each use reads it afresh."""

    def __init__(self, home: "Pointer", lanes: int) -> None:
        super().__init__(home.builder, home.ir, home.type, lanes)

    @property
    def ir(self) -> Any:
        return self.builder.load(self._ir, typ=self.type.llvm(self.lanes))

    def set(self, value: Operand) -> None:
        self.builder.store(self.align(value)[1].ir, self._ir)

    def __iadd__(self, other: Operand) -> "Variable":  # type: ignore[misc]
        self.set(self + other)
        return self


class Pointer:
    """An address. Offsets count elements of `type`. Nothing is bounds-checked, and nothing need be aligned."""

    def __init__(self, builder: Any, address: Any, type: Type) -> None:
        self.builder, self.ir, self.type = builder, address, type

    @staticmethod
    def at(address: Value, type: Type) -> "Pointer":
        return Pointer(address.builder, address.builder.inttoptr(address.ir, ir.PointerType()), type)

    @staticmethod
    def either(condition: Value, yes: "Pointer", no: "Pointer") -> "Pointer":
        return Pointer(yes.builder, yes.builder.select(condition.ir, yes.ir, no.ir), yes.type)

    def view(self, type: Type) -> "Pointer":
        return Pointer(self.builder, self.ir, type)

    def __add__(self, offset: Index) -> "Pointer":
        count = offset.to(i64).ir if isinstance(offset, Value) else i64.llvm()(offset)
        address = self.builder.gep(self.ir, [count], source_etype=self.type.llvm())
        address.type = ir.PointerType()
        return Pointer(self.builder, address, self.type)

    def load(self, offset: Index, lanes: int) -> Value:
        loaded = self.builder.load((self + offset).ir, typ=self.type.llvm(lanes), align=1)
        return Value(self.builder, loaded, self.type, lanes)

    def __getitem__(self, offset: Index) -> Value:
        return self.load(offset, 1)

    def __setitem__(self, offset: Index, value: Operand) -> None:
        """Store a scalar, or all of a vector's lanes from `offset` on."""
        stored = value if isinstance(value, Value) else Value.constant(self.builder, [value], self.type)
        assert stored.type == self.type, "convert with .to() first"
        self.builder.store(stored.ir, (self + offset).ir, align=1)

    def prefetch(self, offset: Index = 0) -> None:
        """A hint that is safe at any address."""
        read, keep, data = (i32.llvm()(flag) for flag in (0, 3, 1))
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), (self + offset).ir, read, keep, data)

    def atomic_load(self) -> Value:
        size = self.type.bits // 8
        loaded = self.builder.load_atomic(self.ir, "seq_cst", size, typ=self.type.llvm())
        return Value(self.builder, loaded, self.type)

    def atomic_add(self, amount: Index) -> None:
        count = amount.ir if isinstance(amount, Value) else self.type.llvm()(amount)
        self.builder.atomic_rmw("add", self.ir, count, "seq_cst")

    def atomic_replace(self, expected: Value, value: Value) -> Value:
        """Store `value` if `expected` is still there, and say whether it was."""
        result = self.builder.cmpxchg(self.ir, expected.ir, value.ir, "seq_cst")
        return Value(self.builder, self.builder.extract_value(result, 1), boolean)
