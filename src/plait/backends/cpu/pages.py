"""The arrays that hold states: keys and values in the layout that kernels/segments.py describes, or slots."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from plait.backends.cpu import system
from plait.graph.state import PAGE, Paged, Recurrent
from plait.quant.layouts import Layout

# Pages that are a multiple of this apart would compete for the same cache sets, so they get a gap.
_CACHE_PERIOD, _GAP = 1 << 16, 1 << 12


class Pool:
    """The pages of several states, [pages, bytes]. The lowest are taken first, so huge pages waste nothing."""

    def __init__(self, states: Sequence[Paged], capacity: int, kv_type: Layout) -> None:
        for state in states:
            state.check_type(kv_type)
        sizes = [PAGE * state.row_bytes(kv_type) for state in states]
        stride = sum(sizes) + (_GAP if sizes and sum(sizes) % _CACHE_PERIOD == 0 else 0)
        self.data = system.reserve(capacity * stride, dense=True).reshape(capacity, stride)
        parts = np.split(self.data, np.cumsum(sizes, dtype=int), axis=1)
        self.states = {
            state: Pages(part, kv_type) if state.sparse else DensePages(state, part, kv_type)
            for state, part in zip(states, parts, strict=False)
        }


class Pages:
    """One state's part of a pool, [pages, bytes]. A sparse state's rows lie in it just as they are saved."""

    def __init__(self, part: NDArray[np.uint8], kv_type: Layout) -> None:
        self.data, self.kv_type, self.stride = part, kv_type, part.strides[0]

    def read(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        return self.data[list(pages)].reshape(len(pages) * PAGE, self.data.shape[1] // PAGE)

    def write(self, pages: Sequence[int], rows: NDArray[np.uint8]) -> None:
        self.data[list(pages)] = rows.reshape(len(pages), self.data.shape[1])


class DensePages(Pages):
    """`keys` and `values` are [heads, pages, bytes]."""

    def __init__(self, state: Paged, part: NDArray[np.uint8], kv_type: Layout) -> None:
        super().__init__(part, kv_type)
        heads = part.reshape(len(part), state.heads, part.shape[1] // state.heads).swapaxes(0, 1)
        self.keys, self.values = np.split(heads, [PAGE * kv_type.row_bytes(state.key_width)], axis=2)

    def read(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        halves = (self.keys[:, list(pages)][..., self._key_order()], self.values[:, list(pages)])
        # [heads, pages, PAGE * bytes] -> [rows, heads * bytes]
        rows = [half.reshape(len(half), len(pages) * PAGE, half.shape[2] // PAGE).swapaxes(0, 1) for half in halves]
        return np.concatenate([half.reshape(len(half), half.shape[1] * half.shape[2]) for half in rows], axis=1)

    def write(self, pages: Sequence[int], rows: NDArray[np.uint8]) -> None:
        heads, _, key_page = self.keys.shape
        halves = np.split(rows, [heads * key_page // PAGE], axis=1)
        for array, half in zip((self.keys, self.values), halves, strict=True):
            size = array.shape[2]
            paged = half.reshape(len(rows), heads, size // PAGE).swapaxes(0, 1).reshape(heads, len(pages), size)
            array[:, list(pages)] = paged[..., np.argsort(self._key_order())] if array is self.keys else paged

    def _key_order(self) -> NDArray[np.intp]:
        """Where a page of keys keeps each byte of its rows."""
        row, byte = np.indices((PAGE, self.keys.shape[2] // PAGE))
        within = byte % self.kv_type.block_bytes
        # A block starts with a float16; Q8_0's codes follow it.
        order: NDArray[np.intp] = np.where(within < 2, (byte - within) * PAGE + 2 * row + within, byte * PAGE + row)
        return order.ravel()


class Slots:
    def __init__(self, state: Recurrent, capacity: int) -> None:
        # Slots are taken lowest first and written whole, so huge pages waste nothing.
        self._bytes = system.reserve(capacity * state.size * 4, dense=True).reshape(capacity, state.size * 4)
        self.floats = self._bytes.view(np.float32)

    def read(self, slots: Sequence[int]) -> NDArray[np.uint8]:
        return self._bytes[list(slots)]

    def write(self, slots: Sequence[int], rows: NDArray[np.uint8]) -> None:
        self._bytes[list(slots)] = rows
