"""What Qwen-VL and its like share: one tile of the picture's own shape, whose patches merge in squares of four."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from plait.errors import FileError, InputError
from plait.graph.ops import require
from plait.graph.step import Ints
from plait.media.pixels import resize
from plait.models.hf.source import Draft, Source
from plait.models.rows import reorder
from plait.models.vision.family import Grid, Parts
from plait.models.vision.hf import CLIP_COLOURS, source, translate_vit
from plait.models.vision.stage import Floats, Run
from plait.models.vision.vit import Vit, in_blocks
from plait.quant.tensor import Tensor

# A cell, which becomes one row of the prompt, is this many patches each way.
MERGE = 2
ROPE_BASE = 10_000
FEWEST_PIXELS, MOST_PIXELS = "vision.image_min_pixels", "vision.image_max_pixels"
WINDOW = "vision.window_size"
_PIXEL_LIMIT = 1 << 25
# transformers refuses a picture with a side more than this many times the other.
_THINNEST = 200

_NAMES = MappingProxyType(
    {
        "patch_embed.proj": "v.patch_embd",
        "blocks.{}.norm1": "v.blk.{}.ln1",
        "blocks.{}.attn.qkv": "v.blk.{}.attn_qkv",
        "blocks.{}.attn.proj": "v.blk.{}.attn_out",
        "blocks.{}.norm2": "v.blk.{}.ln2",
        "blocks.{}.mlp.gate_proj": "v.blk.{}.ffn_gate",
        **{f"blocks.{{}}.mlp.{name}": "v.blk.{}.ffn_up" for name in ("fc1", "linear_fc1", "up_proj")},
        **{f"blocks.{{}}.mlp.{name}": "v.blk.{}.ffn_down" for name in ("fc2", "linear_fc2", "down_proj")},
    }
)


class WholePicture:
    """All of an encoder but `encode`."""

    def __init__(self, parts: Parts, vit: Vit, most_cells: int = 4096) -> None:
        settings, self.vit, self.cell = parts.settings, vit, MERGE * vit.patch
        settings.expect("vision.spatial_merge_size", MERGE)
        # llama.cpp's converter leaves the bounds out, and these are the ones that it then uses.
        self._most = settings.integer(MOST_PIXELS, most_cells * self.cell**2, high=_PIXEL_LIMIT)
        self._fewest = settings.integer(FEWEST_PIXELS, min(8 * self.cell**2, self._most), high=self._most)
        self._strict = False
        self.merged = MERGE**2 * vit.width

    def limit(self, cells: int) -> None:
        """Replace the upper bound with one that holds even where transformers' rounding would pass it."""
        if cells > (most := _PIXEL_LIMIT // self.cell**2):
            raise InputError(f"image_max_tokens may be at most {most} for this model, not {cells}")
        self._most, self._strict = cells * self.cell**2, True
        self._fewest = min(self._fewest, self._most)

    def grid(self, width: int, height: int) -> Grid:
        """The nearest whole number of cells each way, scaled into the bounds with the rounding of transformers."""
        cell, sides = self.cell, (height, width)
        counts = [round(side / cell) for side in sides]
        shrink = math.sqrt(height * width / self._most)
        largest = [max(math.floor(side / shrink / cell), 1) for side in sides]
        if math.prod(counts) * cell**2 > self._most:
            counts = largest
        elif math.prod(counts) * cell**2 < self._fewest:
            grow = math.sqrt(self._fewest / (height * width))
            counts = [math.ceil(side * grow / cell) for side in sides]
            if self._strict and math.prod(counts) * cell**2 > self._most:
                counts = largest
        if self._strict or max(sides) > _THINNEST * min(sides):
            # The short side cannot shrink below one cell, so the long one must keep the bound.
            counts = [min(count, max(self._most // cell**2, 1)) for count in counts]
        return Grid(*counts)

    def layout(self, width: int, height: int) -> list[Grid]:
        return [self.grid(width, height)]

    def tiles(self, picture: Image) -> list[Image]:
        rows, columns = self.grid(*picture.size)
        return [resize(picture, columns * self.cell, rows * self.cell, self.vit.resample)]

    def patch_grid(self, tile: Image) -> Grid:
        return Grid(tile.height // self.vit.patch, tile.width // self.vit.patch)

    def windowed(self, tile: Image, run: Run, pixels: int) -> Floats:
        """Each cell's patches side by side, after layers whose windows are the whole cells within so many pixels."""
        grid, side = self.patch_grid(tile), pixels // self.cell * MERGE
        patches, places = by_cell(self.vit.embed(tile, run), grid)
        # Each window's patches are brought together, and then put back.
        windows = places[:, 0] // side * -(-grid.columns // side) + places[:, 1] // side
        order = np.argsort(windows, kind="stable")
        (patches,) = self.vit.layers(patches[order], run, places[order], np.bincount(windows).tolist())
        return patches[np.argsort(order)].reshape(-1, self.merged)


def by_cell(patches: Floats, grid: Grid) -> tuple[Floats, Ints]:
    """The patches, with each cell's together, and their rows and columns."""
    places = np.indices(grid, np.int32).reshape(2, -1).T
    return in_blocks(patches, grid.columns, MERGE), in_blocks(places, grid.columns, MERGE)


# From a table's side and a count of patches, the weights [count, side] of the table's entries for each patch.
Filter = Callable[[int, int], NDArray[np.float64]]


class PositionTable:
    """A square of learned positions, stretched over a picture's patches."""

    def __init__(self, table: Tensor, weights: Filter) -> None:
        self._table, self._weights, self._side = table, weights, math.isqrt(table.rows)
        require(self._side**2 == table.rows, f"{table.name} has {table.rows} rows, which is no square")

    def over(self, grid: Grid) -> Floats:
        side, width = self._side, self._table.width
        down, across = (self._weights(side, count).astype(np.float32) for count in grid)
        stretched = down @ self._table.floats().reshape(side, -1)
        return (across @ stretched.reshape(-1, side, width)).reshape(-1, width)


def translate_whole(draft: Draft, *, frames_counted: int = 1) -> None:
    """`frames_counted` is how many times the processor's bounds count a still picture's pixels."""
    translate_vit(draft)
    vision, preprocessor = draft.config.section("vision_config"), draft.config.section("preprocessor")
    vision.expect("spatial_merge_size", MERGE)
    vision.section("rope_parameters").expect("rope_theta", ROPE_BASE)
    preprocessor.expect("merge_size", MERGE)
    preprocessor.expect("patch_size", draft.settings["vision.patch_size"])
    size = preprocessor.section("size")
    for ours, old, new in ((FEWEST_PIXELS, "min_pixels", "shortest_edge"), (MOST_PIXELS, "max_pixels", "longest_edge")):
        pixels = preprocessor.integer(old) if old in preprocessor else size.integer(new, vision.integer(old))
        draft.settings[ours] = pixels // frames_counted
    draft.settings["vision.spatial_merge_size"] = MERGE

    # The kernel spans two frames of video, and GGUF stores one for each.
    if kernel := draft.tensors.pop("v.patch_embd.weight", None):
        if len(kernel.shape) != 5 or kernel.shape[2] != 2:
            raise FileError(f"the patch embedding is {list(kernel.shape)}, and must span two frames")
        rows = np.arange(kernel.rows).reshape(kernel.shape[:-1])
        for frame, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1")):
            shape = (*kernel.shape[:2], *kernel.shape[3:])
            draft.add(name, replace(reorder(kernel, rows[:, :, frame].ravel()), shape=shape))


def whole_source(
    model_type: str, translate: Callable[[Draft], None], names: Mapping[str, str], **vision: Any
) -> Source:
    """`vision` is what transformers assumes, with its processor's bounds as `min_pixels` and `max_pixels`."""
    defaults = {"vision_config": vision, "preprocessor": dict(CLIP_COLOURS)}
    return replace(source(model_type, translate, defaults), names={**_NAMES, **names})
