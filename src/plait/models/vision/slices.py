"""What MiniCPM-V's encoders share: SigLIP on an overview of the picture, and then on a grid of its slices."""

import math

import numpy as np
from PIL.Image import Image

from plait.media.pixels import resize
from plait.models.hf.source import Draft
from plait.models.vision.family import Grid, Parts
from plait.models.vision.hf import translate_vit
from plait.models.vision.stage import Floats, Run
from plait.models.vision.vit import Vit
from plait.models.vision.whole import PositionTable

_MOST, _NUMBERED = "vision.max_slice_nums", "vision.plait.image_ids"
_SLICE_LIMIT = 256
Size = tuple[int, int]


def _nearest(side: int, count: int) -> np.ndarray:
    return np.eye(side)[side * np.arange(count) // count]


def _whole(length: float, unit: int) -> int:
    return max(round(length / unit), 1) * unit


class Sliced:
    """All of an encoder but `cells` and `encode`. A tile's sides are multiples of `merge` patches.

    With `nested`, as in version 2.5, each slice is marked as a picture, and the slices' marks go round them all.
    """

    def __init__(self, parts: Parts, vit: Vit, merge: int = 1, *, nested: bool = False) -> None:
        self.vit, self._unit, self._nested = vit, merge * vit.patch, nested
        self._most = parts.settings.integer(_MOST, 9, high=_SLICE_LIMIT)
        self._numbered = parts.settings.flag(_NUMBERED, not nested)
        self._positions = PositionTable(vit.position_table(), _nearest)

    def cells(self, width: int, height: int) -> Grid:
        """The rows of a tile of this size."""
        raise NotImplementedError

    def _scaled(self, width: float, height: float) -> Size:
        """The same shape, with about the area of the encoder's square."""
        ratio = width / height
        height = int(self.vit.image_size / math.sqrt(ratio))
        return _whole(int(height * ratio), self._unit), _whole(height, self._unit)

    def _slices(self, width: int, height: int) -> tuple[Grid, Size]:
        """The grid that is nearest to the picture's shape, which is empty for a small one, and each slice's size."""
        wanted = min(math.ceil(width * height / self.vit.image_size**2), self._most)
        if wanted <= 1:
            return Grid(0, 0), (0, 0)
        counts = range(max(wanted - 1, 2), min(wanted + 1, self._most) + 1)
        grids = [Grid(rows, count // rows) for count in counts for rows in range(1, count + 1) if count % rows == 0]
        shape = math.log(width / height)
        rows, columns = best = min(
            grids, key=lambda grid: (abs(shape - math.log(grid.columns / grid.rows)), -grid.rows)
        )
        return best, self._scaled(_whole(width, columns) / columns, _whole(height, rows) / rows)

    def label(self, number: int) -> str:
        return f"<image_id>{number}</image_id>" if self._numbered else ""

    def layout(self, width: int, height: int) -> list[str | Grid]:
        (rows, columns), size = self._slices(width, height)
        mark, slices = "image" if self._nested else "slice", list[str | Grid]()
        for row in range(rows):
            slices += ["\n"] * (row > 0) + [f"<{mark}>", self.cells(*size), f"</{mark}>"] * columns
        if slices and self._nested:
            slices = ["<slice>", *slices, "</slice>"]
        return ["<image>", self.cells(*self._scaled(width, height)), "</image>", *slices]

    def tiles(self, picture: Image) -> list[Image]:
        ((rows, columns), (width, height)), resample = self._slices(*picture.size), self.vit.resample
        overview = resize(picture, *self._scaled(*picture.size), resample)
        if not rows:
            return [overview]
        whole = resize(picture, columns * width, rows * height, resample)
        corners = ((column * width, row * height) for row in range(rows) for column in range(columns))
        return [overview, *(whole.crop((x, y, x + width, y + height)) for x, y in corners)]

    def embed(self, tile: Image, run: Run) -> tuple[Floats, Grid]:
        """The patches with their positions, and their grid."""
        grid = Grid(tile.height // self.vit.patch, tile.width // self.vit.patch)
        return self.vit.embed(tile, run) + self._positions.over(grid), grid


def translate_sliced(draft: Draft) -> None:
    translate_vit(draft)
    preprocessor, settings = draft.config.section("preprocessor"), draft.settings
    draft.config.expect("drop_vision_last_layer", False)
    preprocessor.expect("patch_size", settings["vision.patch_size"])
    # The config's size is that of the position table, and an mmproj's is that of a slice.
    settings["vision.image_size"] = preprocessor.integer("scale_resolution", 448)
    settings[_MOST] = preprocessor.integer("max_slice_nums", 9) if preprocessor.flag("slice_mode", True) else 1
    settings[_NUMBERED] = preprocessor.flag("use_image_id", True)
