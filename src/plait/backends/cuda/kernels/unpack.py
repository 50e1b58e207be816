"""From the records of packing.py to floats, in registers."""

import triton
import triton.language as tl

from plait.backends.cuda import packing
from plait.backends.cuda.kernels import ptx
from plait.backends.cuda.kernels.common import compiled

PANEL = tl.constexpr(packing.PANEL)
SLICE = tl.constexpr(packing.SLICE)


@triton.jit
def _factor(
    header: tl.tensor, F: tl.constexpr, FIRST: tl.constexpr, OFFSET: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """[rows, 1]: column FIRST's d or, for its OFFSET, its m; times its scale or its min if there is one."""
    HALF: tl.constexpr = 2 * (FIRST // F.block) + (F.m if OFFSET else 0)
    START: tl.constexpr = F.mins if OFFSET else F.scales
    AT: tl.constexpr = 8 * START + FIRST // F.group * F.scale_bits
    ZERO: tl.constexpr = 0 if OFFSET else F.scale_zero
    TIMES: tl.constexpr = 1 if OFFSET else F.factor
    half = tl.load(header + HALF // 4 * PANEL)
    word = tl.load(header + AT // 32 * PANEL) if START >= 0 else half
    if compiled() and tl.float16 == TYPE:
        text: tl.constexpr = ptx.factors(HALF % 4, AT % 32 if START >= 0 else -1, F.scale_bits, ZERO, TIMES)
        factor = tl.inline_asm_elementwise(text, "=r,r,r,r,r", [half, word], tl.float16, True, 2)
    else:
        factor = (half >> HALF % 4 * 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        if START >= 0:
            factor *= ((word >> AT % 32 & (1 << F.scale_bits) - 1) - ZERO) * TIMES
    return factor.to(TYPE)[:, None]


@triton.jit
def _byte(header: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    return tl.load(header + BYTE // 4 * PANEL) >> BYTE % 4 * 8 & 0xFF


@triton.jit
def _small_float(header: tl.tensor, BYTE: tl.constexpr, TIMES: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """[rows, 1]: TIMES the header's E4M3 number. Read as a float16's upper bits, it is 256 times too small."""
    small = (_byte(header, BYTE) << 7).to(tl.int16).to(tl.float16, bitcast=True)
    return (small * (256 * TIMES)).to(TYPE)[:, None]


@triton.jit
def _power(header: tl.tensor, BYTE: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """[rows, 1]: 2 ** (e - 128), for the header's byte e."""
    e = _byte(header, BYTE)
    return tl.where(e < 2, 1 << 21 << e, e - 1 << 23).to(tl.float32, bitcast=True).to(TYPE)[:, None]


@triton.jit
def _entries(indices: tl.tensor, F: tl.constexpr) -> tl.tensor:
    low = tl.full(indices.shape, ptx.codebook_bytes(F, 0, 8), tl.uint64)
    words = tl.where(indices < 8, low, tl.full(indices.shape, ptx.codebook_bytes(F, 8, 8), tl.uint64))
    return (words >> (indices % 8 * 8).to(tl.uint64) & 0xFF).to(tl.int16)


@triton.jit
def _slice(words: tl.tensor, header: tl.tensor, F: tl.constexpr, FIRST: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """[rows, SLICE]: the weights from column FIRST of a chunk."""
    LOW: tl.constexpr = FIRST // SLICE * F.low
    # A third bit is placed by `packing._by_nibble`.
    PLACE: tl.constexpr = LOW % 16 // 4 * 4 + LOW // 16 * 2 + LOW % 4 // 2 if F.low == 2 else FIRST // SLICE * F.high
    HIGH: tl.constexpr = F.chunk // SLICE * F.low + PLACE
    low = tl.load(words + LOW // 16 * PANEL * SLICE)
    if F.signs >= 0:
        signs = tl.load(header + F.signs // 4 * PANEL) >> F.signs % 4 * 8
        halves = tl.join(signs, signs >> 2).to(tl.int16)[:, :, None]
        high = halves.broadcast_to(low.shape[0], 2, SLICE // 2).reshape(low.shape)
    else:
        high = tl.load(words + HIGH // 16 * PANEL * SLICE) if F.high else low
    if F.exponent:
        scale = _power(header, FIRST // F.block, TYPE)
    elif F.float_scales:
        scale = _small_float(header, F.scales + FIRST // F.group, F.factor, TYPE)
    else:
        scale = _factor(header, F, FIRST, False, TYPE)
    offset = _factor(header, F, FIRST, True, TYPE) if F.m >= 0 else scale
    if compiled() and tl.float16 == TYPE:
        text: tl.constexpr = ptx.weights(F, LOW % 16, HIGH % 16)
        weights = tl.inline_asm_elementwise(text, "=r,r,r,r,r", [low, high, scale, offset], tl.float16, True, 2)
    else:
        codes = low >> LOW % 16 & (1 << F.low) - 1
        if F.high or F.signs >= 0:
            codes |= (high >> HIGH % 16 & (1 << (F.high if F.high else 1)) - 1) << F.low
        if len(F.codebook):
            codes = _entries(codes, F)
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
