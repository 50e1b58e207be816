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
def _halves(value: int) -> str:
    return _both(int(np.float16(value).view(np.uint16)))


@triton.constexpr_function
def _and_or(source: str, mask: int, other: str) -> str:
    return f"lop3.b32 t, {source}, {_both(mask)}, {other}, 0xEA;"


@triton.constexpr_function
def _less(value: int) -> str:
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
def _byte_pair(first: str, second: str, byte: int) -> str:
    return f"prmt.b32 t, {first}, {second}, {0x0400 + 0x0101 * byte}; {_and_or('t', 0xFF, _halves(1024))}"


@triton.constexpr_function
def weights(form: Format, low_at: int, high_at: int) -> str:
    """Two weights, from their low words, high words, scales and offsets."""
    # With a smaller exponent, a byte's upper nibble needs no shift of its own.
    place = 0 if form.high or form.codebook else low_at % 8
    base = 1024 >> place
    lines = [f"shr.b32 t, $1, {low_at - place};", _and_or("t", (1 << form.low) - 1 << place, _halves(base))]
    if form.codebook:
        lines = [_entries(form, 0, "a"), _entries(form, 16, "b"), _byte_pair("a", "b", low_at // 4)]
    if form.high:
        lines.append(f"{'shr' if high_at > form.low else 'shl'}.b32 u, $2, {abs(high_at - form.low)};")
        lines.append(_and_or("u", (1 << form.high) - 1 << form.low, "t"))
    scaled = "mul.rn.f16x2 $0, t, $3;" if form.m < 0 else "fma.rn.f16x2 $0, t, $3, $4;"
    return _block(*lines, _less(base + form.zero), scaled)


@triton.constexpr_function
def factors(half: int, byte: int, zero: int) -> str:
    """Two rows' factors, from the words that hold their float16 numbers and the words that hold their bytes."""
    halves = f"prmt.b32 $0, $1, $2, {0x7632 if half else 0x5410};"
    if byte < 0:
        return halves
    return _block(_byte_pair("$3", "$4", byte), _less(1024 + zero), halves, "mul.rn.f16x2 $0, $0, t;")
