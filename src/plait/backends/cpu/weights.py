"""A model's weights, read from their files a piece at a time and packed into panels."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from plait.adapter import LowRank
from plait.backends.base import Progress
from plait.backends.cpu import system
from plait.backends.cpu.jit import Jit, Native
from plait.backends.cpu.kernels import matmul
from plait.backends.cpu.kernels.panels import format_of
from plait.errors import FileError, NoRoomError, UnsupportedError
from plait.quant.layouts import LAYOUTS
from plait.quant.tensor import Tensor

# Small enough to be packed while it is still in the cache from being read.
PIECE_BYTES = 1 << 20
# A thread's turn is several huge pages, so that two seldom fault on the same one.
_TURN_BYTES = 8 << 20


@dataclass(frozen=True)
class Packed:
    """A matrix in panels, or a stack of them, each padded with zeros to whole panels and blocks."""

    data: NDArray[np.uint8]  # [panels, panel bytes]
    blocks: int
    cached: bool = False  # whether these are the expert cache's slots, and not the whole stack

    @property
    def panels(self) -> int:
        return len(self.data)


class Weights:
    def __init__(self, jit: Jit, threads: int) -> None:
        self._jit, self.threads = jit, threads
        self.touched: system.Touched | None = None  # memory that the next `load` may use
        self.matrices: dict[Tensor, Packed] = {}
        # Adapters' factors, by the op that reads them. They go when their adapter does.
        self.factors: WeakKeyDictionary[LowRank, dict[type, Any]] = WeakKeyDictionary()
        self._vectors: dict[Tensor, NDArray[np.float32]] = {}
        self._packers: dict[Tensor, Native] = {}

    def vector(self, tensor: Tensor) -> NDArray[np.float32]:
        if tensor not in self._vectors:
            self._vectors[tensor] = tensor.floats()
        return self._vectors[tensor]

    def load(self, tensors: Iterable[Tensor], progress: Progress | None = None) -> None:
        """Pack those of the matrices that are missing, side by side in one region."""
        shapes = {tensor: self.shape(tensor) for tensor in tensors if tensor not in self.matrices}
        if not shapes:
            return
        sizes = [-(-panels * size // 64) * 64 for panels, size, _ in shapes.values()]
        regions = np.split(self._memory(sum(sizes)), np.cumsum(sizes)[:-1])
        packed = {
            tensor: Packed(region[: panels * size].reshape(panels, size), blocks)
            for (tensor, (panels, size, blocks)), region in zip(shapes.items(), regions, strict=True)
        }
        pool, done = ThreadPoolExecutor(self.threads), 0
        try:
            for size in pool.map(self._take_turn, _turns(packed)):
                done += size
                if progress:
                    progress(done, sum(matrix.data.nbytes for matrix in packed.values()))
        finally:
            pool.shutdown(cancel_futures=True)
        self.matrices |= packed

    def _memory(self, size: int) -> NDArray[np.uint8]:
        if self.touched and (memory := self.touched.take(size)) is not None:
            return memory
        if size > (free := system.free_memory()):
            raise NoRoomError(f"the weights need {size / 1e9:.2f} GB of memory, and {free / 1e9:.2f} GB is free")
        return system.reserve(size, dense=True)

    def shape(self, tensor: Tensor) -> tuple[int, int, int]:
        """Panels, bytes in a panel and blocks in a row."""
        if tensor.layout not in LAYOUTS:
            raise UnsupportedError(f"tensor {tensor.name} is stored as {tensor.layout}, which plait cannot run")
        if tensor.width % tensor.layout.block:
            raise FileError(f"tensor {tensor.name} has {tensor.width} columns: not whole {tensor.layout} blocks")
        form, panel = format_of(tensor.layout, self._jit.isa), self._jit.isa.panel
        blocks = -(-tensor.width // form.block)
        return tensor.rows // _height(tensor) * -(-_height(tensor) // panel), panel * blocks * form.block_bytes, blocks

    def packer(self, tensor: Tensor) -> Native:
        # A layout takes longer to hash than a small expert does to pack.
        if tensor not in self._packers:
            self._packers[tensor] = self._jit.kernel(matmul.pack, layout=tensor.layout)
        return self._packers[tensor]

    def pack(self, tensor: Tensor, first: int, target: NDArray[np.uint8], blocks: int) -> None:
        """Read panels into `target`, from the `first` on. They must lie within one matrix."""
        panel, height = self._jit.isa.panel, _height(tensor)
        number, start = divmod(first, -(-height // panel))
        stop = min((start + len(target)) * panel, height)
        rows = tensor.read(number * height + start * panel, number * height + stop)
        shape = (len(target) * panel, target.shape[1] // panel)
        if rows.shape != shape:
            rows = np.pad(rows, [(0, wanted - found) for wanted, found in zip(shape, rows.shape, strict=True)])
        self.packer(tensor)(np.ascontiguousarray(rows), target, len(target), blocks)

    def _take_turn(self, turn: list[tuple[Tensor, Packed, int, int]]) -> int:
        for tensor, matrix, first, last in turn:
            self.pack(tensor, first, matrix.data[first:last], matrix.blocks)
        return sum(matrix.data[first:last].nbytes for _, matrix, first, last in turn)


def _height(tensor: Tensor) -> int:
    """The rows of one matrix in a stack."""
    return tensor.shape[-2]


def _turns(packed: dict[Tensor, Packed]) -> Iterator[list[tuple[Tensor, Packed, int, int]]]:
    """Ranges of panels, each within one matrix, gathered into turns."""
    turn, size = [], 0
    for tensor, matrix in packed.items():
        each, panel_bytes = matrix.panels * _height(tensor) // tensor.rows, matrix.data.shape[1]
        piece = max(1, PIECE_BYTES // panel_bytes)
        for start, offset in product(range(0, matrix.panels, each), range(0, each, piece)):
            count = min(piece, each - offset)
            turn.append((tensor, matrix, start + offset, start + offset + count))
            size += count * panel_bytes
            if size >= _TURN_BYTES:
                yield turn
                turn, size = [], 0
    yield turn
