"""A model's tensors in the device's memory."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakKeyDictionary

import torch

from plait.adapter import LowRank
from plait.backends.base import Progress
from plait.backends.cuda.cached import CachedExperts
from plait.backends.cuda.device import Device
from plait.backends.cuda.packing import PANEL, pack, packed_shape, stored_type
from plait.errors import NoRoomError
from plait.graph.adapters import Factor
from plait.quant.tensor import Tensor

# Packing takes several times a piece's size for a moment.
_PIECE_BYTES = 32 << 20
_READERS = 4


def packed_bytes(tensor: Tensor) -> int:
    return math.prod(packed_shape(tensor.layout, tensor.rows, tensor.width)) * stored_type(tensor.layout).itemsize


def _pieces(tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, int, torch.Tensor]]:
    """Each tensor's bytes in whole panels, with their first row. A few are read ahead."""
    ahead: deque[Future[tuple[Tensor, int, torch.Tensor]]] = deque()

    def fetch(tensor: Tensor, start: int, stop: int) -> tuple[Tensor, int, torch.Tensor]:
        raw = tensor.read(start, stop)
        return tensor, start, torch.from_numpy(raw if raw.flags.writeable else raw.copy())

    with ThreadPoolExecutor(_READERS) as readers:
        for tensor in tensors:
            # Narrow codes take as much room as 4-bit ones while they are packed.
            rows = max(_PIECE_BYTES // (max(tensor.row_bytes, tensor.width // 2) * PANEL), 1) * PANEL
            for start in range(0, tensor.rows, rows):
                ahead.append(readers.submit(fetch, tensor, start, min(start + rows, tensor.rows)))
                if len(ahead) > _READERS:
                    yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


class Weights:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.matrices: dict[Tensor, torch.Tensor] = {}
        self.experts: CachedExperts | None = None
        # Adapters' factors, by the op that reads them, and each node's table of them. They go when their adapter does.
        self.factors: WeakKeyDictionary[LowRank, dict[type, torch.Tensor]] = WeakKeyDictionary()
        self.entries: WeakKeyDictionary[Factor, torch.Tensor] = WeakKeyDictionary()
        self._vectors: dict[Tensor | tuple[torch.dtype, tuple[float, ...]], torch.Tensor] = {}

    def load(self, tensors: Iterable[Tensor], progress: Progress | None = None) -> None:
        """Pack the matrices that are missing, or refuse before reading any."""
        missing = [tensor for tensor in dict.fromkeys(tensors) if tensor not in self.matrices]
        if not missing:
            return
        place, needed, free = self._device.place, sum(map(packed_bytes, missing)), self._device.free_bytes()
        if needed > free:
            numbers = f"its weights take {needed / 2**20:,.0f} MiB, and {free / 2**20:,.0f} MiB can be used"
            raise NoRoomError(f"the model does not fit on {self._device.name}: {numbers}")
        packed = {}
        for tensor in missing:
            shape = packed_shape(tensor.layout, tensor.rows, tensor.width)
            packed[tensor] = torch.empty(shape, dtype=stored_type(tensor.layout), device=place)
        done, total = 0, sum(tensor.nbytes for tensor in missing)
        for tensor, start, raw in _pieces(missing):
            records = pack(raw.to(place), tensor.layout, tensor.width)
            packed[tensor][start // PANEL : start // PANEL + len(records)] = records
            done += raw.numel()
            if progress:
                progress(done, total)
        self.matrices |= packed

    def vector(self, tensor: Tensor) -> torch.Tensor:
        """A small float tensor, as float32."""
        if tensor not in self._vectors:
            self._vectors[tensor] = torch.tensor(tensor.floats(), device=self._device.place)
        return self._vectors[tensor]

    def table(self, values: tuple[float, ...], dtype: torch.dtype) -> torch.Tensor:
        """Numbers from a model's settings."""
        if (dtype, values) not in self._vectors:
            self._vectors[dtype, values] = torch.tensor(values, dtype=dtype, device=self._device.place)
        return self._vectors[dtype, values]
