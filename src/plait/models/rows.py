"""Tensors made of another tensor's rows, read only when they are asked for."""

import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from plait.adapter import LowRank
from plait.errors import FileError, UnsupportedError
from plait.quant.layouts import F32, FLOATS
from plait.quant.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Derived(Tensor):
    """A matrix made from another, so that an adapter's change to that one can be followed to it."""

    source: Tensor
    part: str  # added to the source's name, this names it
    follow: Callable[[LowRank], LowRank]


def derived(tensor: Tensor, source: Tensor, part: str, follow: Callable[[LowRank], LowRank]) -> Derived:
    return Derived(tensor.name, tensor.layout, tensor.shape, tensor.read, source, part, follow)


def cut(tensor: Tensor, first: int, count: int) -> Tensor:
    """`count` rows of a matrix or of each matrix in a stack, or elements of a vector, from `first` on."""
    part = f"[{first}:{first + count}]"
    name = tensor.name + part
    if len(tensor.shape) == 1:
        return Tensor.of(name, tensor.floats()[first : first + count])
    if len(tensor.shape) == 3:
        height = tensor.shape[1]
        rows = stack(name, [_span(tensor, name, i * height + first, count) for i in range(tensor.shape[0])])
    else:
        rows = _span(tensor, name, first, count)
    return derived(rows, tensor, part, lambda pair: replace(pair, b=pair.b[..., first : first + count, :]))


def one_of(whole: Tensor, index: int) -> Tensor:
    """One matrix of a stack."""

    def follow(pair: LowRank) -> LowRank:
        a, b = (half[index] if half.ndim == 3 else half for half in (pair.a, pair.b))
        return LowRank(a, b, pair.gain)

    part, height = f"[{index}]", whole.shape[1]
    return derived(_span(whole, whole.name + part, index * height, height), whole, part, follow)


def _span(tensor: Tensor, name: str, first: int, count: int) -> Tensor:
    return Tensor(name, tensor.layout, (count, tensor.width), lambda lo, hi: tensor.read(first + lo, first + hi))


def picked(name: str, tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """A few of a matrix's rows, from anywhere in it."""
    return concatenated(name, [_span(tensor, name, row, 1) for row in rows])


def _alike(members: Sequence[Tensor]) -> Tensor:
    """The first, if all have its type and shape."""
    model = members[0]
    for member in members:
        if (member.layout, member.shape) != (model.layout, model.shape):
            raise FileError(f"tensors {model.name} and {member.name} differ in type or shape")
    return model


def stack(name: str, members: Sequence[Tensor]) -> Tensor:
    """Tensors of one shape and type, along a new first axis."""
    shape = (len(members), *_alike(members).shape)
    return replace(concatenated(name, members), shape=shape)


def concatenated(name: str, members: Sequence[Tensor]) -> Tensor:
    """A matrix of all their rows, in order."""
    model, starts = members[0], list(accumulate((member.rows for member in members), initial=0))
    for member in members:
        if (member.layout, member.width) != (model.layout, model.width):
            raise FileError(f"tensors {model.name} and {member.name} differ in type or width")

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        pieces = [
            members[i].read(max(start - starts[i], 0), min(stop, starts[i + 1]) - starts[i])
            for i in range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1))
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate([model.read(0, 0), *pieces])

    return Tensor(name, model.layout, (starts[-1], model.width), read)


def beside(*members: Tensor) -> Tensor:
    """Each row of one matrix, followed by those of the others."""
    model = _alike(members)
    shape = (model.rows, len(members) * model.width)
    return replace(model, shape=shape, read=lambda lo, hi: np.hstack([member.read(lo, hi) for member in members]))


