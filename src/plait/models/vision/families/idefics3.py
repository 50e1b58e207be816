"""Idefics3 and SmolVLM: SigLIP on square tiles of the picture and on the whole of it, then a pixel shuffle."""

import math
from functools import cached_property
from typing import Any

from PIL.Image import Image

from plait.graph.ops import require
from plait.media.pixels import resize
from plait.models.blocks.linear import projection
from plait.models.hf.source import Draft
from plait.models.vision.family import Grid, Parts, VisionFamily
from plait.models.vision.hf import source, translate_vit
from plait.models.vision.stage import Floats, Run, Stage
from plait.models.vision.vit import MAX_SIDE, Vit, in_blocks

_FENCE = "<fake_token_around_image>"
_SHUFFLE, _LONGEST, _SPLIT = "vision.projector.scale_factor", "vision.preproc_image_size", "vision.plait.split"


class Idefics3:
    def __init__(self, parts: Parts) -> None:
        settings = parts.settings
        self._vit = vit = Vit(parts, resample=1)
        self._side, self._shuffle = vit.image_size // vit.patch, settings.integer(_SHUFFLE)
        require(self._side % self._shuffle == 0, f"cannot shuffle {self._side} patches by {self._shuffle}")
        # Files from before llama.cpp split pictures give no size to split at.
        self._longest = settings.integer(_LONGEST, vit.image_size, high=MAX_SIDE)
        self._split = settings.flag(_SPLIT, True)
        self._table = vit.position_table(self._side**2)
        inputs = vit.width * self._shuffle**2
        self._project = Stage(inputs, projection(parts.weights, "mm.model.fc", inputs, None))
        self.width = self._project.width

    def _sizes(self, width: int, height: int) -> list[tuple[int, int]]:
        """The picture is scaled to its longest edge, then stretched to whole tiles, rounding as transformers does."""

        def scaled(longest: int) -> int:
            return int(longest / (width / height)) if wide else int(longest * (width / height))

        tile, wide = self._vit.image_size, width >= height
        short = scaled(self._longest)
        short = max(short + short % 2, 1)
        width, height = first = (self._longest, short) if wide else (short, self._longest)
        if not self._split:
            return [first, (tile, tile)]
        wide = width >= height
        long = math.ceil(max(first) / tile) * tile
        short = max(math.ceil(scaled(long) / tile), 1) * tile
        return [first, (long, short) if wide else (short, long)]

    def layout(self, width: int, height: int) -> list[str | Grid]:
        columns, rows = (side // self._vit.image_size for side in self._sizes(width, height)[-1])
        grid = Grid(self._side // self._shuffle, self._side // self._shuffle)
        if rows == columns == 1:
            return [f"{_FENCE}<global-img>", grid, _FENCE]
        pieces: list[str | Grid] = []
        for row in range(rows):
            for column in range(columns):
                newline = "\n" if row and not column else ""
                pieces += [f"{newline}{_FENCE}<row_{row + 1}_col_{column + 1}>", grid]
        return [*pieces, f"\n\n{_FENCE}<global-img>", grid, _FENCE]

    def tiles(self, picture: Image) -> list[Image]:
        size, resample = self._vit.image_size, self._vit.resample
        for width, height in self._sizes(*picture.size):
            picture = resize(picture, width, height, resample)
        if height == width == size:
            return [picture]
        cut = [picture.crop((x, y, x + size, y + size)) for y in range(0, height, size) for x in range(0, width, size)]
        return [*cut, resize(picture, size, size, resample)]

    @cached_property
    def _positions(self) -> Floats:
        return self._table.floats()

    def encode(self, tile: Image, run: Run) -> Floats:
        (rows,) = self._vit.layers(self._vit.embed(tile, run) + self._positions, run)
        return run(self._project, in_blocks(rows, self._side, self._shuffle).reshape(-1, self._project.inputs))


def translate(draft: Draft) -> None:
    translate_vit(draft)
    preprocessor, size = draft.config.section("preprocessor"), draft.settings["vision.image_size"]
    preprocessor.section("max_image_size").expect("longest_edge", size)
    draft.settings[_SHUFFLE] = draft.config.integer("scale_factor", 2)
    draft.settings[_LONGEST] = preprocessor.section("size").integer("longest_edge", 4 * size)
    draft.settings[_SPLIT] = preprocessor.flag("do_image_splitting", True)


_DEFAULTS: dict[str, Any] = {
    "vision_config": {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "image_size": 224,
        "patch_size": 32,
        "hidden_act": "gelu_pytorch_tanh",
    },
    "preprocessor": {"image_mean": 0.5, "image_std": 0.5},
}
IDEFICS3 = VisionFamily(
    "idefics3", Idefics3, tuple(source(name, translate, _DEFAULTS) for name in ("idefics3", "smolvlm")), "<image>"
)
