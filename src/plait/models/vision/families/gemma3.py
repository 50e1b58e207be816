"""Gemma 3: SigLIP on the picture stretched to a square, then averages of blocks of patches."""

import math
from typing import Any

from PIL.Image import Image

from plait.graph.ops import Linear, require
from plait.media.pixels import resize
from plait.models.hf.norms import add_one
from plait.models.hf.source import Draft
from plait.models.rows import transposed, unpacked
from plait.models.vision.family import Grid, Parts, VisionFamily
from plait.models.vision.hf import SIGLIP, expect_square, source, translate_vit
from plait.models.vision.stage import Floats, Run, Stage
from plait.models.vision.vit import Vit, in_blocks

_START, _POOL = "<start_of_image>", "vision.projector.scale_factor"


class Gemma3:
    def __init__(self, parts: Parts) -> None:
        self._vit = vit = Vit(parts, resample=2)
        self._side, self._pool = vit.image_size // vit.patch, parts.settings.integer(_POOL, 4)
        require(self._side % self._pool == 0, f"cannot pool {self._side} patches by {self._pool}")
        self._table = vit.position_table(self._side**2)
        self.width = parts.settings.integer("vision.projection_dim")
        norm = vit.norm("mm.soft_emb_norm", rms=True)
        # Unlike other matrices, this one has a row for each input.
        stored = parts.weights.matrix("mm.input_projection.weight", vit.width, self.width, exact=True)
        self._project = Stage(vit.width, lambda x: Linear(norm(x), transposed(unpacked(stored))))

    def layout(self, width: int, height: int) -> list[str | Grid]:
        side = self._side // self._pool
        return [f"\n\n{_START}", Grid(side, side), "<end_of_image>\n\n"]

    def tiles(self, picture: Image) -> list[Image]:
        return [resize(picture, self._vit.image_size, self._vit.image_size, self._vit.resample)]

    def encode(self, tile: Image, run: Run) -> Floats:
        (rows,) = self._vit.layers(self._vit.embed(tile, run) + self._table.floats(), run)
        blocks = in_blocks(rows, self._side, self._pool).reshape(-1, self._pool**2, self._vit.width)
        return run(self._project, blocks.mean(axis=1))


def translate(draft: Draft) -> None:
    translate_vit(draft)
    config, size = draft.config, draft.settings["vision.image_size"]
    config.section("vision_config").expect("model_type", "siglip_vision_model")
    config.section("preprocessor").expect("do_pan_and_scan", False)
    expect_square(config.section("preprocessor"), "size", size)
    side, cells = size // draft.settings["vision.patch_size"], config.integer("mm_tokens_per_image", 256)
    pool = side // math.isqrt(cells)
    if not pool or pool**2 * cells != side**2:
        config.malformed("mm_tokens_per_image", f"the square of a divisor of {side}", cells)
    draft.settings[_POOL] = pool
    add_one(draft, r"mm\.soft_emb_norm\.weight")


_DEFAULTS: dict[str, Any] = {"vision_config": dict(SIGLIP), "preprocessor": {"image_mean": 0.5, "image_std": 0.5}}
GEMMA3 = VisionFamily("gemma3", Gemma3, (source("gemma3", translate, _DEFAULTS),), _START, bidirectional=True)
