"""The order in which a GPU keeps a matrix's bits, derived from the descriptions in quant/layouts.py.

A matrix is [panels, chunks] records, each of `PANEL` rows by `Format.chunk` columns. A float record is just that.
A quantized record holds the integers and float16 numbers that blocks.py reads from the file:

- Tiles of int16, [PANEL, 16], first for the codes' low bits and then for their high bits. A tile's lowest bits are
  for 16 consecutive columns, its next bits for the next 16, and so on. So a shift and a mask give a tensor core's
  operand, with no shuffling between threads. Only a third bit is out of order: see `_by_nibble`.
- Each row's header, as int32 [words, PANEL]: every block's d, every block's m, any shared signs, then a byte or a
  nibble for each scale and min.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch.nn.functional import pad

from plait.backends.cuda import blocks as reading
from plait.errors import UnsupportedError
from plait.quant.layouts import BF16, F16, F32, FLOATS, Blocks, Layout

PANEL = 64
SLICE = 16
# The low and the high bits of a code of each size.
_SPLITS = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}


@dataclass(frozen=True)
class Format:
    """A weight type as kernels see it. A float type has no `low` bits. Header fields are byte offsets, or -1."""

    chunk: int
    record: int  # in elements: floats, or int16
    low: int = 0
    high: int = 0
    zero: int = 0
    block: int = 0
    group: int = 0
    m: int = -1
    scales: int = -1
    scale_zero: float = 0
    mins: int = -1
    codebook: tuple[int, ...] = ()
    exponent: bool = False
    float_scales: bool = False
    scale_bits: int = 8  # of each scale and min
    factor: float = 1
    signs: int = -1


def operand_type(layout: Layout) -> torch.dtype:
    """What a product rounds its activations to."""
    return {F32: torch.float32, BF16: torch.bfloat16}.get(layout, torch.float16)


def stored_type(layout: Layout) -> torch.dtype:
    return operand_type(layout) if layout in FLOATS else torch.int16


@cache
def format_of(layout: Layout) -> Format:
    if layout in (F32, F16, BF16):
        chunk = 128 // layout.block_bytes
        return Format(chunk, PANEL * chunk)
    if not isinstance(layout, Blocks) or reading.bits_per_code(layout) not in _SPLITS:
        raise UnsupportedError(f"the CUDA backend cannot run weights of type {layout}")
    low, high = _SPLITS[reading.bits_per_code(layout)]
    # A tile of single bits spans 256 columns.
    chunk = 256 if high == 1 else 128
    blocks, scale_bits = max(chunk // layout.block, 1), 4 if reading.widest(layout.scales + layout.mins) <= 4 else 8
    signs = blocks * (reading.d_bytes(layout) + 2 * (layout.m is not None))
    scales, scale_bytes = signs + 2 * reading.shares_signs(layout), chunk // layout.group * scale_bits // 8
    header = scales + scale_bytes * (bool(layout.scales) + bool(layout.mins))
    return Format(
        chunk,
        record=PANEL * (chunk * (low + high) // 16 + 2 * -(-header // 4)),
        low=low,
        high=high,
        zero=layout.zero + 128 * layout.signed_codes,
        block=layout.block,
        group=layout.group,
        m=-1 if layout.m is None else 2 * blocks,
        scales=scales if layout.scales else -1,
        scale_zero=layout.scale_zero + 128 * layout.signed_scales,
        mins=scales + scale_bytes if layout.mins else -1,
        codebook=reading.codebook_of(layout),
        exponent=layout.exponent,
        float_scales=layout.d is None,
        scale_bits=scale_bits,
        factor=layout.factor,
        signs=signs if reading.shares_signs(layout) else -1,
    )


def packed_shape(layout: Layout, rows: int, width: int) -> tuple[int, int, int]:
    form = format_of(layout)
    return -(-rows // PANEL), -(-width // form.chunk), form.record


def pack(raw: torch.Tensor, layout: Layout, width: int) -> torch.Tensor:
    """The records of a file's rows, uint8 [rows, row bytes]. Padding has the value zero."""
    form = format_of(layout)
    panels, chunks, _ = packed_shape(layout, len(raw), width)
    raw = pad(raw, (0, layout.row_bytes(chunks * form.chunk) - raw.shape[1], 0, panels * PANEL - len(raw)))
    if not isinstance(layout, Blocks):
        return raw.view(stored_type(layout)).view(panels, PANEL, chunks, -1).transpose(1, 2).flatten(2)
    blocks = raw.view(panels, PANEL, -1, layout.block_bytes)
    codes = reading.codes_of(blocks, layout).reshape(panels, PANEL, chunks, -1)
    parts = [_tiles(codes & (1 << form.low) - 1, form.low)]
    if form.high:
        high = codes >> form.low
        if form.low == 2:
            high = _by_nibble(torch.unflatten(high, 3, (2, -1, SLICE))).flatten(3)
        parts.append(_tiles(high, form.high))
    return torch.cat([*parts, _headers(blocks, layout, chunks)], dim=2)


def _by_nibble(bits: torch.Tensor) -> torch.Tensor:
    """Orders the third bits of two sets of eight slices, [..., 2, 8, columns], as [..., 16, columns].

    Each lands in the same nibble of its word as its code's low bits, so that one mask joins four codes.
    """
    return torch.unflatten(bits, -2, (4, 2)).transpose(-4, -3).flatten(-4, -2)


def _bytes(numbers: torch.Tensor, bits: int) -> torch.Tensor:
    shifts = numbers.new_tensor(range(0, 8, bits))
    return (torch.unflatten(numbers, -1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.uint8)


def _tiles(codes: torch.Tensor, bits: int) -> torch.Tensor:
    levels = codes.view(*codes.shape[:3], -1, 16 // bits, SLICE).short()
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=codes.device)
    words = (levels << shifts[:, None]).sum(4, dtype=torch.int16)  # [panels, PANEL, chunks, tiles, SLICE]
    return words.permute(0, 2, 3, 1, 4).flatten(2)


def _headers(blocks: torch.Tensor, layout: Blocks, chunks: int) -> torch.Tensor:
    form = format_of(layout)
    halves = [] if form.float_scales else [reading.d_of(blocks, layout)]
    if layout.m is not None:
        m = blocks[..., layout.m : layout.m + 2].contiguous().view(torch.float16)
        halves.append((m * layout.min_sign).view(torch.uint8))
    # A block that spans several chunks gives each a copy.
    parts = [half.repeat_interleave(max(chunks // blocks.shape[2], 1), dim=2) for half in halves]
    if layout.grid and form.signs >= 0:
        # The two sets are the slices' left halves and their right halves.
        signs = reading.signs_of(blocks, layout.grid).view(len(blocks), PANEL, chunks, -1, 2)
        parts.append(_bytes(_by_nibble(signs.mT[..., None]).flatten(3), 1))
    if layout.scales:
        parts.append(_bytes(reading.scales_of(blocks, layout), form.scale_bits))
    if layout.mins:
        parts.append(_bytes(reading.integers(blocks, layout.mins), form.scale_bits))
    header = torch.cat([part.reshape(len(blocks), PANEL, chunks, -1) for part in parts], dim=3)
    words = pad(header, (0, -header.shape[3] % 4)).view(torch.int32)
    return words.permute(0, 2, 3, 1).flatten(2).contiguous().view(torch.int16)
