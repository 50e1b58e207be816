"""GLM-4.1V and GLM-4.5V: a convolution merges the patches, and a gated network follows it."""

from functools import partial
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from plait.graph.ops import Activate, Linear, Node
from plait.models.blocks.linear import projection
from plait.models.vision.family import Grid, Parts, VisionFamily
from plait.models.vision.stage import Floats, Run, Stage
from plait.models.vision.vit import Vit, flattened
from plait.models.vision.whole import (
    MERGE,
    ROPE_BASE,
    PositionTable,
    WholePicture,
    by_cell,
    translate_whole,
    whole_source,
)


def _bicubic(side: int, count: int) -> NDArray[np.float64]:
    """Keys' kernel with PyTorch's a = -0.75, centre to centre, repeating the table's edges."""
    centres = (np.arange(count)[:, None] + 0.5) * side / count - 0.5
    taps = np.floor(centres).astype(np.intp) + np.arange(-1, 3)
    far = abs(centres - taps)
    shares = np.where(far <= 1, (1.25 * far - 2.25) * far**2 + 1, -0.75 * (far - 1) * (far - 2) ** 2)
    weights = np.zeros((count, side))
    np.add.at(weights, (np.arange(count)[:, None], taps.clip(0, side - 1)), shares)
    return weights


class Glm4v(WholePicture):
    def __init__(self, parts: Parts) -> None:
        vit, weights = Vit(parts, rms=True, rope=ROPE_BASE), parts.weights
        super().__init__(parts, vit)
        self._norm = Stage(vit.width, vit.norm("v.norm_embd"))
        self._positions = PositionTable(vit.position_table(), _bicubic)
        self.width = width = parts.settings.integer("vision.projection_dim")
        kernel = flattened(weights.array("mm.patch_merger.weight", width, vit.width, MERGE, MERGE))
        bias = weights.vector("mm.patch_merger.bias", width)
        first = projection(weights, "mm.model.fc", width, width)
        norm = vit.norm("mm.post_norm", width, rms=False, eps=1e-5)
        up = projection(weights, "mm.up", width, None)
        gate = projection(weights, "mm.gate", width, up.weight.rows)
        down = projection(weights, "mm.down", up.weight.rows, width)

        def merge(x: Node) -> Node:
            x = Activate("gelu", norm(first(Linear(x, kernel, bias))))
            return down(vit.activate(gate(x)) * up(x))

        self._merge = Stage(self.merged, merge)

    def grid(self, width: int, height: int) -> Grid:
        """A picture is first enlarged until its shorter side fills a cell."""
        scale = max(self.cell / min(width, height), 1)
        return super().grid(int(width * scale), int(height * scale))

    def encode(self, tile: Image, run: Run) -> Floats:
        grid = self.patch_grid(tile)
        patches, places = by_cell(run(self._norm, self.vit.embed(tile, run)) + self._positions.over(grid), grid)
        (patches,) = self.vit.layers(patches, run, places)
        # The kernel has each channel's four patches together.
        return run(self._merge, patches.reshape(-1, MERGE**2, self.vit.width).swapaxes(1, 2).reshape(-1, self.merged))


_NAMES = MappingProxyType(
    {
        "post_conv_layernorm": "v.norm_embd",
        "embeddings.position_embedding": "v.position_embd",
        "post_layernorm": "v.post_ln",
        "downsample": "mm.patch_merger",
        "merger.proj": "mm.model.fc",
        "merger.post_projection_norm": "mm.post_norm",
        **{f"merger.{part}_proj": f"mm.{part}" for part in ("gate", "up", "down")},
    }
)
_source = partial(
    whole_source,
    translate=partial(translate_whole, frames_counted=2),
    names=_NAMES,
    depth=24,
    hidden_size=1536,
    num_heads=12,
    hidden_act="silu",
    rms_norm_eps=1e-5,
    image_size=336,
    patch_size=14,
    min_pixels=112**2,
    max_pixels=15_000 * 28**2,
)
GLM4V = VisionFamily(
    "glm4v",
    Glm4v,
    (_source("glm4v"), _source("glm4v_moe")),
    "<|image|>",
    ("<|begin_of_image|>", "<|end_of_image|>"),
    multi_axis=True,
)
