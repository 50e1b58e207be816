"""MiniCPM-V 2.5 to 4.5, in which a fixed number of learned queries attend to each tile's patches."""

import re
from dataclasses import replace
from types import MappingProxyType

import numpy as np
from PIL.Image import Image

from plait.graph.columns import Columns, Join
from plait.graph.ops import Node, require
from plait.models.blocks.linear import projection
from plait.models.blocks.rope import base_frequencies
from plait.models.hf.source import Draft
from plait.models.rows import transposed, unpacked
from plait.models.vision.family import Grid, Parts, VisionFamily
from plait.models.vision.hf import NAMES, SIGLIP, source, unfuse_attention
from plait.models.vision.slices import Sliced, translate_sliced
from plait.models.vision.stage import Floats, Run, Stage
from plait.models.vision.vit import Vit
from plait.quant.tensor import Tensor

_HEAD = 128
_VERSION, _UNUSED_TABLE = "minicpmv_version", "resampler.pos_embed_k"
# The config's version -> llama.cpp's number for it.
_VERSIONS = MappingProxyType({2.6: 3, 4.5: 6})
_NAMES = MappingProxyType(
    {
        **NAMES,
        **{name: f"resampler.{name}" for name in ("query", "ln_q", "ln_kv", "ln_post")},
        **{f"attn.in_proj_{kind}": f"resampler.attn.qkv.{kind}" for kind in ("weight", "bias")},
        "attn.out_proj": "resampler.attn.out",
        "kv_proj": "resampler.kv",
        "proj": "resampler.proj.weight",
    }
)


def _waves(grid: Grid, width: int) -> Floats:
    """Sines and then cosines of each patch's column, and then of its row."""
    places = np.indices(grid).reshape(2, -1)[::-1].T
    angles = (places[:, :, None, None] * base_frequencies(10_000, width // 2)).astype(np.float32)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=2).reshape(grid.cells, width)


class Resampler(Sliced):
    def __init__(self, parts: Parts) -> None:
        settings, weights = parts
        # Older converters counted one layer fewer than they wrote.
        depth = sum(bool(re.fullmatch(r"v\.blk\.\d+\.ln1\.weight", name)) for name in weights.stored)
        vit = Vit(parts, depth=depth, named="gelu_pytorch_tanh")
        super().__init__(parts, vit, nested=settings.integer(_VERSION, 2) == 2)
        widen = projection(weights, "resampler.kv", vit.width, None)
        self.width = width = widen.weight.rows
        require(width % _HEAD == 0, f"the resampler's {width} columns are no whole number of heads")
        self._queries = unpacked(weights.matrix("resampler.query", None, width, exact=True))
        # llama.cpp wants this tensor in a file, and never reads it.
        if unused := weights.stored.get(_UNUSED_TABLE):
            weights.array(_UNUSED_TABLE, *unused.shape)
        norm_queries, norm, last_norm = (vit.norm(f"resampler.ln_{n}", width, eps=1e-6) for n in ("q", "kv", "post"))
        query, key, value, output, last = (
            projection(weights, f"resampler.{name}", width, width)
            for name in ("attn.q", "attn.k", "attn.v", "attn.out", "proj")
        )

        def keys_and_values(both: Node) -> Node:
            x = norm(widen(Columns(both, 0, vit.width)))
            return Join(key(x + Columns(both, vit.width, width)), value(x))

        self._ask = Stage(width, lambda x: query(norm_queries(x)) * _HEAD**-0.5)
        self._offer = Stage(vit.width + width, keys_and_values)
        self._finish = Stage(width, lambda x: last(last_norm(output(x))))

    def cells(self, width: int, height: int) -> Grid:
        return Grid(1, self._queries.rows)

    def encode(self, tile: Image, run: Run) -> Floats:
        rows, grid = self.embed(tile, run)
        (rows,) = self.vit.layers(rows, run)
        offered = run(self._offer, np.hstack([rows, _waves(grid, self.width)]))
        keys, values = offered.reshape(len(rows), 2, -1, _HEAD).transpose(1, 2, 0, 3)
        queries = run(self._ask, self._queries.floats()).reshape(-1, len(keys), _HEAD).swapaxes(0, 1)
        # A graph's attention is among its own rows. This is a thousandth of a tile's work.
        scores = queries @ keys.swapaxes(1, 2)
        shares = np.exp(scores - scores.max(axis=2, keepdims=True))
        attended = shares @ values / shares.sum(axis=2, keepdims=True)
        return run(self._finish, attended.swapaxes(0, 1).reshape(-1, self.width))


def translate(draft: Draft) -> None:
    translate_sliced(draft)
    config, tensors = draft.config, draft.tensors
    preprocessor = config.section("preprocessor")
    for theirs, ours in (("norm_mean", "image_mean"), ("norm_std", "image_std")):
        if theirs in preprocessor:
            draft.settings[f"vision.{ours}"] = preprocessor.items(theirs, float, count=3)
    # llama.cpp wants this one signed.
    draft.settings[_VERSION] = np.int32(config.choice("version", _VERSIONS))
    draft.settings["minicpmv_query_num"] = config.integer("query_num", 64)
    unfuse_attention(draft)
    if last := tensors.get("resampler.proj.weight"):
        tensors[last.name] = transposed(last)
    draft.add(_UNUSED_TABLE, Tensor.of(_UNUSED_TABLE, np.zeros(1)))


_DEFAULTS = {"vision_config": dict(SIGLIP), "preprocessor": {"image_mean": 0.5, "image_std": 0.5}}
_SOURCE = replace(source("minicpmv", translate, _DEFAULTS), names=_NAMES, prefix=r"(vpm|resampler)\.")
# The publisher's code puts a line break between a message's parts. Older files hold a table that is computed here.
MINICPM_V = VisionFamily(
    "resampler", Resampler, (_SOURCE,), "(<image>./</image>)", ("", "\n"), idle=("resampler.pos_embed",)
)
