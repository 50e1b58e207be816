"""A step as the device reads it: padded to one of a few shapes, with all its integers in one array."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from plait.backends.cuda.program import Buffer, Geometry, Staging, View
from plait.graph.state import PAGE, Paged
from plait.graph.step import Ints, Step

# Attention takes this many consecutive rows of a sequence together: few when generating, many when reading.
SHORT_TILE = 4
TALL_TILE = 32
_LEAST_PAGES = 1 << 14


class Shape(NamedTuple):
    """Steps of one shape run the same launches. Rows past a step's own compute rubbish that nothing reads."""

    rows: int
    outputs: int
    tile: int
    tiles: int
    pages: int
    embedded: bool
    windowed: bool = False  # states with a window have page tables of their own
    runs: int = 0  # counted only for recurrent state


def _bucket(count: int) -> int:
    """Powers of two up to 64, and then its multiples."""
    return count and (1 << (count - 1).bit_length() if count <= 64 else -(-count // 64) * 64)


def shape_of(step: Step) -> Shape:
    rows, counts = _bucket(len(step.tokens)), step.runs[:, 1].tolist()
    tile = TALL_TILE if len(step.tokens) > 2 * SHORT_TILE * len(counts) else SHORT_TILE
    tiles = _bucket(sum(-(-count // tile) for count in counts))
    windowed = step.window_pages is not None
    pages = max(1 << len(step.pages).bit_length() + windowed, _LEAST_PAGES)
    runs = 0 if step.slots is None else _bucket(len(counts))
    return Shape(rows, _bucket(len(step.outputs)), tile, tiles, pages, bool(len(step.embeddings)), windowed, runs)


def _sight(step: Step) -> Ints:
    tables = step.runs[:, 2].repeat(step.runs[:, 1])
    # Only the rows of a bidirectional span share an end.
    opens = np.diff(step.ends, prepend=0) != 0
    opens[step.runs[:, 0]] = True
    windows = tables if step.window_pages is None else tables + len(step.pages)
    return np.stack([step.indices, step.ends, tables, windows, step.indices[opens][opens.cumsum() - 1]], axis=1)


class Inputs:
    """Views of one shape's arrays. A tile is its first row, row count, page table, first index and last end."""

    def __init__(self, shape: Shape, staging: Staging) -> None:
        self.shape, self._staging = shape, staging
        sizes = dict.fromkeys(("tokens", "tags", "ends", "slots", "earlier_slots"), (shape.rows, 1))
        # The page tables come last, so that their unused room is never sent.
        sizes |= {"positions": (shape.rows, 4), "outputs": (shape.outputs, 1), "tiles": (shape.tiles, 5)}
        sizes["sight"] = (shape.rows, 5)
        if shape.windowed:
            sizes |= {"window_slots": sizes["slots"], "window_tiles": sizes["tiles"]}
        if shape.runs:
            sizes |= {"runs": (shape.runs, 3), "carries": (shape.rows, 2)}
        sizes["pages"] = (shape.pages, 1)
        # Each starts on a 16-byte boundary, for which kernels are compiled.
        starts = list(accumulate((-(-count * width // 4) * 4 for count, width in sizes.values()), initial=0))
        self._pages_start = starts[-2]
        self._host = torch.zeros(starts[-1], dtype=torch.int32)
        self._sent = torch.zeros_like(self._host, device=staging.place)
        self._arrays: dict[str, Ints] = {}
        self.views: dict[str, View] = {}
        for (name, (count, width)), start in zip(sizes.items(), starts, strict=False):
            array = self._host.numpy()[start : start + count * width]
            self._arrays[name] = array.reshape(count, width) if width > 1 else array
            self.views[name] = View(self._sent[start:], Geometry(width, width))
        self._embeddings: torch.Tensor | None = None
        self._scales: torch.Tensor | None = None
        self._looks_back = self._sparse = False

    def embeddings(self, width: int) -> View | None:
        if not self.shape.embedded:
            return None
        if self._embeddings is None:
            self._embeddings = self._staging.tensor("embeddings", Buffer(self.shape.rows, width, torch.float32))
        return View(self._embeddings, Geometry(width, width))

    def scales(self, width: int) -> View:
        if self._scales is None:
            self._scales = torch.zeros((self.shape.rows, width), device=self._sent.device)
        return View(self._scales, Geometry(width, width))

    def earlier_slots(self) -> View:
        """The slot of the row before each one in its sequence, or -1. It is sent only once it has been asked for."""
        self._looks_back = True
        return self.views["earlier_slots"]

    def sight(self) -> View:
        """Each row's index, its end, its page table, its window's, and the index at which its span starts."""
        self._sparse = True
        return self.views["sight"]

    def view(self, name: str, state: Paged) -> View:
        """The "slots" or "tiles" in a state's pool."""
        return self.views[f"window_{name}" if state.window and self.shape.windowed else name]

    def send(self, step: Step) -> None:
        entries, pages = step.runs[:, 2].repeat(step.runs[:, 1]) + step.indices // PAGE, step.pages
        slots = pages[entries] * PAGE + step.indices % PAGE
        arrays = {"tokens": step.tokens, "tags": step.tags, "ends": step.ends, "slots": slots}
        arrays |= {"positions": step.positions, "outputs": step.outputs, "tiles": self._tiles(step)}
        if self._looks_back:
            earlier = np.where(step.indices % PAGE, slots, (pages[entries - 1] + 1) * PAGE) - 1
            arrays["earlier_slots"] = np.where(step.indices, earlier, -1)
        if self._sparse:
            arrays["sight"] = _sight(step)
        if step.window_pages is not None:
            arrays["window_slots"] = step.window_pages[entries] * PAGE + step.indices % PAGE
            arrays["window_tiles"] = arrays["tiles"] + np.array([0, 0, len(pages), 0, 0], np.int32)
            pages = np.concatenate([pages, step.window_pages])
        if step.slots is not None:
            arrays |= {"runs": step.runs, "carries": step.slots}
        for name, values in arrays.items():
            self._arrays[name][: len(values)] = values
            self._arrays[name][len(values) :] = -1 if name.endswith("slots") else 0
        self._arrays["pages"][: len(pages)] = pages
        used = self._pages_start + len(pages)
        # The driver has copied unpinned memory by the time it returns, so the next step may overwrite it.
        self._sent[:used].copy_(self._host[:used], non_blocking=True)
        if self._scales is not None and step.scales is not None:
            self._scales[: len(step.scales)].copy_(torch.from_numpy(step.scales), non_blocking=True)
        if self._embeddings is not None:
            self._embeddings[: len(step.embeddings)] = torch.tensor(step.embeddings)

    def _tiles(self, step: Step) -> Ints:
        tile, indices, ends = self.shape.tile, step.indices.tolist(), step.ends.tolist()
        found = []
        for first, count, table in step.runs.tolist():
            for start in range(first, first + count, tile):
                stop = min(start + tile, first + count)
                found.append((start, stop - start, table, indices[start], ends[stop - 1]))
        return np.array(found, np.int32)
