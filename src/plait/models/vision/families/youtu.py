"""Youtu-VL: SigLIP 2 with RoPE and windows, on one tile of the picture's own shape."""

import math
from dataclasses import replace

from PIL.Image import Image

from plait.models.hf.source import Draft
from plait.models.vision.families.qwen_vl import merger
from plait.models.vision.family import Grid, Parts, VisionFamily
from plait.models.vision.hf import NAMES, SIGLIP, source, translate_vit
from plait.models.vision.stage import Floats, Run
from plait.models.vision.vit import Vit
from plait.models.vision.whole import MERGE, MOST_PIXELS, ROPE_BASE, WINDOW, WholePicture

# Despite the key's name, the layers that have no window.
_FULL = "vision.wa_layer_indexes"
# The publisher's processor passes this bound, whatever preprocessor_config.json says.
_MOST_CELLS = 36_864 // MERGE**2


class Youtu(WholePicture):
    def __init__(self, parts: Parts) -> None:
        full = parts.settings.items(_FULL, int)
        vit = Vit(parts, rope=ROPE_BASE, windowed=lambda layer: layer not in full, resample=2, channels_last=True)
        super().__init__(parts, vit, _MOST_CELLS)
        self._window = parts.settings.integer(WINDOW, low=self.cell)
        self._merge = merger(parts, self.merged, vit.norm("mm.input_norm", rms=True, eps=1e-6), "mm.0", "mm.2")
        self.width = self._merge.width

    def grid(self, width: int, height: int) -> Grid:
        """Each side is rounded up to whole cells, at the first scale that fits, going down by fiftieths."""
        scale = 1.0
        while True:
            grid = Grid(*(max(math.ceil(side * scale / self.cell), 1) for side in (height, width)))
            if grid.cells <= max(self._most // self.cell**2, 1):
                return grid
            scale -= 0.02

    def encode(self, tile: Image, run: Run) -> Floats:
        return run(self._merge, self.windowed(tile, run, self._window))


def translate(draft: Draft) -> None:
    translate_vit(draft)
    vision, settings = draft.config.section("vision_config"), draft.settings
    patch, depth = settings["vision.patch_size"], settings["vision.block_count"]
    vision.expect("spatial_merge_size", MERGE)
    draft.config.section("preprocessor").expect("patch_size", patch)
    settings["vision.spatial_merge_size"] = MERGE
    settings[MOST_PIXELS] = _MOST_CELLS * (MERGE * patch) ** 2
    settings[WINDOW] = vision.integer("window_size", 8 * MERGE * patch)
    settings[_FULL] = vision.items("fullatt_block_indexes", int, sorted({*range(7, depth, 8), depth - 1}))


# Nothing depends on `image_size`, but mmproj files must have one.
_DEFAULTS = {"vision_config": {**SIGLIP, "image_size": 560}, "preprocessor": {"image_mean": 0.5, "image_std": 0.5}}
_SOURCE = replace(
    source("youtu_vl", translate, _DEFAULTS),
    names={**NAMES, "ln_q": "mm.input_norm", "mlp.{}": "mm.{}"},
    prefix=r"siglip2\.vision_model\.|merger\.",
)
YOUTU_VL = VisionFamily("youtuvl", Youtu, (_SOURCE,), "<|image_pad|>", ("<|vision_start|>", "<|vision_end|>"))
