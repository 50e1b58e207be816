"""Reading a file's quantized blocks, uint8 [..., block bytes], as their layouts describe them.

Trits and grids come out as one small code a weight, since decoding them anew in every product would be slow.
"""

from collections.abc import Iterator, Sequence

import torch

from plait.quant.layouts import Bits, Blocks, Field, Grid


def widest(fields: Sequence[Field]) -> int:
    return max((sum(bits.width for bits in field) for field in fields), default=0)


def _within_bytes(field: Field) -> Iterator[Bits]:
    for byte, shift, width in field:
        yield Bits(byte, shift, min(width, 8 - shift))
        if shift + width > 8:
            yield Bits(byte + 1, 0, shift + width - 8)


def integers(blocks: torch.Tensor, fields: Sequence[Field]) -> torch.Tensor:
    """[..., fields]: the value of each field in each block, as uint8 if that holds them and otherwise as int16."""
    kind = torch.uint8 if widest(fields) <= 8 else torch.int16
    found = blocks.new_zeros(*blocks.shape[:-1], len(fields), dtype=kind)
    split = [list(_within_bytes(field)) for field in fields]
    pieces = max(map(len, split))
    table = torch.tensor([[*field, *[(0, 0, 0)] * (pieces - len(field))] for field in split], device=blocks.device)
    filled = found.new_zeros(len(fields))
    for byte, shift, width in table.permute(1, 2, 0):
        found |= (blocks[..., byte] >> shift.byte() & ((1 << width) - 1).byte()).to(kind) << filled
        filled += width.byte()
    return found


def shares_signs(layout: Blocks) -> bool:
    """Whether eight weights have one sign between them, which their codes then leave out."""
    return layout.grid is not None and layout.grid.signs[0].width == 1


def level_bits(grid: Grid) -> int:
    return int(grid.levels().max()).bit_length()


def bits_per_code(layout: Blocks) -> int:
    if layout.grid:
        return level_bits(layout.grid) + (not shares_signs(layout))
    return 2 if layout.trits else layout.code_bits


def codebook_of(layout: Blocks) -> tuple[int, ...]:
    """A grid's sign goes just above the bits that its levels need."""
    if not layout.grid:
        return layout.codebook
    levels = 1 << level_bits(layout.grid)
    return layout.codebook[:levels] + layout.codebook[8 : 8 + levels]


def signs_of(blocks: torch.Tensor, grid: Grid) -> torch.Tensor:
    """uint8: a number for every eight weights, which is their eight signs or the one that they share."""
    signs = integers(blocks, [(bits,) for bits in grid.signs])
    if grid.signs[0].width != 7:
        return signs
    return blocks.new_tensor([seven | seven.bit_count() % 2 << 7 for seven in range(128)])[signs.int()]


def codes_of(blocks: torch.Tensor, layout: Blocks) -> torch.Tensor:
    """uint8 [..., block]: unsigned codes, or indices into `codebook_of(layout)`."""
    if grid := layout.grid:
        levels = torch.tensor(grid.levels(), device=blocks.device)[integers(blocks, grid.entries).int()]
        if shares_signs(layout):
            return levels.flatten(-2)
        signs = signs_of(blocks, grid)[..., None] >> blocks.new_tensor(range(8)) & 1
        return levels.flatten(-2) | signs.flatten(-2) << level_bits(grid)
    if layout.trits:
        byte, power = torch.tensor(layout.trits, device=blocks.device).T
        fractions: torch.Tensor = blocks[..., byte] * power.byte()
        return (fractions.short() * 3 >> 8).byte()
    fields = [tuple(plane.bits(weight) for plane in layout.planes) for weight in range(layout.block)]
    return integers(blocks, fields) ^ 128 * layout.signed_codes


def d_of(blocks: torch.Tensor, layout: Blocks) -> torch.Tensor:
    """uint8: the bytes of each block's d, in one piece."""
    if isinstance(layout.d, tuple):
        return integers(blocks, [layout.d]).view(torch.uint8)
    return blocks[..., layout.d :][..., : d_bytes(layout)]


def d_bytes(layout: Blocks) -> int:
    return 0 if layout.d is None else 1 if layout.exponent else 2


def scales_of(blocks: torch.Tensor, layout: Blocks) -> torch.Tensor:
    """uint8 [..., groups]: unsigned integers, or with no d, 7-bit floats."""
    scales = integers(blocks, layout.scales)
    if layout.d is None:
        # The format's NaN stands for zero.
        return scales.masked_fill(scales == 0x7F, 0) & 0x7F
    return scales ^ 128 * layout.signed_scales
