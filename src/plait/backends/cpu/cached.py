"""The expert cache in RAM, in front of the file."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from plait.backends.cpu import system
from plait.backends.cpu.program import Fetch
from plait.backends.cpu.threads import Team
from plait.backends.cpu.weights import PIECE_BYTES, Packed, Weights
from plait.errors import NoRoomError
from plait.memory.experts import ExpertCache, Place, Stack
from plait.quant.tensor import Tensor


class CachedExperts:
    """Each stack's packed matrix is its shelf, so products read it as they would a whole stack."""

    def __init__(self, stacks: Sequence[Tensor], budget: int, weights: Weights, team: Team) -> None:
        self._stacks, self._weights, self._team = stacks, weights, team
        self._numbers = {tensor: number for number, tensor in enumerate(stacks)}
        shapes = [weights.shape(tensor) for tensor in stacks]
        self._panels = [panels // tensor.shape[0] for tensor, (panels, _, _) in zip(stacks, shapes, strict=True)]
        sizes = [panels * size for panels, (_, size, _) in zip(self._panels, shapes, strict=True)]
        self.cache = ExpertCache("cpu", [Stack(t.shape[0], n) for t, n in zip(stacks, sizes, strict=True)], budget)
        if (needed := self.cache.budget) > (free := system.free_memory()):
            raise NoRoomError(f"expert_cache needs {needed / 1e9:.2f} GB of memory, and {free / 1e9:.2f} GB is free")
        shelves = {size: system.reserve(slots * size, dense=True) for size, slots in self.cache.slots.items()}
        self._matrices = [
            Packed(shelves[size].reshape(-1, panel_bytes), blocks)
            for size, (_, panel_bytes, blocks) in zip(sizes, shapes, strict=True)
        ]
        for tensor, matrix in zip(stacks, self._matrices, strict=True):
            weights.matrices[tensor] = Packed(matrix.data, matrix.blocks, cached=True)
            # Compiled now, a kernel cannot hold up the first miss.
            weights.packer(tensor)

    def groups(self, fetches: Sequence[Fetch]) -> Iterator[bool]:
        """Point products that share a route at one group of experts after another. Yields whether it is the last."""
        stacks = [self._numbers[fetch.stack] for fetch in fetches]
        demand = fetches[0].demand.tolist()
        for group in self.cache.groups(list(dict.fromkeys(stacks)), demand, self._fill):
            for stack, fetch in zip(stacks, fetches, strict=True):
                fetch.homes[:] = group.homes(stack, len(demand))
            yield group.last

    def _fill(self, misses: list[Place]) -> None:
        pieces: list[tuple[Tensor, int, NDArray[np.uint8], int]] = []
        for stack, expert, slot in misses:
            matrix, panels = self._matrices[stack], self._panels[stack]
            target, step = matrix.data[slot * panels : (slot + 1) * panels], max(PIECE_BYTES // matrix.data.shape[1], 1)
            for first in range(0, panels, step):
                pieces.append(
                    (self._stacks[stack], expert * panels + first, target[first : first + step], matrix.blocks)
                )
        self._team.each(lambda item: self._weights.pack(*pieces[item]), len(pieces))
