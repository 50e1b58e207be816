"""Kernels are Python functions that run once, to emit machine code.

    def double(k: Kernel, x: Row, out: Row, *, width: int) -> None:
        for column, lanes in k.chunks(width):
            out[column] = x.load(column, lanes) * 2

Positional parameters are given when the kernel runs, and their annotations say how. Keyword parameters are fixed
when it is compiled. Python's own `for` and `if` act at compile time, so they unroll and specialise; `k.range` and
`k.when` become loops and branches.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

from llvmlite import ir

from plait.backends.cpu.isa import Isa
from plait.backends.cpu.simd import Index, Operand, Pointer, Type, Value, Variable, f32, f64, i32, i64, u8

# The lanes that row kernels work in. It is the same on every machine, since it fixes the order of their sums.
LANES = 32


def _row(k: "Kernel", slot: Pointer) -> Pointer:
    return Pointer.at(slot[0] + k.item * slot[1] + k.thread * slot[2], f32)


Int = Annotated[Value, lambda k, slot: slot[0]]
Float = Annotated[Value, lambda k, slot: slot[0].view(f64).to(f32)]
Bytes = Annotated[Pointer, lambda k, slot: Pointer.at(slot[0], u8)]
Ints = Annotated[Pointer, lambda k, slot: Pointer.at(slot[0], i32)]
Words = Annotated[Pointer, lambda k, slot: Pointer.at(slot[0], i64)]
Floats = Annotated[Pointer, lambda k, slot: Pointer.at(slot[0], f32)]
# A `Counter`'s register itself, for the kernel to write.
Tally = Annotated[Pointer, lambda k, slot: slot]
# This item's, or this thread's, part of a buffer. Three registers give its address and the two strides.
Row = Annotated[Pointer, _row]

KernelFunction = Callable[..., None]
SIGNATURE = ir.FunctionType(ir.VoidType(), [ir.PointerType(), ir.PointerType(), i64.llvm(), i64.llvm()])


class Kernel:
    """A native `void(arguments, registers, item, thread)` being written. Argument i is `registers[arguments[i]]`."""

    def __init__(self, name: str, isa: Isa) -> None:
        self.isa = isa
        self.module = ir.Module(name)
        self._tables: dict[tuple[tuple[int, ...], Type], Pointer] = {}
        function = ir.Function(self.module, SIGNATURE, name)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        self._slots = ir.IRBuilder(self.builder.block)
        self._slots.position_before(self.builder.branch(body))
        self.builder.position_at_end(body)
        self.arguments, self.registers = (Pointer(self.builder, address, i64) for address in function.args[:2])
        self.item, self.thread = (Value(self.builder, number, i64) for number in function.args[2:])

    def constant(self, number: float, type: Type = i64, lanes: int = 1) -> Value:
        return Value.constant(self.builder, [number] * lanes, type)

    def lane_numbers(self, lanes: int) -> Value:
        return Value.constant(self.builder, range(lanes), i32)

    def table(self, numbers: Sequence[int], type: Type) -> Pointer:
        """Constants in memory, stored once however often they are asked for."""
        key = (tuple(numbers), type)
        if key not in self._tables:
            stored = ir.GlobalVariable(self.module, ir.ArrayType(type.llvm(), len(numbers)), f"t{len(self._tables)}")
            stored.initializer, stored.global_constant = stored.value_type(list(numbers)), True
            stored.linkage, stored.type = "private", ir.PointerType()
            self._tables[key] = Pointer(self.builder, stored, type)
        return self._tables[key]

    def room(self, type: Type, count: int) -> Pointer:
        """Space on the stack, at most a few kilobytes."""
        slot = self._slots.alloca(type.llvm(count))
        slot.type, slot.align = ir.PointerType(), min(64, 1 << (count * type.bits // 8).bit_length())
        return Pointer(self.builder, slot, type)

    def variable(self, initial: Index) -> Variable:
        value = initial if isinstance(initial, Value) else self.constant(initial)
        variable = Variable(self.room(value.type, value.lanes), value.lanes)
        variable.set(value)
        return variable

    def zeros(self, lanes: int) -> Variable:
        return self.variable(self.constant(0, f32, lanes))

    def fma(self, a: Value, b: Operand, c: Operand) -> Value:
        """a * b + c, rounded once where the machine can."""
        return a.math("fma", b, c) if self.isa.fused else a * b + c

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop."""
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
        """Like Python's, with a positive step."""
        counter, end = (self.variable(0), start) if stop is None else (self.variable(start), stop)
        with self.repeat(lambda: counter < end):
            yield counter.like(counter.ir)
            counter += step

    def chunks(self, width: int, lanes: int = LANES) -> Iterator[tuple[Index, int]]:
        """(start, lanes) for the vectors that cover a fixed width: a loop over whole ones, then a shorter one."""
        whole = width - width % lanes
        if whole:
            for start in self.range(0, whole, lanes):
                yield start, lanes
        if width > whole:
            yield whole, width - whole

    def tiles(self, count: Value, size: int) -> Iterator[tuple[Value, int]]:
        """(start, size) for the tiles that cover a run-time count. The body is compiled once for each size."""
        rest = count % size
        for start in self.range(0, count - rest, size):
            yield start, size
        for smaller in range(1, size):
            with self.when(rest.equals(smaller)):
                yield count - rest, smaller

    def call(self, address: Value, *arguments: Value | Pointer) -> None:
        """Call a native function, ignoring any result."""
        values = [argument.ir for argument in arguments]
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        self.builder.call(self.builder.inttoptr(address.ir, signature.as_pointer()), values)


def trace(function: KernelFunction, settings: Mapping[str, Any], name: str, isa: Isa) -> str:
    """The LLVM IR of one specialisation of a kernel."""
    k = Kernel(name, isa)
    _, *parameters = (p for p in inspect.signature(function).parameters.values() if p.kind != p.KEYWORD_ONLY)
    arguments = [p.annotation.__metadata__[0](k, k.registers + k.arguments[i]) for i, p in enumerate(parameters)]
    function(k, *arguments, **settings)
    k.builder.ret_void()
    return str(k.module)
