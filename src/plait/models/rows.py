"""Tensors made of another tensor's rows, read only when they are asked for."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from plait.quant.tensor import Tensor


def cut(tensor: Tensor, first: int, count: int) -> Tensor:
    """`count` rows of a matrix, or elements of a vector, from `first` on."""
    name = f"{tensor.name}[{first}:{first + count}]"
    if len(tensor.shape) == 1:
        return Tensor.of(name, tensor.floats()[first : first + count])
    return Tensor(name, tensor.layout, (count, tensor.width), lambda lo, hi: tensor.read(first + lo, first + hi))


def reorder(tensor: Tensor, order: NDArray[np.intp]) -> Tensor:
    """Row or element i is `order[i]`. A read covers all the rows between those it needs, so none should move far."""
    if len(tensor.shape) == 1:
        return Tensor.of(tensor.name, tensor.floats()[order])

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        wanted = order[start:stop]
        first = int(wanted.min(initial=tensor.rows))
        return tensor.read(first, int(wanted.max(initial=first - 1)) + 1).take(wanted - first, axis=0)

    return replace(tensor, read=read)


def identical(one: Tensor, other: Tensor) -> bool:
    """Reads only as far as the first difference."""
    alike = (one.layout, one.shape) == (other.layout, other.shape)
    return alike and all(map(np.array_equal, one.pieces(), other.pieces()))
