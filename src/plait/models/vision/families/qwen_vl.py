"""Qwen2-VL; Qwen2.5-VL, most of whose layers attend within windows; Qwen3-VL and Qwen3.5, with learned positions.

Qwen3-VL also merges the outputs of some earlier layers (deepstack), and those follow the last one's in each row.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from plait.errors import UnsupportedError
from plait.graph.ops import Activate
from plait.models.blocks.linear import projection
from plait.models.family import Block
from plait.models.hf.source import Draft, Source
from plait.models.vision.family import Encoder, Parts, VisionFamily
from plait.models.vision.hf import unfuse_attention
from plait.models.vision.stage import Floats, Run, Stage
from plait.models.vision.vit import Vit
from plait.models.vision.whole import (
    ROPE_BASE,
    WINDOW,
    PositionTable,
    WholePicture,
    by_cell,
    translate_whole,
    whole_source,
)

_PERIOD, _DEEPSTACK = "vision.n_wa_pattern", "vision.is_deepstack_layers"


def merger(parts: Parts, inputs: int, norm: Block, first: str, second: str, outputs: int | None = None) -> Stage:
    up = projection(parts.weights, first, inputs, inputs)
    down = projection(parts.weights, second, inputs, outputs)
    return Stage(inputs, lambda x: down(Activate("gelu", up(norm(x)))))


class Qwen2(WholePicture):
    def __init__(self, parts: Parts, vit: Vit | None = None) -> None:
        super().__init__(parts, vit or Vit(parts, rope=ROPE_BASE, last_norm=None))
        self._merge = merger(parts, self.merged, self.vit.norm("v.post_ln"), "mm.0", "mm.2")
        self.width = self._merge.width

    def encode(self, tile: Image, run: Run) -> Floats:
        patches, places = by_cell(self.vit.embed(tile, run), self.patch_grid(tile))
        (patches,) = self.vit.layers(patches, run, places)
        return run(self._merge, patches.reshape(-1, self.merged))


class Qwen25(Qwen2):
    def __init__(self, parts: Parts) -> None:
        period = parts.settings.integer(_PERIOD)
        vit = Vit(parts, rms=True, rope=ROPE_BASE, windowed=lambda layer: (layer + 1) % period > 0, last_norm=None)
        super().__init__(parts, vit)
        self._window = parts.settings.integer(WINDOW, 112, low=self.cell)

    def encode(self, tile: Image, run: Run) -> Floats:
        return run(self._merge, self.windowed(tile, run, self._window))


def _bilinear(side: int, count: int) -> NDArray[np.float64]:
    """The first and last patches fall on the table's corners."""
    return np.maximum(1 - abs(np.linspace(0, side - 1, count)[:, None] - np.arange(side)), 0)


class Qwen3(Qwen2):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        vit, merged = self.vit, self.merged
        self._positions = PositionTable(vit.position_table(), _bilinear)
        flags = parts.settings.items(_DEEPSTACK, int, [0] * vit.depth, count=vit.depth)
        self._taps = [layer for layer, flag in enumerate(flags) if flag]
        self._deepstack = [
            merger(parts, merged, vit.norm(f"{name}.norm", merged), f"{name}.fc1", f"{name}.fc2", self.width)
            for name in (f"v.deepstack.{layer}" for layer in self._taps)
        ]
        self.width *= 1 + len(self._taps)

    def encode(self, tile: Image, run: Run) -> Floats:
        grid = self.patch_grid(tile)
        patches, places = by_cell(self.vit.embed(tile, run) + self._positions.over(grid), grid)
        *tapped, last = self.vit.layers(patches, run, places, taps=self._taps)
        outputs = zip([self._merge, *self._deepstack], [last, *tapped], strict=True)
        return np.hstack([run(merge, rows.reshape(-1, self.merged)) for merge, rows in outputs])


def translate_2(draft: Draft) -> None:
    translate_whole(draft)
    unfuse_attention(draft)


def translate_25(draft: Draft) -> None:
    translate_2(draft)
    vision, depth = draft.config.section("vision_config"), draft.settings["vision.block_count"]
    full = sorted({layer for layer in vision.items("fullatt_block_indexes", int) if 0 <= layer < depth})
    period = full[0] + 1 if full else depth + 1
    if full != list(range(period - 1, depth, period)):
        raise UnsupportedError(f"{vision.label}fullatt_block_indexes is supported only at even intervals")
    draft.settings.update({_PERIOD: period, WINDOW: vision.integer("window_size")})


def translate_3(draft: Draft) -> None:
    translate_whole(draft)
    vision, settings = draft.config.section("vision_config"), draft.settings
    taps, depth = vision.items("deepstack_visual_indexes", int), settings["vision.block_count"]
    settings[_DEEPSTACK] = [layer in taps for layer in range(depth)]
    if sum(settings[_DEEPSTACK]) != len(taps):
        vision.malformed("deepstack_visual_indexes", f"different layers from 0 to {depth - 1}", taps)
    side = math.isqrt(vision.integer("num_position_embeddings"))
    settings["vision.image_size"] = side * settings["vision.patch_size"]
    # transformers numbers the mergers in their order, and GGUF by their layers.
    for name in list(draft.tensors):
        if (found := re.fullmatch(r"deepstack\.(\d+)\.(.*)", name)) and int(found[1]) < len(taps):
            draft.add(f"v.deepstack.{taps[int(found[1])]}.{found[2]}", draft.tensors.pop(name))


_NAMES = MappingProxyType(
    {
        "merger.ln_q": "v.post_ln",
        "merger.mlp.{}": "mm.{}",
        "pos_embed": "v.position_embd",
        "merger.norm": "v.post_ln",
        "merger.linear_fc1": "mm.0",
        "merger.linear_fc2": "mm.2",
        "deepstack_merger_list.{}.norm": "deepstack.{}.norm",
        "deepstack_merger_list.{}.linear_fc1": "deepstack.{}.fc1",
        "deepstack_merger_list.{}.linear_fc2": "deepstack.{}.fc2",
    }
)
# Nothing depends on `image_size`, but mmproj files must have one.
_source = partial(whole_source, names=_NAMES, num_heads=16, image_size=560, min_pixels=56**2, max_pixels=1280 * 28**2)
_source_2 = partial(_source, depth=32, patch_size=14)
_source_3 = partial(
    _source,
    translate=translate_3,
    depth=27,
    patch_size=16,
    hidden_size=1152,
    hidden_act="gelu_pytorch_tanh",
    num_position_embeddings=2304,
)


def _family(projector: str, build: Callable[[Parts], Encoder], *sources: Source) -> VisionFamily:
    frame = ("<|vision_start|>", "<|vision_end|>")
    return VisionFamily(projector, build, sources, "<|image_pad|>", frame, multi_axis=True)


QWEN2_VL = _family("qwen2vl_merger", Qwen2, _source_2("qwen2_vl", translate_2, embed_dim=1280, hidden_act="quick_gelu"))
QWEN25_VL = _family(
    "qwen2.5vl_merger",
    Qwen25,
    _source_2("qwen2_5_vl", translate_25, hidden_act="silu", window_size=112, fullatt_block_indexes=[7, 15, 23, 31]),
)
QWEN3_VL = _family(
    "qwen3vl_merger",
    Qwen3,
    *(_source_3(name, deepstack_visual_indexes=[8, 16, 24]) for name in ("qwen3_vl", "qwen3_vl_moe")),
    *(_source_3(name, deepstack_visual_indexes=[]) for name in ("qwen3_5", "qwen3_5_moe", "qwen4_exp")),
)
