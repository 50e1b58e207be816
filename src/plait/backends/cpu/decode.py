"""Turn a quantized tensor into floats as it is read."""

import numpy as np
from numpy.typing import NDArray

from plait.backends.cpu import isa
from plait.backends.cpu.jit import shared_jit
from plait.backends.cpu.kernels.matmul import decode
from plait.errors import UnsupportedError
from plait.quant.layouts import F32, FLOATS, Blocks
from plait.quant.tensor import Tensor


def decoded(tensor: Tensor) -> Tensor:
    """`tensor` in a float type: itself, or its exact values in F32."""
    layout, chosen = tensor.layout, isa.choose()
    if layout in FLOATS:
        return tensor
    if not isinstance(layout, Blocks):
        raise UnsupportedError(f"tensor {tensor.name} is stored as {layout}, which plait cannot read")

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        source = np.ascontiguousarray(tensor.read(start, stop))
        target = np.empty((len(source), F32.row_bytes(tensor.width)), np.uint8)
        scratch = np.empty(chosen.panel * layout.block_bytes, np.uint8)
        shared_jit(chosen).kernel(decode, layout=layout)(source, target, len(source) * tensor.width, scratch)
        return target

    return Tensor(tensor.name, F32, tensor.shape, read)
