"""Convert a float tensor to another type as it is read."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from plait.backends.cpu import isa
from plait.backends.cpu.jit import Jit
from plait.backends.cpu.kernels.encode import TARGETS, encode
from plait.errors import UnsupportedError
from plait.quant.layouts import FLOATS, Layout
from plait.quant.tensor import Tensor


@cache
def _jit(chosen: isa.Isa) -> Jit:
    return Jit(chosen)


def encoded(tensor: Tensor, layout: Layout) -> Tensor:
    """`tensor`, rounded to `layout` by native code on whichever thread reads it."""
    if layout == tensor.layout:
        return tensor
    if tensor.layout not in FLOATS or layout not in TARGETS or tensor.width % layout.block:
        raise UnsupportedError(f"cannot convert {tensor.name} ({tensor.layout}, {tensor.width} wide) to {layout}")
    kernel = _jit(isa.choose()).kernel(encode, before=tensor.layout, after=layout)

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        source = np.ascontiguousarray(tensor.read(start, stop))
        target = np.empty((len(source), layout.row_bytes(tensor.width)), np.uint8)
        kernel(source, target, len(source) * tensor.width)
        return target

    return Tensor(tensor.name, layout, tensor.shape, read)
