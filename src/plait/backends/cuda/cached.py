"""The expert cache in a GPU's memory, in front of RAM. RAM holds every expert already packed, so a miss is one copy."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from plait.backends.cpu.system import free_memory
from plait.backends.cuda.device import Device
from plait.backends.cuda.packing import PANEL, pack, packed_shape, stored_type
from plait.backends.cuda.program import Call, Geometry, View, rows_in
from plait.errors import NoRoomError
from plait.memory.experts import ExpertCache, Place, Stack
from plait.quant.tensor import Tensor

_PIECE_BYTES = 32 << 20
_BLOCK_BYTES = 1 << 30


def _shape(stack: Tensor) -> tuple[int, int, int]:
    """That of one expert's packed matrix, which starts a panel of its own."""
    return packed_shape(stack.layout, *stack.shape[1:])


def _packed(stack: Tensor, place: torch.device) -> Iterator[torch.Tensor]:
    """Each expert's bytes. Packing takes many launches, so several are packed at once."""
    experts, height, width = stack.shape
    step = max(_PIECE_BYTES * experts // stack.nbytes, 1)
    for first in range(0, experts, step):
        raw = torch.tensor(stack.read(first * height, min(first + step, experts) * height), device=place)
        rows = pad(raw.view(-1, height, stack.row_bytes), (0, 0, 0, -height % PANEL))
        yield from pack(rows.flatten(0, 1), stack.layout, width).reshape(len(rows), -1).view(torch.uint8)


def _host_memory(sizes: Sequence[int], pinned: bool) -> Iterator[torch.Tensor]:
    """Room for each size. PyTorch rounds pinned memory up to a power of two, so it is taken in such blocks."""
    block, left = torch.empty(0, dtype=torch.uint8), sum(sizes)
    for size in sizes:
        if len(block) < size:
            length = max(1 << min(left, _BLOCK_BYTES).bit_length() - 1, 1 << (size - 1).bit_length())
            block = torch.empty(length, dtype=torch.uint8, pin_memory=pinned)
        yield block[:size]
        block, left = block[size:], left - size


class CachedExperts:
    def __init__(self, stacks: Sequence[Tensor], budget: int, device: Device) -> None:
        self._place, self._numbers = device.place, {tensor: number for number, tensor in enumerate(stacks)}
        sizes = [Stack(t.shape[0], math.prod(_shape(t)) * stored_type(t.layout).itemsize) for t in stacks]
        self.cache = ExpertCache(str(device.place), sizes, budget)
        for where, needed, free in (
            (device.name, self.cache.budget, device.free_bytes()),
            ("the host", self.cache.total, free_memory()),
        ):
            if needed > free:
                numbers = f"{needed / 2**20:,.0f} MiB on {where}, and {free / 2**20:,.0f} MiB can be used"
                raise NoRoomError(f"expert_cache needs {numbers}")
        shelves = {
            size: torch.empty((slots, size), dtype=torch.uint8, device=device.place)
            for size, slots in self.cache.slots.items()
        }
        self._shelves = [shelves[size] for _, size in sizes]
        # Products read a stack's shelf as they would the whole stack.
        self.matrices = {
            tensor: shelf.view(stored_type(tensor.layout)).view(-1, *_shape(tensor)[1:])
            for tensor, shelf in zip(stacks, self._shelves, strict=True)
        }
        room = _host_memory([size for experts, size in sizes for _ in range(experts)], device.real)
        self._stored = [[next(room).copy_(matrix) for matrix in _packed(tensor, device.place)] for tensor in stacks]

    @staticmethod
    def counting(choices: View, demand: list[int]) -> Call:
        """The call that waits for a route, and writes each expert's rows into `demand`."""

        def count(memory: torch.Tensor, geometry: Geometry) -> None:
            chosen = rows_in(memory, geometry).cpu().numpy().astype(np.intp)
            demand[:] = np.bincount(chosen.ravel(), minlength=len(demand)).tolist()

        return Call(count, None, tuple(choices), {})

    def in_groups(self, product: Call, stack: Tensor, demand: list[int]) -> Call:
        """The call that launches a product once for each group of the experts in `demand`."""
        launch = partial(self._launch, product.function[product.grid], self._numbers[stack], demand)
        return Call(launch, None, product.arguments, product.settings)

    def _launch(self, kernel: Any, stack: int, demand: list[int], *arguments: Any, **settings: Any) -> None:
        for group in self.cache.groups([stack], demand, self._fill):
            homes = torch.tensor(group.homes(stack, len(demand)), dtype=torch.int32)
            kernel(*arguments, **settings | {"homes": homes.to(self._place, non_blocking=True)})

    def _fill(self, misses: list[Place]) -> None:
        # A copy is queued behind the kernels that still read its slot.
        for stack, expert, slot in misses:
            self._shelves[stack][slot].copy_(self._stored[stack][expert], non_blocking=True)
