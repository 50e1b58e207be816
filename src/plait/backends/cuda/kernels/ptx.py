"""The few instructions that unpack two float16 numbers at once, as text. Each register holds a pair.

Converting integers is slow, so they are dropped into the mantissa of a float16 whose last place is worth 1.
"""

import numpy as np
import triton

from plait.backends.cuda.packing import Format


@triton.constexpr_function
def _both(bits: int) -> str:
    return hex(bits * 0x10001)


@triton.constexpr_function
def _halves(value: float) -> str:
    return _both(int(np.float16(value).view(np.uint16)))


@triton.constexpr_function
def _and_or(source: str, mask: int, other: str) -> str:
    return f"lop3.b32 t, {source}, {_both(mask)}, {other}, 0xEA;"


@triton.constexpr_function
def _less(value: float) -> str:
    return f"mov.b32 u, {_halves(value)}; sub.rn.f16x2 t, t, u;"


@triton.constexpr_function
def _block(*lines: str) -> str:
    return f"{{ .reg .b32 t, u, a, b; {' '.join(lines)} }}"


@triton.constexpr_function
def codebook_bytes(form: Format, first: int, count: int) -> int:
    return int.from_bytes(bytes(form.codebook[first : first + count]), "little")


@triton.constexpr_function
def _entries(form: Format, shift: int, target: str) -> str:
    """The entries for all four indices in half a word, as bytes. The assembler shares this among their slices."""
    tables = [hex(codebook_bytes(form, first, 4)) for first in range(0, 16, 4)]
    return (
        f"shr.b32 u, $1, {shift}; and.b32 t, u, 0x7777; "
        f"prmt.b32 {target}, {tables[0]}, {tables[1]}, t; prmt.b32 t, {tables[2]}, {tables[3]}, t; "
        f"shr.b32 u, u, 1; lop3.b32 u, u, 0x4444, 0x3210, 0xEA; prmt.b32 {target}, {target}, t, u;"
    )


@triton.constexpr_function
def _moved(source: str, start: int, end: int) -> str:
    return f"{'shr' if start > end else 'shl'}.b32 u, {source}, {abs(start - end)};"


@triton.constexpr_function
def _few_entries(form: Format, low_at: int, high_at: int) -> str:
    """As `_entries`, for indices of three bits and for both halves of the words."""
    table = f"{hex(codebook_bytes(form, 0, 4))}, {hex(codebook_bytes(form, 4, 4))}"
    return (
        f"shr.b32 t, $1, {low_at % 4}; and.b32 t, t, {_both(0x3333)}; "
        f"{_moved('$2', high_at % 4, 2)} {_and_or('u', 0x4444, 't')} "
        f"prmt.b32 a, {table}, t; shr.b32 t, t, 16; prmt.b32 b, {table}, t;"
    )


@triton.constexpr_function
def _byte_pair(first: str, second: str, byte: int, mask: int = 0xFF, base: int = 1024) -> str:
    return f"prmt.b32 t, {first}, {second}, {0x0400 + 0x0101 * byte}; {_and_or('t', mask, _halves(base))}"


@triton.constexpr_function
def weights(form: Format, low_at: int, high_at: int) -> str:
    """Two weights, from their low words, high words, scales and offsets."""
    # With a smaller exponent, a byte's upper bits need no shift of their own.
    place = 0 if form.high or form.codebook else low_at % 8
    base = 1024 >> place
    lines = [f"shr.b32 t, $1, {low_at - place};", _and_or("t", (1 << form.low) - 1 << place, _halves(base))]
    if form.codebook:
        few = len(form.codebook) == 8
        lines = [_few_entries(form, low_at, high_at)] if few else [_entries(form, 0, "a"), _entries(form, 16, "b")]
        lines.append(_byte_pair("a", "b", low_at // 4))
    elif form.high:
        lines.append(_moved("$2", high_at, form.low))
        lines.append(_and_or("u", (1 << form.high) - 1 << form.low, "t"))
    scaled = "mul.rn.f16x2 $0, t, $3;" if form.m < 0 else "fma.rn.f16x2 $0, t, $3, $4;"
    return _block(*lines, _less(base + form.zero), scaled)


@triton.constexpr_function
def factors(half: int, at: int, bits: int, zero: float, factor: float) -> str:
    """Two rows' factors, from the words that hold their float16 numbers and the words that hold their integers."""
    halves = f"prmt.b32 $0, $1, $2, {0x7632 if half else 0x5410};"
    if at < 0:
        return halves
    base = 1024 >> at % 8
    integer = _byte_pair("$3", "$4", at // 8, (1 << bits) - 1 << at % 8, base)
    # A type's factor is a power of two. Here it is exact, while on the float16 number it could underflow.
    scaled = f"mov.b32 a, {_halves(factor)}; mov.b32 u, {_halves(-factor * (base + zero))}; fma.rn.f16x2 t, t, a, u;"
    return _block(integer, _less(base + zero) if factor == 1 else scaled, halves, "mul.rn.f16x2 $0, $0, t;")
