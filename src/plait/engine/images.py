"""Pictures as a model sees them: laid out when a request is made, and encoded only if their rows come to be needed."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.backends.base import Backend
from plait.batch import token_positions
from plait.errors import PlaitError, UnsupportedError
from plait.media.picture import Picture
from plait.quant.tensor import Tensor

if TYPE_CHECKING:
    from plait.models.vision.description import Vision
    from plait.models.vision.family import Grid

Encoded = list[NDArray[np.float32]]  # for each tile, [cells, input width]

# Remembering a picture's size saves decoding it at each turn of a conversation.
_KNOWN_SIZES = 4096


@dataclass(eq=False)
class Sight:
    """One picture in one prompt. The engine fills `rows` in."""

    picture: Picture
    vision: "Vision"
    backend: Backend
    pieces: Sequence["str | Grid"]
    rows: Encoded | None = None

    @property
    def layout(self) -> list[str | int]:
        return [piece if isinstance(piece, str) else piece.cells for piece in self.pieces]

    @property
    def tiles(self) -> list["Tile"]:
        grids = (piece for piece in self.pieces if not isinstance(piece, str))
        return [Tile(self, number, grid) for number, grid in enumerate(grids)]

    def encode(self, pause: Callable[[], None]) -> Encoded:
        """`pause` is called before each use of the backend."""
        from plait.runtime.stages import Runner

        encoder, run = self.vision.encoder, Runner(self.backend, pause)
        return [encoder.encode(tile, run) for tile in encoder.tiles(self.picture.pixels())]


class Tile(NamedTuple):
    """A run of a picture's rows."""

    sight: Sight
    number: int
    grid: "Grid"

    @property
    def rows(self) -> int:
        return self.grid.cells

    @property
    def causal(self) -> bool:
        return not self.sight.vision.family.bidirectional

    @property
    def advance(self) -> int:
        """How far past its first position text resumes."""
        offsets = self.sight.vision.family.offsets(self.grid)
        return self.rows if offsets is None else int(offsets[:, :3].max()) + 1

    def positions(self, first: int) -> NDArray[np.int32] | None:
        """[rows, 4], or None where they simply count on."""
        offsets = self.sight.vision.family.offsets(self.grid)
        return None if offsets is None else offsets + token_positions([first])


class Eyes:
    """A model's vision encoder, which `find` looks for on first use. `lack` is the error if there is none.

    `place` is asked once for a backend with room for the encoder's tensors.
    """

    def __init__(
        self, find: Callable[[], "Vision | None"], place: Callable[[Iterable[Tensor]], Backend], lack: str
    ) -> None:
        self._find, self._place = find, place
        self._backend: Backend | None = None
        self._lack = lack
        self._finding = threading.Lock()  # the backend would keep two copies of the weights
        self._remembering = threading.Lock()
        self._sizes: OrderedDict[bytes, tuple[int, int]] = OrderedDict()

    @property
    def vision(self) -> "Vision":
        with self._finding:
            if self._found is None:
                raise UnsupportedError(self._lack)
            return self._found

    @property
    def usable(self) -> bool:
        try:
            return self.vision is not None
        except PlaitError:
            return False

    def fewest_rows(self, picture: Picture) -> int:
        """What the picture takes at least, whichever way up it is. Nothing is decoded."""
        encoder, size = self.vision.encoder, picture.stored_size()
        layouts = encoder.layout(*size), encoder.layout(*size[::-1])
        return min(sum(piece.cells for piece in layout if not isinstance(piece, str)) for layout in layouts)

    def look(self, picture: Picture, number: int = 0) -> Sight:
        """`number` counts the pictures before it in its prompt. Whatever is wrong with the picture is raised here."""
        vision = self.vision
        size = self._sizes.get(picture.digest) or picture.pixels().size
        with self._remembering:
            self._sizes[picture.digest] = size
            self._sizes.move_to_end(picture.digest)
            if len(self._sizes) > _KNOWN_SIZES:
                self._sizes.popitem(last=False)
            backend = self._backend = self._backend or self._place(vision.tensors.values())
        return Sight(picture, vision, backend, vision.layout(*size, number))

    def close(self) -> None:
        if self._backend:
            self._backend.close()

    @cached_property
    def _found(self) -> "Vision | None":
        return self._find()
