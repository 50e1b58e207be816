"""The tensors that hold one state: keys and values in the layout that kernels/attention.py describes, or slots."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from plait.graph.state import PAGE, Paged, Recurrent, State
from plait.quant.layouts import F16, Q8_0, Layout


class Pages:
    def __init__(self, state: Paged, capacity: int, kv_type: Layout, place: torch.device) -> None:
        state.check_type(kv_type)
        self.width = state.heads * sum(state.stored_widths)
        # A saved entry is padded, so that its rows have equal shares.
        self._entries, self._bytes, self._share = (
            PAGE // state.span,
            state.entry_bytes(kv_type),
            state.row_bytes(kv_type),
        )
        dtype = torch.float16 if kv_type == F16 else torch.int8
        self.codes = torch.empty((capacity, self._entries * self.width), dtype=dtype, device=place)
        self.scales: torch.Tensor | None = None
        if kv_type == Q8_0:
            self.scales = torch.empty((capacity, self.codes.shape[1] // 32), dtype=torch.float16, device=place)

    def copy(self, source: int, target: int) -> None:
        for tensor in (self.codes, self.scales):
            if tensor is not None:
                tensor[target] = tensor[source]

    def read(self, pages: Sequence[int]) -> NDArray[np.uint8]:
        found = self.codes[list(pages)].view(torch.uint8)
        if self.scales is not None:
            found = torch.cat([self.scales[list(pages)].view(torch.uint8).view(-1, 2), found.view(-1, 32)], dim=1)
        entries = found.view(len(pages) * self._entries, self._bytes).cpu().numpy()
        padding = self._share * PAGE // self._entries - self._bytes
        return np.pad(entries, ((0, 0), (0, padding))).reshape(len(pages) * PAGE, self._share)

    def write(self, pages: Sequence[int], rows: NDArray[np.uint8]) -> None:
        entries = rows.reshape(len(pages) * self._entries, self._share * PAGE // self._entries)[:, : self._bytes]
        given = torch.tensor(np.ascontiguousarray(entries), device=self.codes.device)
        parts = [(self.codes, given)]
        if self.scales is not None:
            blocks = given.view(-1, Q8_0.block_bytes)
            parts = [(self.scales, blocks[:, :2]), (self.codes, blocks[:, 2:])]
        for tensor, part in parts:
            tensor[list(pages)] = part.contiguous().view(tensor.dtype).view(len(pages), tensor.shape[1])


class Slots:
    def __init__(self, state: Recurrent, capacity: int, place: torch.device) -> None:
        self.floats = torch.zeros((capacity, state.size), dtype=torch.float32, device=place)

    def read(self, slots: Sequence[int]) -> NDArray[np.uint8]:
        return self.floats[list(slots)].view(torch.uint8).cpu().numpy()

    def write(self, slots: Sequence[int], rows: NDArray[np.uint8]) -> None:
        self.floats.view(torch.uint8)[list(slots)] = torch.tensor(rows, device=self.floats.device)


class Memory(NamedTuple):
    """All of one context's states."""

    pages: dict[Paged, Pages]
    slots: dict[Recurrent, Slots]

    def of(self, state: State) -> Pages | Slots:
        return self.pages[state] if isinstance(state, Paged) else self.slots[state]