def alternate(tensor: Tensor, first: int) -> Tensor:
    """Every other row, from row 0 or 1 on, of a matrix or of each one in a stack."""
    if len(tensor.shape) < 2 or tensor.shape[-2] % 2:
        raise FileError(f"tensor {tensor.name} is {list(tensor.shape)}, so its rows are not in pairs")
    shape = (*tensor.shape[:-2], tensor.shape[-2] // 2, tensor.width)
    return replace(tensor, shape=shape, read=lambda lo, hi: np.ascontiguousarray(tensor.read(2 * lo, 2 * hi)[first::2]))


def reorder(tensor: Tensor, order: NDArray[np.intp]) -> Tensor:
    """Row or element i is `order[i]`. A read covers all the rows between those it needs, so none should move far."""
    if len(tensor.shape) == 1:
        return Tensor.of(tensor.name, tensor.floats()[order])

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        wanted = order[start:stop]
        first = int(wanted.min(initial=tensor.rows))
        return tensor.read(first, int(wanted.max(initial=first - 1)) + 1).take(wanted - first, axis=0)

    return replace(tensor, read=read)


def widened(tensor: Tensor) -> Tensor:
    """A BF16 tensor's values as F32."""

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        return (tensor.read(start, stop).view(np.uint16).astype(np.uint32) << 16).view(np.uint8)

    return replace(tensor, layout=F32, read=read)


def unpacked(tensor: Tensor) -> Tensor:
    """A quantized tensor's values as F32. Floats stay as they are."""
    if tensor.layout in FLOATS:
        return tensor
    import gguf

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        if start == stop:
            return np.empty((0, F32.row_bytes(tensor.width)), np.uint8)
        kind = gguf.GGMLQuantizationType(tensor.layout.ggml_type)
        return gguf.quants.dequantize(tensor.read(start, stop), kind).view(np.uint8)

    return replace(tensor, layout=F32, read=read)


def transposed(tensor: Tensor) -> Tensor:
    """A float matrix, or each one in a stack, with its axes swapped."""
    if tensor.layout not in FLOATS:
        raise UnsupportedError(f"tensor {tensor.name} is stored as {tensor.layout}; it must be F32, F16 or BF16")
    if len(tensor.shape) == 3:
        count, height, _ = tensor.shape
        return stack(tensor.name, [transposed(_span(tensor, tensor.name, i * height, height)) for i in range(count)])
    lock, whole, served = threading.Lock(), None, 0

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        # Any row needs the whole source, which is kept until as many rows as there are have been read.
        nonlocal whole, served
        if start == stop:
            return np.empty((0, tensor.layout.row_bytes(tensor.rows)), np.uint8)
        with lock:
            source = tensor.read(0, tensor.rows).view(f"u{tensor.layout.block_bytes}") if whole is None else whole
            served += stop - start
            whole, served = (source, served) if served < tensor.width else (None, 0)
        return np.ascontiguousarray(source[:, start:stop].T).view(np.uint8)

    return Tensor(tensor.name, tensor.layout, (tensor.width, tensor.rows), read)


def rearranged(
    tensor: Tensor, shape: tuple[int, ...], move: Callable[[NDArray[np.generic]], NDArray[np.generic]] = lambda x: x
) -> Tensor:
    """Floats in another shape, with the same first axis. `move` reorders the numbers within each entry along it."""
    if tensor.layout not in FLOATS:
        raise UnsupportedError(f"tensor {tensor.name} is stored as {tensor.layout}; it must be F32, F16 or BF16")
    entries = shape[0] if len(shape) > 1 else 1
    before, after = tensor.rows // entries, math.prod(shape[:-1]) // entries

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        first, last = start // after, -(-stop // after)
        numbers = tensor.read(first * before, last * before).view(f"u{tensor.layout.block_bytes}")
        rows = np.ascontiguousarray(move(numbers)).reshape(-1, shape[-1]).view(np.uint8)
        return rows[start - first * after : stop - first * after]

    return Tensor(tensor.name, tensor.layout, shape, read)


def identical(one: Tensor, other: Tensor) -> bool:
    """Reads only as far as the first difference."""
    alike = (one.layout, one.shape) == (other.layout, other.shape)
    return alike and all(map(np.array_equal, one.pieces(), other.pieces()))


def whole_numbers(tensor: Tensor) -> NDArray[np.int64]:
    if tensor.layout.name not in ("I32", "I64"):
        raise UnsupportedError(f"tensor {tensor.name} is stored as {tensor.layout}; it must be I32 or I64")
    return tensor.read(0, tensor.rows).view(f"<i{tensor.layout.block_bytes}").astype(np.int64).reshape(tensor.shape)
