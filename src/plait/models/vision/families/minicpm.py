"""MiniCPM-V 4.6, which merges squares of four patches twice: once between two layers, and once after the last."""

from dataclasses import replace
from types import MappingProxyType

from PIL.Image import Image

from plait.graph.ops import Activate
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import pre_norm
from plait.models.hf.source import Draft
from plait.models.vision.families.qwen_vl import merger
from plait.models.vision.family import Grid, Parts, VisionFamily
from plait.models.vision.hf import NAMES, SIGLIP, source
from plait.models.vision.slices import Sliced, translate_sliced
from plait.models.vision.stage import Floats, Run, Stage
from plait.models.vision.vit import Vit, in_blocks

# The side of a cell in patches, and the layer that the first merger follows.
_MERGE, _AFTER = "vision.projector.scale_factor", "vision.wa_layer_indexes"
_EARLY = "v.vit_merger"
_NAMES = MappingProxyType(
    {
        **NAMES,
        **{f"vit_merger.self_attn.{part}_proj": f"{_EARLY}.attn_{part}" for part in ("q", "k", "v", "out")},
        "vit_merger.layer_norm1": f"{_EARLY}.ln1",
        "vit_merger.pre_norm": f"{_EARLY}.ds_ln",
        "vit_merger.linear_1": f"{_EARLY}.ds_ffn_up",
        "vit_merger.linear_2": f"{_EARLY}.ds_ffn_down",
        "pre_norm": "mm.input_norm",
        "linear_1": "mm.up",
        "linear_2": "mm.down",
    }
)


class _EarlyMerger:
    """Each square's four patches attend to each other. Then they become their mean, plus a network's result."""

    def __init__(self, parts: Parts, vit: Vit) -> None:
        inputs = 4 * vit.width
        self._mix = Stage(vit.width, pre_norm(vit.norm(f"{_EARLY}.ln1"), vit.attention(f"{_EARLY}.attn")))
        norm, up = vit.norm(f"{_EARLY}.ds_ln", inputs), projection(parts.weights, f"{_EARLY}.ds_ffn_up", inputs, None)
        down = projection(parts.weights, f"{_EARLY}.ds_ffn_down", up.weight.rows, vit.width)
        self._feed = Stage(inputs, lambda x: down(Activate("gelu_tanh", up(norm(x)))))

    def __call__(self, rows: Floats, columns: int, run: Run) -> Floats:
        count = len(rows) // 4
        squares = run(self._mix, in_blocks(rows, columns, 2), None, [4] * count).reshape(count, 4, -1)
        merged: Floats = run(self._feed, squares.reshape(count, -1)) + squares.mean(axis=1)
        return merged


class MiniCpm(Sliced):
    def __init__(self, parts: Parts) -> None:
        settings, vit = parts.settings, Vit(parts)
        merge = settings.choice(_MERGE, {2: 2, 4: 4}, 4)
        super().__init__(parts, vit, merge)
        (self._after,) = settings.items(_AFTER, int, [6], count=1)
        if merge == 4 and not 0 <= self._after < vit.depth - 1:
            settings.malformed(_AFTER, f"a layer from 0 to {vit.depth - 2}", self._after)
        self._early = _EarlyMerger(parts, vit) if merge == 4 else None
        inputs = 4 * vit.width
        self._late = merger(parts, inputs, vit.norm("mm.input_norm", inputs, eps=1e-6), "mm.up", "mm.down")
        self.width = self._late.width

    def cells(self, width: int, height: int) -> Grid:
        return Grid(height // self._unit, width // self._unit)

    def encode(self, tile: Image, run: Run) -> Floats:
        (rows, (_, columns)), first = self.embed(tile, run), 0
        if self._early:
            first = self._after + 1
            (rows,) = self.vit.layers(rows, run, only=range(first))
            rows, columns = self._early(rows, columns, run), columns // 2
        (rows,) = self.vit.layers(rows, run, only=range(first, self.vit.depth))
        return run(self._late, in_blocks(rows, columns, 2).reshape(-1, self._late.inputs))


def translate(draft: Draft) -> None:
    translate_sliced(draft)
    config = draft.config
    config.expect("merger_times", 1)
    for section, key in ((config, "merge_kernel_size"), (config.section("vision_config"), "window_kernel_size")):
        if (size := section.items(key, int, [2, 2])) != [2, 2]:
            section.malformed(key, "[2, 2]", size)
    mode = config.text("downsample_mode", "16x")
    draft.settings[_MERGE] = config.section("preprocessor").choice("downsample_mode", {"4x": 2, "16x": 4}, mode)
    draft.settings[_AFTER] = [config.integer("insert_layer_id", 6, low=0)]


_DEFAULTS = {"vision_config": dict(SIGLIP), "preprocessor": {"image_mean": 0.5, "image_std": 0.5}}
_SOURCE = replace(
    source("minicpmv4_6", translate, _DEFAULTS), names=_NAMES, prefix=r"(model\.)?(vision_tower|merger\.mlp\.0)\."
)
MINICPM_V46 = VisionFamily(
    "minicpmv4_6", MiniCpm, (_SOURCE,), "<|image_pad|>", multi_axis=True, places=lambda grid: None, idle=(_EARLY,)
)
