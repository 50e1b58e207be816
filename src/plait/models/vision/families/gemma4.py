"""Gemma 4: one tile of the picture's own shape, as large as a budget of rows allows.

Most models read it with a transformer and average squares of patches. The unified ones only project its pixels.
"""

import math
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np
from PIL.Image import Image

from plait.errors import InputError
from plait.graph.columns import Affine, Clamp
from plait.graph.ops import Attend, Node, Norm, Remember, Rotate, require
from plait.graph.state import Paged
from plait.media.pixels import normalize, patches, resize
from plait.models.blocks.linear import Projection, projection
from plait.models.blocks.norm import sandwich, unweighted_norm
from plait.models.family import Block
from plait.models.hf.source import Draft, Source
from plait.models.rows import cut, rearranged, reorder, unpacked
from plait.models.vision.family import Grid, Parts, VisionFamily
from plait.models.vision.hf import translate_pixels
from plait.models.vision.stage import Floats, Run, Stage
from plait.models.vision.vit import MAX_SIDE, RESAMPLE, Vit, colours, in_blocks
from plait.quant.tensor import Tensor

_POOL, _BUDGET = "vision.projector.scale_factor", "vision.plait.max_tokens"
_ROPE_BASE, _LAYER_NORM_EPS = 100, 1e-5
_TABLES = "v.position_embd.weight"
_PIXEL_LIMIT = 1 << 25


