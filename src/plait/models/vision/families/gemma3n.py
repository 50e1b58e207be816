"""Gemma 3n: MobileNetV5 on the picture stretched to a square. Two levels are fused, and averaged to 16 by 16."""

import math
from types import MappingProxyType

import numpy as np
from PIL.Image import Image

from plait.graph.ops import require
from plait.media.pixels import normalize, resize
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import unweighted_norm
from plait.models.hf.source import Draft, Source
from plait.models.rows import cut, rearranged, unpacked
from plait.models.vision.family import Grid, Parts, VisionFamily
from plait.models.vision.hf import expect_square, translate_pixels
from plait.models.vision.mobilenet import EPS, MobileNet, chain
from plait.models.vision.stage import Floats, Run, Stage
from plait.models.vision.vit import MAX_SIDE, RESAMPLE, colours

_SIDE = 16
# The picture's side is this many times that of the third level.
_SHRINK = 16


class Gemma3n:
    def __init__(self, parts: Parts) -> None:
        settings, weights = parts
        for key in ("patch_size", "block_count", "attention.head_count"):
            settings.get(f"vision.{key}", 0)
        self._size, self._colours = settings.integer("vision.image_size", high=MAX_SIDE), colours(settings)
        require(self._size % (_SIDE * _SHRINK) == 0, f"a picture of {self._size} pixels is no multiple of 256")
        self._resample = settings.integer(RESAMPLE, 2, low=0, high=5)
        self._net = net = MobileNet(weights, self._size)
        self._fuse = Stage(sum(net.widths[-2:]), chain(net.widen("v.msfa.ffn"), net.narrow("v.msfa.ffn")))

        inner, eps = settings.integer("vision.embedding_length"), settings.number("vision.attention.layer_norm_epsilon")
        require(inner == self._fuse.width, f"the fused levels are {self._fuse.width} wide, not {inner}")
        project = projection(weights, "mm.input_projection", inner, None)
        self.width = project.weight.rows
        last = chain(project, unweighted_norm(self.width, eps))
        soft = chain(net.norm("v.msfa.norm"), lambda x: x * math.sqrt(inner), net.norm("mm.soft_emb_norm", eps), last)
        self._soft, self._hard = Stage(inner, soft), Stage(inner, chain(net.norm("mm.hard_emb_norm", eps), last))
        self._markers = weights.matrix("mm.embedding.weight", None, inner, exact=True)

    def layout(self, width: int, height: int) -> list[str | Grid]:
        """The last row is <end_of_image>. That token's embedding is the encoder's, and not in the model's table."""
        return ["\n\n<start_of_image>", Grid(1, _SIDE**2 + 1), "\n\n"]

    def tiles(self, picture: Image) -> list[Image]:
        return [resize(picture, self._size, self._size, self._resample)]

    def encode(self, tile: Image, run: Run) -> Floats:
        *_, fine, coarse = self._net(np.moveaxis(normalize(tile, *self._colours), 0, 2), run)
        both = np.concatenate([fine, coarse.repeat(2, axis=0).repeat(2, axis=1)], axis=2)
        fused, pool = run(self._fuse, both.reshape(-1, self._fuse.inputs)), len(fine) // _SIDE
        cells = fused.reshape(_SIDE, pool, _SIDE, pool, -1).mean(axis=(1, 3)).reshape(_SIDE**2, -1)
        return np.concatenate([run(self._soft, cells), run(self._hard, unpacked(cut(self._markers, 0, 1)).floats())])


def translate(draft: Draft) -> None:
    config = draft.config
    vision, preprocessor = config.section("vision_config"), config.section("preprocessor")
    vision.expect("architecture", "mobilenetv5_300m_enc")
    if changed := vision.section("model_args").unread():
        vision.malformed("model_args", "empty", changed)
    config.expect("vision_soft_tokens_per_image", _SIDE**2)
    config.choice("eoi_token_id", {vision.integer("vocab_offset", 262_144): True}, 262_144)
    size = preprocessor.section("size").integer("height", 768)
    expect_square(preprocessor, "size", size)
    translate_pixels(draft)
    draft.settings.update(
        {
            "vision.image_size": size,
            "vision.embedding_length": vision.integer("hidden_size", 2048),
            "vision.attention.layer_norm_epsilon": vision.number("rms_norm_eps", EPS),
            # llama.cpp divides the size by this to count the rows. It wants the others too, but does not use them.
            "vision.patch_size": size // _SIDE**2,
            "vision.feed_forward_length": 0,
            "vision.block_count": 0,
            "vision.attention.head_count": 1,
        }
    )
    for name, tensor in draft.tensors.items():
        # llama.cpp applies these to a picture as they are.
        if name.endswith((".gamma", ".bias")) and len(tensor.shape) == 1:
            draft.tensors[name] = rearranged(tensor, (1, tensor.width, 1, 1))


_MODULES = (
    *("conv_exp", "bn1", "conv_pwl", "bn2", "norm", "layer_scale.gamma"),
    *(f"{step}.{part}" for step in ("dw_start", "pw_exp", "dw_mid", "pw_proj") for part in ("conv", "bn")),
    *(f"attn.{kind}.proj" for kind in ("query", "key", "value", "output")),
    *(f"attn.{kind}.{part}" for kind in ("key", "value") for part in ("down_conv", "norm")),
)
_OUTER = ("conv_stem", "msfa.ffn.pw_exp", "msfa.ffn.pw_proj")
_NAMES = MappingProxyType(
    {
        **{f"blocks.{{}}.{{}}.{module}": f"v.blk.{{}}.{{}}.{module}" for module in _MODULES},
        **{f"{module}.{part}": f"v.{module}.{part}" for module in _OUTER for part in ("conv", "bn")},
        "msfa.norm": "v.msfa.norm",
        "embedding": "mm.embedding",
        "hard_embedding_norm": "mm.hard_emb_norm",
        "soft_embedding_norm": "mm.soft_emb_norm",
        "embedding_projection": "mm.input_projection",
    }
)
_PREFIX = r"(model\.)?(vision_tower\.timm_model|embed_vision)\."
_DEFAULTS = {"preprocessor": {"image_mean": 0.5, "image_std": 0.5, "resample": 3}}
GEMMA3N = VisionFamily(
    "gemma3nv", Gemma3n, (Source("gemma3n", _NAMES, translate, _DEFAULTS, _PREFIX),), "<image_soft_token>"
)
