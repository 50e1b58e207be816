"""From the records of packing.py to floats, in registers."""

import numpy as np
import triton
import triton.language as tl

from plait.backends.cuda import packing
from plait.backends.cuda.kernels.common import compiled

PANEL = tl.constexpr(packing.PANEL)
SLICE = tl.constexpr(packing.SLICE)


@triton.constexpr_function
def _pair_assembly(form: packing.Format, low_at: int, high_at: int) -> str:
    """PTX for two weights at once, from their low words, high words, scales and offsets.

    Converting integers is slow, so the codes are dropped into the mantissa of a float16 whose last place is worth 1.
    """

    def both(bits: int) -> str:
        return hex(bits * 0x10001)

    def half(value: int) -> str:
        return both(int(np.float16(value).view(np.uint16)))

    # With a smaller exponent, a byte's upper nibble needs no shift of its own.
    place = 0 if form.high else low_at % 8
    base = 1024 >> place
    and_or = "lop3.b32 t, {}, {}, {}, 0xEA;"
    lines = [f"shr.b32 t, $1, {low_at - place};", and_or.format("t", both((1 << form.low) - 1 << place), half(base))]
    if form.high:
        lines.append(f"{'shr' if high_at > form.low else 'shl'}.b32 u, $2, {abs(high_at - form.low)};")
        lines.append(and_or.format("u", both((1 << form.high) - 1 << form.low), "t"))
    lines += [f"mov.b32 u, {half(base + form.zero)};", "sub.rn.f16x2 t, t, u;"]
    lines.append("mul.rn.f16x2 $0, t, $3;" if form.m < 0 else "fma.rn.f16x2 $0, t, $3, $4;")
    return f"{{ .reg .b32 t, u; {' '.join(lines)} }}"


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _factor(
    header: tl.tensor, HALF: tl.constexpr, BYTE: tl.constexpr, ZERO: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """[rows, 1]: the header's float16 at HALF, times its byte at BYTE if there is one."""
    factor = _half(tl.load(header + HALF // 4 * PANEL) >> HALF % 4 * 8).to(TYPE)
    if BYTE >= 0:
        # Under the top byte 0x64, a byte is the float16 of itself plus 1024. One instruction can put it there.
        word = tl.load(header + BYTE // 4 * PANEL)
        if compiled():
            bits = tl.inline_asm_elementwise(
                "prmt.b32 $0, $1, 0x64, $2;", "=r,r,r", [word, 0x40 + BYTE % 4], tl.int32, True, 1
            )
        else:
            bits = word >> BYTE % 4 * 8 & 0xFF | 0x6400
        factor *= (_half(bits) - (1024 + ZERO)).to(TYPE)
    return factor[:, None]


@triton.jit
def _slice(words: tl.tensor, header: tl.tensor, F: tl.constexpr, FIRST: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """[rows, SLICE]: the weights from column FIRST of a chunk."""
    LOW: tl.constexpr = FIRST // SLICE * F.low
    HIGH: tl.constexpr = F.chunk // SLICE * F.low + FIRST // SLICE * F.high
    BLOCK: tl.constexpr = 2 * (FIRST // F.block)
    GROUP: tl.constexpr = FIRST // F.group
    low = tl.load(words + LOW // 16 * PANEL * SLICE)
    high = tl.load(words + HIGH // 16 * PANEL * SLICE) if F.high else low
    scale = _factor(header, BLOCK, F.scales + GROUP if F.scales >= 0 else -1, F.scale_zero, TYPE)
    offset = _factor(header, F.m + BLOCK, F.mins + GROUP if F.mins >= 0 else -1, 0, TYPE) if F.m >= 0 else scale
    if compiled() and tl.float16 == TYPE:
        text: tl.constexpr = _pair_assembly(F, LOW % 16, HIGH % 16)
        weights = tl.inline_asm_elementwise(text, "=r,r,r,r,r", [low, high, scale, offset], tl.float16, True, 2)
    else:
        codes = low >> LOW % 16 & (1 << F.low) - 1
        if F.high:
            codes |= (high >> HIGH % 16 & (1 << F.high) - 1) << F.low
        weights = (codes - F.zero).to(tl.float32) * scale
        if F.m >= 0:
            weights += offset
    return weights.to(TYPE)


@triton.jit
def _columns(
    words: tl.tensor, header: tl.tensor, F: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    if COUNT == SLICE:
        weights = _slice(words, header, F, FIRST, TYPE)
    else:
        left = _columns(words, header, F, FIRST, COUNT // 2, TYPE)
        right = _columns(words, header, F, FIRST + COUNT // 2, COUNT // 2, TYPE)
        # This only renames registers.
        weights = tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], COUNT)
    return weights


@triton.jit
def unpack(
    matrix: tl.tensor, F: tl.constexpr, CHUNKS: tl.constexpr, rows: tl.tensor, chunk: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    """[rows, F.chunk]: a chunk of some of a matrix's rows. `chunk` is one number, or one for each row."""
    panel = (rows // PANEL).to(tl.int64) * CHUNKS
    matrix += chunk * F.record
    if F.low:
        words = (matrix + (panel * F.record + rows % PANEL * SLICE))[:, None] + tl.arange(0, SLICE)
        headers = (matrix + PANEL * F.chunk * (F.low + F.high) // 16).to(tl.pointer_type(tl.int32))
        weights = _columns(words, headers + (panel * (F.record // 2) + rows % PANEL), F, 0, F.chunk, TYPE)
    else:
        starts = matrix + (panel * F.record + rows % PANEL * F.chunk)
        weights = tl.load(starts[:, None] + tl.arange(0, F.chunk)).to(TYPE)
    return weights
