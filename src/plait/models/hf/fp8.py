"""FP8 weights and their scales, multiplied out as they are read. GGUF has no type that could hold them packed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from plait.errors import FileError
from plait.quant.layouts import BF16, F16, FLOATS, Layout
from plait.quant.tensor import Tensor

Block = tuple[int, int]

# The types, with the number of bits after their leading one.
TYPES = MappingProxyType({"F8_E4M3": 3, "F8_E5M2": 2})
_EXPONENTS = ("U8", "F8_E8M0")
_USUAL_BLOCK = (128, 128)
# So many weights are worked on at once, which keeps NumPy's passes over them in the cache.
_PIECE = 1 << 16


@cache
def _values(fraction_bits: int) -> NDArray[np.float32]:
    """What each byte stands for."""
    exponent, fraction = np.divmod(np.arange(128), 1 << fraction_bits)
    bias = (64 >> fraction_bits) - 1
    sizes = ((exponent > 0) + fraction / (1 << fraction_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    # E4M3 gives up only its last code, and has no infinity.
    special = [np.nan] if fraction_bits == 3 else [np.inf, np.nan, np.nan, np.nan]
    sizes[-len(special) :] = special
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def _grid(weight: Tensor, scales: Tensor, blocks: Sequence[Block]) -> tuple[Block, Block] | None:
    """How many scales a matrix has down and across, and the rows and columns that each covers."""
    *stack, height, width = weight.shape
    if list(scales.shape[: len(stack)]) != stack:
        return None
    # What a shape leaves out is one: [outputs] is [outputs, 1], and a stack's [experts] is [experts, 1, 1].
    down, across, *more = (*scales.shape[len(stack) :], 1, 1)
    if math.prod(more) > 1:
        return None
    # The last block may be short, so a block's size cannot always be told from the shapes.
    candidates = [*blocks, (height, width), (1, width), (height, 1)]
    if not blocks and len(scales.shape) == len(weight.shape):
        candidates += [_USUAL_BLOCK, *([(height // down, width // across)] * (height % down == width % across == 0))]
    fitting = (block for block in candidates if (-(-height // block[0]), -(-width // block[1])) == (down, across))
    return next((((down, across), block) for block in fitting), None)


def _factors(scales: Tensor, first: int, stop: int) -> NDArray[np.float32]:
    """Elements `first` to `stop` of the scales, taken as one list."""
    low, high = first // scales.width, -(-stop // scales.width)
    rows = replace(scales, shape=(high - low, scales.width), read=lambda _, __: scales.read(low, high))
    values = rows.floats() if scales.layout in FLOATS else np.exp2(scales.read(low, high) - 127.0).astype(np.float32)
    return values.ravel()[first - low * scales.width : stop - low * scales.width]


def _rounded(values: NDArray[np.float32], layout: Layout) -> NDArray[np.uint8]:
    """To the nearest, and ties to even."""
    if layout == BF16:
        bits = values.view(np.uint32)
        halves: NDArray[np.uint16] = ((bits + (bits >> 16 & 1) + 0x7FFF) >> 16).astype(np.uint16)
        return halves.view(np.uint8)
    return (values.astype(np.float16) if layout == F16 else values).view(np.uint8)


def scaled(weight: Tensor, scales: Tensor, blocks: Sequence[Block], layout: Layout) -> Tensor:
    """Each weight times its scale in float32, rounded to `layout`. `blocks` are the sizes that the config names."""
    if math.prod(scales.shape) == 1:
        # One scale serves every matrix of a stack.
        found: tuple[Block, Block] | None = (1, 1), (weight.rows, weight.width)
        height = weight.rows
    else:
        found = _grid(weight, scales, blocks) if len(weight.shape) > 1 else None
        height = weight.shape[-2] if found else 0
    if not found or not (scales.layout in FLOATS or scales.layout.name in _EXPONENTS):
        shapes = f"{scales.layout} {list(scales.shape)}, which does not fit weights of {list(weight.shape)}"
        raise FileError(f"tensor {scales.name} is {shapes}" + "".join(f" in blocks of {list(b)}" for b in blocks[:1]))
    (down, across), (tall, wide) = found
    values, step = _values(TYPES[weight.layout.name]), max(_PIECE // weight.width, 1)

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        result = np.empty((stop - start, layout.row_bytes(weight.width)), np.uint8)
        if start == stop:
            return result
        matrices, rows = np.divmod(np.arange(start, stop), height)
        bands = matrices * down + rows // tall
        codes = weight.read(start, stop)
        with np.errstate(all="ignore"):
            factors = _factors(scales, int(bands[0]) * across, (int(bands[-1]) + 1) * across).reshape(-1, across)
            for piece in (slice(first, first + step) for first in range(0, len(result), step)):
                own = factors[bands[piece] - bands[0]]
                products = values.take(codes[piece], mode="wrap")
                products *= own if across == 1 else own.repeat(wide, axis=1)[:, : weight.width]
                result[piece] = _rounded(products, layout)
        return result

    return Tensor(weight.name, layout, weight.shape, read)
