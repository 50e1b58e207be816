"""How products and attention are cut into blocks of threads."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait.backends.cuda.device import Device
from plait.backends.cuda.inputs import Shape
from plait.backends.cuda.kernels.attention import Heads
from plait.backends.cuda.kernels.common import covering
from plait.backends.cuda.packing import PANEL, format_of, operand_type, stored_type
from plait.quant.layouts import Layout


@dataclass(frozen=True)
class ProductTile:
    rows: int
    outputs: int
    parts: int
    stages: int
    warps: int
    prefetch: int = 0  # records


@dataclass(frozen=True)
class AttentionTile:
    rows: int
    members: int  # query heads
    keys: int
    parts: int
    stages: int
    warps: int


def product_tile(device: Device, layout: Layout, rows: int, heights: Sequence[int], width: int) -> ProductTile:
    form = format_of(layout)
    tall = max(min(covering(rows), 128), 8)
    outputs, stages = (2 * PANEL, 3) if rows > 64 else (PANEL, 4)

    def shared_bytes() -> int:
        weights = outputs // PANEL * form.record * stored_type(layout).itemsize
        # Float32 operands are split in two for the tensor cores.
        return (stages + 2 * (operand_type(layout).itemsize == 4)) * (
            weights + tall * form.chunk * operand_type(layout).itemsize
        )

    while shared_bytes() > device.shared_bytes:
        tall, stages = (tall, stages - 1) if stages > 3 or tall <= 32 else (tall // 2, stages)
    # The sum is cut into parts, so that a small product still fills the device.
    blocks = -(-max(rows, 1) // tall) * sum(-(-height // outputs) for height in heights)
    wanted = device.processors * (4 if tall <= 32 else 2 if outputs == PANEL else 1)
    parts = max(min(wanted // blocks, width // form.chunk // 2, 8), 1)
    return ProductTile(tall, outputs, parts, stages, outputs // 16, prefetch=4 if rows <= 64 else 0)


def attention_tile(device: Device, heads: Heads, shape: Shape) -> AttentionTile:
    width = covering(heads.value_width)
    # A tensor core takes at least 16 queries, and a block's registers hold about 16,000 sums.
    members = max(min(covering(heads.group), min(128, 16384 // width) // shape.tile), 16 // shape.tile, 1)
    queries = members * shape.tile
    blocks = shape.tiles * heads.count * -(-heads.group // members)
    wanted = device.processors * (2 if queries < 64 else 1)
    parts = min(covering(wanted // blocks + 1) // 2 or 1, 32)
    for keys, stages in ((64, 3), (32, 3), (32, 2), (16, 2)):
        if 2 * (stages * keys * (heads.key_width + width) + queries * heads.key_width) < device.shared_bytes * 0.8:
            break
    return AttentionTile(shape.tile, members, keys, parts, stages, warps=8 if queries * width > 8192 else 4)
