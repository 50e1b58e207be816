"""The order in which a GPU keeps a matrix's bits, derived from the descriptions in quant/layouts.py.

A matrix is [panels, chunks] records, each of `PANEL` rows by `Format.chunk` columns. A float record is just that.
A quantized record holds the same integers and float16 numbers as the file:

- Tiles of int16, [PANEL, 16], first for the codes' low bits and then for their high bits. A tile's lowest bits are
  for 16 consecutive columns, its next bits for the next 16, and so on. So a shift and a mask give a tensor core's
  operand, with no shuffling between threads.
- Each row's header, as int32 [words, PANEL]: every block's d, every block's m, then a byte for each scale and min.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch.nn.functional import pad

from plait.errors import UnsupportedError
from plait.quant.layouts import BF16, F16, F32, FLOATS, Blocks, Field, Layout

PANEL = 64
SLICE = 16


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
    scale_zero: int = 0
    mins: int = -1
    codebook: tuple[int, ...] = ()
    exponent: bool = False


def operand_type(layout: Layout) -> torch.dtype:
    """What a product rounds its activations to."""
    return {F32: torch.float32, BF16: torch.bfloat16}.get(layout, torch.float16)


def stored_type(layout: Layout) -> torch.dtype:
    return operand_type(layout) if layout in FLOATS else torch.int16


def _d_bytes(layout: Blocks) -> int:
    return 1 if layout.exponent else 2


@cache
def format_of(layout: Layout) -> Format:
    if layout in (F32, F16, BF16):
        chunk = 128 // layout.block_bytes
        return Format(chunk, PANEL * chunk)
    if not isinstance(layout, Blocks) or layout.code_bits not in (4, 5, 6, 8):
        raise UnsupportedError(f"the CUDA backend cannot run weights of type {layout}")
    low, high = (8, 0) if layout.code_bits == 8 else (4, layout.code_bits - 4)
    # A tile of single bits spans 256 columns.
    chunk = 256 if high == 1 else 128
    blocks, groups = max(chunk // layout.block, 1), chunk // layout.group
    halves = blocks * (_d_bytes(layout) + 2 * (layout.m is not None))
    header = halves + groups * (bool(layout.scales) + bool(layout.mins))
    return Format(
        chunk,
        record=PANEL * (chunk * layout.code_bits // 16 + 2 * -(-header // 4)),
        low=low,
        high=high,
        zero=layout.zero + 128 * layout.signed_codes,
        block=layout.block,
        group=layout.group,
        m=-1 if layout.m is None else 2 * blocks,
        scales=halves if layout.scales else -1,
        scale_zero=128 * layout.signed_scales,
        mins=halves + groups if layout.mins else -1,
        codebook=layout.codebook,
        exponent=layout.exponent,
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
    fields = tuple(tuple(plane.bits(weight) for plane in layout.planes) for weight in range(layout.block))
    codes = (_integers(blocks, fields) ^ 128 * layout.signed_codes).view(panels, PANEL, chunks, -1)
    parts = [_tiles(codes & (1 << form.low) - 1, form.low)]
    if form.high:
        parts.append(_tiles(codes >> form.low, form.high))
    return torch.cat([*parts, _headers(blocks, layout, chunks)], dim=2)


def _integers(blocks: torch.Tensor, fields: tuple[Field, ...]) -> torch.Tensor:
    """uint8 [..., fields]: the value of each field in each block."""
    found = blocks.new_zeros(*blocks.shape[:-1], len(fields))
    pieces = max(map(len, fields))
    table = torch.tensor([[*field, *[(0, 0, 0)] * (pieces - len(field))] for field in fields], device=blocks.device)
    filled = blocks.new_zeros(len(fields))
    for byte, shift, width in table.permute(1, 2, 0):
        found |= (blocks[..., byte] >> shift.byte() & ((1 << width) - 1).byte()) << filled
        filled += width.byte()
    return found


def _tiles(codes: torch.Tensor, bits: int) -> torch.Tensor:
    levels = codes.view(*codes.shape[:3], -1, 16 // bits, SLICE).short()
    shifts = torch.arange(0, 16, bits, dtype=torch.int16, device=codes.device)
    words = (levels << shifts[:, None]).sum(4, dtype=torch.int16)  # [panels, PANEL, chunks, tiles, SLICE]
    return words.permute(0, 2, 3, 1, 4).flatten(2)


def _headers(blocks: torch.Tensor, layout: Blocks, chunks: int) -> torch.Tensor:
    halves = [blocks[..., layout.d : layout.d + _d_bytes(layout)]]
    if layout.m is not None:
        m = blocks[..., layout.m : layout.m + 2].contiguous().view(torch.float16)
        halves.append((m * layout.min_sign).view(torch.uint8))
    # A block that spans several chunks gives each a copy.
    parts = [half.repeat_interleave(max(chunks // blocks.shape[2], 1), dim=2) for half in halves]
    if layout.scales:
        parts.append(_integers(blocks, layout.scales) ^ 128 * layout.signed_scales)
    if layout.mins:
        parts.append(_integers(blocks, layout.mins))
    header = torch.cat([part.reshape(len(blocks), PANEL, chunks, -1) for part in parts], dim=3)
    words = pad(header, (0, -header.shape[3] % 4)).view(torch.int32)
    return words.permute(0, 2, 3, 1).flatten(2).contiguous().view(torch.int16)
