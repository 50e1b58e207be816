"""Convert a float tensor to another type as it is read."""

from collections.abc import Callable
from functools import cache
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from plait.backends.cpu import isa
from plait.backends.cpu.jit import shared_jit
from plait.backends.cpu.kernels import quantize
from plait.backends.cpu.kernels.encode import ROUNDED, encode
from plait.errors import FileError, UnsupportedError
from plait.quant.layouts import BF16, F16, F32, FLOATS, Blocks, Layout
from plait.quant.tensor import Tensor

# The bits of the largest number that a float16 scale is sure to reach, 65504.
_LIMITS = MappingProxyType({F32: 0x477FE000, F16: 0x7BFF, BF16: 0x477F})
# Within a group, no column counts for less than this share of another, or float32 sums would lose it.
_LEAST_SHARE = 1e-6

# Takes rows, the room for their result, and the number of the first.
_Encoder = Callable[[NDArray[np.uint8], NDArray[np.uint8], int], None]

_pieces = cache(quantize.pieces_of)


def encoded(tensor: Tensor, layout: Layout, importance: NDArray[np.float32] | None = None) -> Tensor:
    """`tensor`, rounded to `layout` by native code on whichever thread reads it.

    `importance` is [matrices, width]: how much an error costs in each column, of one matrix or of each in a stack.
    """
    if layout == tensor.layout:
        return tensor
    writable = layout in ROUNDED or quantize.can_write(layout)
    if tensor.layout not in FLOATS or not writable or tensor.width % layout.block:
        raise UnsupportedError(f"cannot convert {tensor.name} ({tensor.layout}, {tensor.width} wide) to {layout}")
    if isinstance(layout, Blocks) and layout not in ROUNDED:
        fill = _searcher(tensor, layout, importance)
    else:
        fill = _rounder(tensor, layout)

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        source = np.ascontiguousarray(tensor.read(start, stop))
        if layout not in FLOATS:
            _check_range(tensor, source)
        target = np.empty((len(source), layout.row_bytes(tensor.width)), np.uint8)
        fill(source, target, start)
        return target

    return Tensor(tensor.name, layout, tensor.shape, read)


def _check_range(tensor: Tensor, rows: NDArray[np.uint8]) -> None:
    """Floats of one sign are ordered as their bits are, and whole numbers are far quicker to compare."""
    size = tensor.layout.block_bytes
    positive, negative = (int(rows.view(f"{kind}{size}").max(initial=0)) for kind in "iu")
    if max(positive, negative - (1 << 8 * size - 1)) > _LIMITS[tensor.layout]:
        raise FileError(f"tensor {tensor.name} cannot be quantized: it has a weight that is NaN or beyond 65504")


def _rounder(tensor: Tensor, layout: Layout) -> _Encoder:
    kernel = shared_jit(isa.choose()).kernel(encode, before=tensor.layout, after=layout)
    return lambda source, target, _: kernel(source, target, len(source) * tensor.width)


def _searcher(tensor: Tensor, layout: Blocks, importance: NDArray[np.float32] | None) -> _Encoder:
    kernel = shared_jit(isa.choose()).kernel(quantize.quantize, before=tensor.layout, after=layout)
    costs = np.ones((1, tensor.width), np.float32) if importance is None else _conditioned(importance, layout)
    height, columns = tensor.rows // len(costs), np.arange(0, tensor.width, layout.block, dtype=np.int64)

    def fill(source: NDArray[np.uint8], target: NDArray[np.uint8], first: int) -> None:
        matrices = np.arange(first, first + len(source), dtype=np.int64) // height
        places = np.add.outer(matrices * tensor.width, columns)
        scratch = np.empty(quantize.scratch_floats(layout), np.float32)
        kernel(source, target, places.size, int(importance is not None), costs, places, _pieces(layout), scratch)

    return fill


def _conditioned(importance: NDArray[np.float32], layout: Blocks) -> NDArray[np.float32]:
    """Only ratios within a block matter. A column that the text never used may yet be used, so none is zero."""
    blocks = importance.reshape(-1, layout.block).astype(np.float64) + 1e-300
    groups = (blocks / blocks.max(axis=1, keepdims=True)).reshape(-1, layout.group)
    least = np.maximum(groups.max(axis=1, keepdims=True), _LEAST_SHARE) * _LEAST_SHARE
    conditioned: NDArray[np.float32] = np.maximum(groups, least).astype(np.float32)
    return conditioned.reshape(importance.shape)
