"""A weight tensor whose bytes stay in their file until someone reads them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plait.errors import UnsupportedError
from plait.quant.layouts import BF16, F16, F32, FLOATS, Layout

_PIECE_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` is in NumPy's order, so a matrix is [outputs, inputs]. All axes but the last count as rows.

    `read(start, stop)` returns those rows as contiguous bytes, [stop - start, row_bytes], and is safe to call from
    many threads. Backends key their copies on a tensor's identity.
    """

    name: str
    layout: Layout
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[np.uint8]]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def row_bytes(self) -> int:
        return self.layout.row_bytes(self.width)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def pieces(self) -> Iterator[NDArray[np.uint8]]:
        """All the rows in order, a few at a time."""
        step = max(_PIECE_BYTES // self.row_bytes, 1)
        return (self.read(start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def floats(self) -> NDArray[np.float32]:
        """The whole of an unquantized tensor, as float32."""
        if self.layout not in FLOATS:
            raise UnsupportedError(f"tensor {self.name} is stored as {self.layout}; it must be F32, F16 or BF16")
        raw = self.read(0, self.rows)
        if self.layout == BF16:
            raw = (raw.view(np.uint16).astype(np.uint32) << 16).view(np.uint8)
        return raw.view(np.float16 if self.layout == F16 else np.float32).astype(np.float32).reshape(self.shape)

    @staticmethod
    def of(name: str, values: NDArray[np.floating]) -> "Tensor":
        """An F32 tensor that holds `values`."""
        raw = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1]).view(np.uint8)
        return Tensor(name, F32, values.shape, lambda start, stop: raw[start:stop])
