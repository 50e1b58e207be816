"""CogVLM and CogVLM2: EVA2-CLIP on the picture stretched to a square, between two learned rows."""

from dataclasses import replace
from types import MappingProxyType

import numpy as np
from PIL.Image import Image

from plait.batch import token_positions
from plait.graph.ops import Activate, Linear, Node, require
from plait.graph.step import Ints
from plait.media.pixels import resize
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import sandwich
from plait.models.family import Block
from plait.models.vision.family import Grid, Parts, VisionFamily
from plait.models.vision.hf import CLIP_COLOURS, source, translate_vit
from plait.models.vision.stage import Floats, Run, Stage
from plait.models.vision.vit import Vit, flattened, in_blocks
from plait.quant.tensor import Tensor

# CogVLM2 merges squares of four patches with this convolution.
_MERGER = "mm.patch_merger"
_NAMES = MappingProxyType(
    {
        "patch_embedding.proj": "v.patch_embd",
        "patch_embedding.cls_embedding": "v.class_embd",
        "patch_embedding.position_embedding": "v.position_embd",
        "transformer.layers.{}.attention.query_key_value": "v.blk.{}.attn_qkv",
        "transformer.layers.{}.attention.dense": "v.blk.{}.attn_out",
        "transformer.layers.{}.input_layernorm": "v.blk.{}.ln1",
        "transformer.layers.{}.mlp.fc1": "v.blk.{}.ffn_up",
        "transformer.layers.{}.mlp.fc2": "v.blk.{}.ffn_down",
        "transformer.layers.{}.post_attention_layernorm": "v.blk.{}.ln2",
        "conv": _MERGER,
        "linear_proj.linear_proj": "mm.model.fc",
        "linear_proj.norm1": "mm.post_fc_norm",
        "linear_proj.gate_proj": "mm.gate",
        "linear_proj.dense_h_to_4h": "mm.up",
        "linear_proj.dense_4h_to_h": "mm.down",
        "boi": "v.boi",
        "eoi": "v.eoi",
    }
)


class _Eva(Vit):
    def _layer(self, name: str) -> Block:
        """Each norm follows its block."""
        mix = sandwich(None, self.attention(f"{name}.attn"), self.norm(f"{name}.ln1"))
        feed = sandwich(None, self._feed_forward(f"{name}.ffn"), self.norm(f"{name}.ln2"))
        return lambda x: feed(mix(x))


def _row(parts: Parts, name: str, width: int) -> Tensor:
    """A vector, which a file may keep with leading axes of one."""
    stored = parts.weights.stored.get(name)
    return parts.weights.array(name, *[1] * (len(stored.shape) - 1 if stored else 0), width)


class CogVlm:
    def __init__(self, parts: Parts) -> None:
        weights = parts.weights
        # llama.cpp's converter names no activation.
        self._vit = vit = _Eva(parts, named="gelu")
        self._side, self._merge, merger = vit.image_size // vit.patch, 1, None
        self._table = vit.position_table(self._side**2 + 1)
        if f"{_MERGER}.weight" in weights:
            require(self._side % 2 == 0, f"cannot merge {self._side} patches in pairs")
            kernel = flattened(weights.array(f"{_MERGER}.weight", vit.width, vit.width, 2, 2))
            self._merge, merger = 2, (kernel, weights.vector(f"{_MERGER}.bias", vit.width))
        first = projection(weights, "mm.model.fc", vit.width, None)
        self.width = width = first.weight.rows
        norm, up = vit.norm("mm.post_fc_norm", width, eps=1e-5), projection(weights, "mm.up", width, None)
        gate = projection(weights, "mm.gate", width, up.weight.rows)
        down = projection(weights, "mm.down", up.weight.rows, width)
        self._class = _row(parts, "v.class_embd", vit.width)
        self._opening, self._closing = (_row(parts, name, width) for name in ("v.boi", "v.eoi"))

        def project(x: Node) -> Node:
            x = Activate("gelu", norm(first(Linear(x, *merger) if merger else x)))
            return down(Activate("silu", gate(x)) * up(x))

        self._project = Stage(vit.width * self._merge**2, project)

    def layout(self, width: int, height: int) -> list[str | Grid]:
        return [Grid(1, (self._side // self._merge) ** 2 + 2)]

    def tiles(self, picture: Image) -> list[Image]:
        return [resize(picture, self._vit.image_size, self._vit.image_size, self._vit.resample)]

    def encode(self, tile: Image, run: Run) -> Floats:
        vit, merge = self._vit, self._merge
        (rows,) = vit.layers(
            np.vstack([self._class.floats().ravel(), vit.embed(tile, run)]) + self._table.floats(), run
        )
        # As the kernel has them: each channel's patches together.
        cells = in_blocks(rows[1:], self._side, merge).reshape(-1, merge**2, vit.width).swapaxes(1, 2)
        cells = run(self._project, cells.reshape(-1, self._project.inputs))
        return np.vstack([self._opening.floats().ravel(), cells, self._closing.floats().ravel()])


def _places(grid: Grid) -> Ints:
    """The patches share a position. The 1 on the last row's fourth axis gives it the text's weights."""
    places = token_positions([0, *[1] * (grid.cells - 2), 2])
    places[-1, 3] = 1
    return places


_DEFAULTS = MappingProxyType({"vision_config": {"hidden_act": "gelu"}, "preprocessor": dict(CLIP_COLOURS)})
_SOURCE = replace(source("cogvlm", translate_vit, _DEFAULTS), names=_NAMES, prefix=r"model\.vision\.")
COGVLM = VisionFamily("cogvlm", CogVlm, (_SOURCE,), "<image>", multi_axis=True, places=_places, has_preprocessor=False)