class _Budgeted:
    """All of an encoder but `encode`. A cell is `pool` patches each way, and has `steps` positions along each."""

    def __init__(self, parts: Parts, *, pooled: bool) -> None:
        settings, weights = parts
        self.pool, self.inner = settings.integer(_POOL, 3, high=16), settings.integer("vision.embedding_length")
        self.cell = self.pool * settings.integer("vision.patch_size", high=MAX_SIDE // self.pool)
        self._resample = settings.integer(RESAMPLE, 3, low=0, high=5)
        places = weights.stored[_TABLES].rows // 2 if _TABLES in weights else 1
        self._tables = weights.stack(_TABLES, 2, places, self.inner, exact=True)
        # A thin picture's cells may all lie in one line.
        self._most = min(places // (self.pool if pooled else 1), _PIXEL_LIMIT // self.cell**2)
        self._budget = settings.integer(_BUDGET, 280, high=self._most)
        project = projection(weights, "mm.input_projection", self.inner, None)
        norm = unweighted_norm(self.inner, settings.number("vision.attention.layer_norm_epsilon"))
        self.width = project.weight.rows
        self.project: Block = lambda x: project(norm(x))

    def limit(self, cells: int) -> None:
        if cells > self._most:
            raise InputError(f"image_max_tokens may be at most {self._most} for this model, not {cells}")
        self._budget = cells

    def grid(self, width: int, height: int) -> Grid:
        factor = math.sqrt(self._budget * self.cell**2 / (width * height))
        counts = (math.floor(factor * side / self.cell) for side in (height, width))
        return Grid(*(min(max(count, 1), self._budget) for count in counts))

    def layout(self, width: int, height: int) -> list[str | Grid]:
        return ["<|image>", self.grid(width, height), "<image|>"]

    def tiles(self, picture: Image) -> list[Image]:
        rows, columns = self.grid(*picture.size)
        return [resize(picture, columns * self.cell, rows * self.cell, self._resample)]

    def positions(self, grid: Grid) -> Floats:
        """The sum of a learned row for each place's column and one for its line."""
        across, down = unpacked(cut(self._tables, 0, max(grid))).floats()
        sums: Floats = down[: grid.rows, None] + across[: grid.columns]
        return sums.reshape(-1, self.inner)


class _Tower(Vit):
    """Norms on both sides of each block and on each head, and products that may be clipped."""

    def _layer(self, name: str) -> Block:
        mix = sandwich(self.norm(f"{name}.ln1"), self._attention(f"{name}.attn"), self.norm(f"{name}.attn_post_norm"))
        feed = sandwich(self.norm(f"{name}.ln2"), self._feed_forward(f"{name}.ffn"), self.norm(f"{name}.ffn_post_norm"))
        return lambda x: feed(mix(x))

    def _clip(self, name: str) -> Block:
        stored = [self._weights.optional_vector(f"{name}_{end}", 1) for end in ("min", "max")]
        low, high = (float(x.floats()[0]) if x else sign * math.inf for x, sign in zip(stored, (-1, 1), strict=True))
        require(low <= high, f"{name}_min is not below {name}_max")
        return lambda x: Clamp(x, low, high) if math.isfinite(low) or math.isfinite(high) else x

    def _product(self, name: str, inputs: int, outputs: int | None, order: np.ndarray | None = None) -> Block:
        product = projection(self._weights, name, inputs, outputs)
        if order is not None:
            product = Projection(reorder(product.weight, order), product.bias and reorder(product.bias, order))
        before, after = self._clip(f"{name}.input"), self._clip(f"{name}.output")
        return lambda x: after(product(before(x)))

    def _attention(self, name: str) -> Block:
        width, head, angles = self.width, self._head, self._angles
        assert angles
        require(head % 4 == 0, f"heads of {head} columns cannot turn by two axes")
        # Each half of a head turns by one axis. With the middle quarters swapped, a single rotation does both.
        order = np.arange(width).reshape(-1, 2, 2, head // 4).swapaxes(1, 2).ravel()

        def turned(part: str) -> Block:
            product = self._product(f"{name}_{part}", width, width, order)
            gains = reorder(self._weights.vector(f"{name}_{part}_norm.weight", head), order[:head])
            return lambda x: Rotate(Norm(product(x), gains, self.eps), angles, head, adjacent=False)

        query, key, norm = turned("q"), turned("k"), unweighted_norm(head, self.eps)
        value, output = self._product(f"{name}_v", width, width), self._product(f"{name}_out", width, width)
        memory = Paged(0, self._heads, head, head)
        return lambda x: output(Attend(query(x), Remember(key(x), norm(value(x)), memory), 1.0))

    def _feed_forward(self, name: str) -> Block:
        inner = self._weights.matrix(f"{name}_up.weight", None, self.width).rows
        gate, up = (self._product(f"{name}_{part}", self.width, inner) for part in ("gate", "up"))
        down = self._product(f"{name}_down", inner, self.width)
        return lambda x: down(self.activate(gate(x)) * up(x))


class Gemma4(_Budgeted):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, pooled=True)
        self._vit = vit = _Tower(parts, rms=True, rope=_ROPE_BASE, first_norm=None, last_norm=None, named="gelu_new")
        # The tower stretches its pixels from 0..1 to -1..1.
        vit.deviation = [deviation / 2 for deviation in vit.deviation]
        vit.mean = [mean + half for mean, half in zip(vit.mean, vit.deviation, strict=True)]
        centre, scale = (parts.weights.optional_vector(f"v.std_{name}", vit.width) for name in ("bias", "scale"))
        shift = centre and Tensor.of("shift", -centre.floats())

        def finish(x: Node) -> Node:
            x *= math.sqrt(vit.width)
            return self.project(Affine(Affine(x, bias=shift), scale) if shift or scale else x)

        self._finish = Stage(vit.width, finish)

    def encode(self, tile: Image, run: Run) -> Floats:
        vit = self._vit
        grid = Grid(tile.height // vit.patch, tile.width // vit.patch)
        # A patch's first axis is its column.
        places = np.indices(grid, np.int32).reshape(2, -1)[::-1].T
        (rows,) = vit.layers(vit.embed(tile, run) + self.positions(grid), run, places)
        squares = in_blocks(rows, grid.columns, self.pool).reshape(-1, self.pool**2, vit.width)
        return run(self._finish, squares.mean(axis=1))


class Unified(_Budgeted):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts, pooled=False)
        settings, weights = parts
        for key in ("image_size", "block_count", "attention.head_count"):
            settings.get(f"vision.{key}", 0)
        self._colours, pixels = colours(settings), 3 * self.cell**2

        def norm(number: int, width: int) -> Block:
            gain, bias = (weights.vector(f"v.patch_norm.{number}.{kind}", width) for kind in ("weight", "bias"))
            return lambda x: Norm(x, gain, _LAYER_NORM_EPS, bias, center=True)

        first, second, third = norm(1, pixels), norm(2, self.inner), norm(3, self.inner)
        embed = projection(weights, "v.patch_embd", pixels, self.inner, exact=True)
        self._embed = Stage(pixels, lambda x: second(embed(first(x))))
        self._finish = Stage(self.inner, lambda x: self.project(third(x)))

    def encode(self, tile: Image, run: Run) -> Floats:
        cells = patches(normalize(tile, *self._colours), self.cell)
        rows = run(self._embed, cells.reshape(-1, self._embed.inputs))
        return run(self._finish, rows + self.positions(Grid(*cells.shape[:2])))


def _translate(draft: Draft, width: int, layers: int, heads: int, inner: int) -> None:
    vision, preprocessor = draft.config.section("vision_config"), draft.config.section("preprocessor")
    patch, pool = vision.integer("patch_size", 16), vision.integer("pooling_kernel_size", 3)
    cell = preprocessor.integer("patch_size", 16) * preprocessor.integer("pooling_kernel_size", 3)
    require(cell == patch * pool, f"the image processor's cells are {cell} pixels wide, not {patch * pool}")
    translate_pixels(draft)
    draft.settings.update(
        {
            # Nothing depends on this, but mmproj files must have one.
            "vision.image_size": 224,
            "vision.patch_size": patch,
            "vision.embedding_length": width,
            "vision.feed_forward_length": inner,
            "vision.block_count": layers,
            "vision.attention.head_count": heads,
            "vision.attention.layer_norm_epsilon": vision.number("rms_norm_eps", 1e-6),
            _POOL: pool,
            _BUDGET: preprocessor.integer("max_soft_tokens", 280),
        }
    )


def _by_colour(draft: Draft, name: str, side: int, *, kernel: bool = False) -> None:
    """transformers keeps a pixel's colours together, and GGUF a colour's pixels."""
    if (tensor := draft.tensors.get(name)) and tensor.width == 3 * side**2:
        rows = tensor.shape[:-1]
        shape = (*rows, 3, side, side) if kernel else tensor.shape
        draft.tensors[name] = rearranged(tensor, shape, lambda x: x.reshape(-1, side**2, 3).swapaxes(1, 2))


def translate(draft: Draft) -> None:
    vision = draft.config.section("vision_config")
    width, heads = vision.integer("hidden_size", 768), vision.integer("num_attention_heads", 12)
    _translate(draft, width, vision.integer("num_hidden_layers", 16), heads, vision.integer("intermediate_size", 3072))
    vision.expect("hidden_activation", "gelu_pytorch_tanh")
    vision.expect("head_dim", width // heads)
    vision.expect("num_key_value_heads", heads)
    vision.section("rope_parameters").expect("rope_theta", _ROPE_BASE)
    draft.settings["use_gelu"] = True
    _by_colour(draft, "v.patch_embd.weight", draft.settings["vision.patch_size"], kernel=True)


def translate_unified(draft: Draft) -> None:
    _translate(draft, draft.config.section("vision_config").integer("mm_embed_dim", 3840), 0, 0, 0)
    for name in ("v.patch_embd.weight", "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
        _by_colour(draft, name, draft.settings["vision.patch_size"] * draft.settings[_POOL])
    if (tables := draft.tensors.get(_TABLES)) and len(tables.shape) == 3:
        places, axes, width = tables.shape
        order = np.arange(tables.rows).reshape(places, axes).T.ravel()
        draft.tensors[_TABLES] = replace(reorder(tables, order), shape=(axes, places, width))


_PRODUCTS = {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"} | {"self_attn.o_proj": "attn_out"}
_PRODUCTS |= {f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_IN_A_LAYER = {
    **{f"{theirs}.linear": ours for theirs, ours in _PRODUCTS.items()},
    **{f"{theirs}.{bound}": f"{ours}.{bound}" for theirs, ours in _PRODUCTS.items() for bound in _BOUNDS},
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_NAMES = MappingProxyType(
    {
        **{f"encoder.layers.{{}}.{theirs}": f"v.blk.{{}}.{ours}" for theirs, ours in _IN_A_LAYER.items()},
        "patch_embedder.input_proj": "v.patch_embd",
        "patch_embedder.position_embedding_table": _TABLES,
        "std_bias": "v.std_bias",
        "std_scale": "v.std_scale",
        "embedding_projection": "mm.input_projection",
        # The unified models.
        "patch_dense": "v.patch_embd",
        "pos_embedding": _TABLES,
        "patch_ln1": "v.patch_norm.1",
        "patch_ln2": "v.patch_norm.2",
        "pos_norm": "v.patch_norm.3",
    }
)
_PREFIX = r"(model\.)?(vision_tower|vision_embedder|embed_vision(\.multimodal_embedder)?)\."
_DEFAULTS: dict[str, Any] = {"preprocessor": {"do_normalize": False}}


def _family(projector: str, build: type[Gemma4 | Unified], source: Source) -> VisionFamily:
    # The text model says which of its layers, if any, let the rows see ahead.
    return VisionFamily(projector, build, (source,), "<|image|>", bidirectional=True)


GEMMA4 = _family("gemma4v", Gemma4, Source("gemma4", _NAMES, translate, _DEFAULTS, _PREFIX))
GEMMA4_UNIFIED = _family("gemma4uv", Unified, Source("gemma4_unified", _NAMES, translate_unified, _DEFAULTS, _PREFIX))
