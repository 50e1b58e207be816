"""A model's weights, read from their files a piece at a time and packed into panels."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from plait.backends.base import Progress
from plait.backends.cpu import system
from plait.backends.cpu.jit import Jit
from plait.backends.cpu.kernels import matmul
from plait.backends.cpu.kernels.panels import format_of
from plait.errors import FileError, NoRoomError, UnsupportedError
from plait.quant.layouts import LAYOUTS
from plait.quant.tensor import Tensor

# Small enough to be packed while it is still in the cache from being read.
_PIECE_BYTES = 1 << 20
# A thread's turn is several huge pages, so that two seldom fault on the same one.
_TURN_BYTES = 8 << 20


@dataclass(frozen=True)
class Packed:
    """A matrix in panels, or a stack of them, each padded with zeros to whole panels and blocks."""

    data: NDArray[np.uint8]  # [panels, panel bytes]
    blocks: int

    @property
    def panels(self) -> int:
        return len(self.data)


class Weights:
    def __init__(self, jit: Jit, threads: int) -> None:
        self._jit, self._threads = jit, threads
        self.matrices: dict[Tensor, Packed] = {}
        self._vectors: dict[Tensor, NDArray[np.float32]] = {}

    def vector(self, tensor: Tensor) -> NDArray[np.float32]:
        if tensor not in self._vectors:
            self._vectors[tensor] = tensor.floats()
        return self._vectors[tensor]

    def load(self, tensors: Iterable[Tensor], progress: Progress | None = None) -> None:
        """Pack those of the matrices that are missing, side by side in one region."""
        shapes = {tensor: self._shape(tensor) for tensor in tensors if tensor not in self.matrices}
        if not shapes:
            return
        sizes = [-(-panels * size // 64) * 64 for panels, size, _ in shapes.values()]
        if (total := sum(sizes)) > (free := system.free_memory()):
            raise NoRoomError(f"the weights need {total / 1e9:.2f} GB of memory, and {free / 1e9:.2f} GB is free")
        regions = np.split(system.reserve(total, dense=True), np.cumsum(sizes)[:-1])
        packed = {
            tensor: Packed(region[: panels * size].reshape(panels, size), blocks)
            for (tensor, (panels, size, blocks)), region in zip(shapes.items(), regions, strict=True)
        }
        pool, done = ThreadPoolExecutor(self._threads), 0
        try:
            for size in pool.map(self._pack, _turns(packed)):
                done += size
                if progress:
                    progress(done, sum(matrix.data.nbytes for matrix in packed.values()))
        finally:
            pool.shutdown(cancel_futures=True)
        self.matrices |= packed

    def _shape(self, tensor: Tensor) -> tuple[int, int, int]:
        """Panels, bytes in a panel and blocks in a row."""
        if tensor.layout not in LAYOUTS:
            raise UnsupportedError(f"tensor {tensor.name} is stored as {tensor.layout}, which plait cannot run")
        if tensor.width % tensor.layout.block:
            raise FileError(f"tensor {tensor.name} has {tensor.width} columns: not whole {tensor.layout} blocks")
        form, panel = format_of(tensor.layout, self._jit.isa), self._jit.isa.panel
        blocks = -(-tensor.width // form.block)
        return tensor.rows // _height(tensor) * -(-_height(tensor) // panel), panel * blocks * form.block_bytes, blocks

    def _pack(self, turn: list[tuple[Tensor, Packed, int, int]]) -> int:
        panel, done = self._jit.isa.panel, 0
        for tensor, matrix, first, last in turn:
            target = matrix.data[first:last]
            height = _height(tensor)
            number, start = divmod(first, -(-height // panel))
            rows = tensor.read(
                number * height + start * panel, number * height + min((start + len(target)) * panel, height)
            )
            shape = (len(target) * panel, target.shape[1] // panel)
            if rows.shape != shape:
                rows = np.pad(rows, [(0, wanted - found) for wanted, found in zip(shape, rows.shape, strict=True)])
            pack = self._jit.kernel(matmul.pack, layout=tensor.layout)
            pack(np.ascontiguousarray(rows), target, len(target), matrix.blocks)
            done += target.nbytes
        return done


def _height(tensor: Tensor) -> int:
    """The rows of one matrix in a stack."""
    return tensor.shape[-2]


def _turns(packed: dict[Tensor, Packed]) -> Iterator[list[tuple[Tensor, Packed, int, int]]]:
    """Ranges of panels, each within one matrix, gathered into turns."""
    turn, size = [], 0
    for tensor, matrix in packed.items():
        each, panel_bytes = matrix.panels * _height(tensor) // tensor.rows, matrix.data.shape[1]
        piece = max(1, _PIECE_BYTES // panel_bytes)
        for start, offset in product(range(0, matrix.panels, each), range(0, each, piece)):
            count = min(piece, each - offset)
            turn.append((tensor, matrix, start + offset, start + offset + count))
            size += count * panel_bytes
            if size >= _TURN_BYTES:
                yield turn
                turn, size = [], 0
    yield turn
