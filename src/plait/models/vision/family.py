"""What a vision family provides, and what it is given to build that from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from PIL.Image import Image

from plait.formats.settings import Settings
from plait.graph.step import Ints
from plait.models.hf.source import Source
from plait.models.vision.stage import Floats, Run
from plait.models.weights import Weights


class Grid(NamedTuple):
    """One tile's rows in the prompt, which are its cells in reading order."""

    rows: int
    columns: int

    @property
    def cells(self) -> int:
        return self.rows * self.columns


class Encoder(Protocol):
    """A tile is a unit of work that depends on no other."""

    # Of the rows that `encode` gives.
    width: int

    def layout(self, width: int, height: int) -> Sequence[str | Grid]:
        """What takes the placeholder's place, for a picture of this size: a grid for each tile, in their order.

        The text may hold control markers, and must be tokenized as one with the text on either side.
        """

    def tiles(self, picture: Image) -> Sequence[Image]:
        """The picture, resized and cut up."""

    def encode(self, tile: Image, run: Run) -> Floats:
        """[the tile's cells, width]"""


@runtime_checkable
class Limited(Protocol):
    """An encoder whose pictures can be given a bound on their rows."""

    def limit(self, cells: int) -> None: ...


@runtime_checkable
class Labelled(Protocol):
    """An encoder whose layouts follow some text that depends on the picture's number in the prompt, from 0."""

    def label(self, number: int) -> str: ...


class Parts(NamedTuple):
    """An mmproj file's settings, without their "clip." prefix, and its tensors."""

    settings: Settings
    weights: Weights


@dataclass(frozen=True)
class VisionFamily:
    """One of llama.cpp's projector types, and the kinds of Hugging Face checkpoint that translate to it."""

    projector: str
    build: Callable[[Parts], Encoder]
    sources: tuple[Source, ...]
    # The marker that a chat template writes for a picture, and what the template puts before and after it.
    placeholder: str
    frame: tuple[str, str] = ("", "")
    # Whether a tile's rows all see each other.
    bidirectional: bool = False
    # M-RoPE: cell (r, c) of a grid at p is at (p, p + r, p + c, 0), and text resumes at p + max(rows, columns).
    multi_axis: bool = False
    # For such a model, another rule than M-RoPE's: what `offsets` gives.
    places: Callable[[Grid], Ints | None] | None = None
    # Whether a folder says how pictures are prepared. If not, the source's defaults do.
    has_preprocessor: bool = True
    # How the names start of tensors that files may hold, but that play no part.
    idle: tuple[str, ...] = ()

    def offsets(self, grid: Grid) -> Ints | None:
        """[cells, 4]: a tile's positions if it starts at 0, or None where they simply count on."""
        if self.places or not self.multi_axis:
            return self.places(grid) if self.places else None
        down, across = np.indices(grid, np.int32).reshape(2, -1)
        return np.stack([0 * down, down, across, 0 * down], axis=1)
