"""LLaVA: CLIP or SigLIP on one square view of the picture, then a small network on the states of chosen layers."""

from dataclasses import replace
from types import MappingProxyType

import numpy as np
from PIL.Image import Image

from plait.errors import UnsupportedError
from plait.formats.settings import Settings
from plait.media.pixels import pad_to_square, resize, resize_and_crop
from plait.models.blocks.linear import projection
from plait.models.hf.source import Draft
from plait.models.vision.family import Grid, Parts, VisionFamily
from plait.models.vision.hf import CLIP_COLOURS, SIGLIP, expect_square, source, translate_vit
from plait.models.vision.stage import Floats, Run, Stage
from plait.models.vision.vit import MAX_SIDE, Vit, activation
from plait.quant.tensor import Tensor

# State 0 is the first layer's input, and state n the output of the nth layer.
_STATES = "vision.feature_layer"
_ASPECT, _SHORTEST = "vision.image_aspect_ratio", "vision.plait.shortest_edge"
_DROP_FIRST, _ACTIVATION = "vision.plait.drop_first_row", "vision.plait.projector_activation"


def _chosen_states(settings: Settings) -> list[int]:
    """A file that does not choose has lost its last layers already, and what is left is all run."""
    stored = settings.integer("vision.block_count")
    states = settings.items(_STATES, int, [stored])
    if not states or not all(0 <= state <= stored for state in states):
        settings.malformed(_STATES, f"numbers from 0 to {stored}", states)
    return states


class Llava:
    def __init__(self, parts: Parts) -> None:
        settings, weights = parts
        if "vision.image_grid_pinpoints" in settings:
            raise UnsupportedError("clip.vision.image_grid_pinpoints, LLaVA-NeXT's anyres tiling, is not supported")
        settings.expect("vision.mm_patch_merge_type", "flat")
        settings.expect("vision.mm_projector_type", "mlp2x_gelu")
        self._states = _chosen_states(settings)
        self._vit = vit = Vit(parts, depth=max(self._states), first_norm=None, last_norm=None)
        # LLaVA 1.5 was trained on padded pictures, and its first files do not say so.
        self._pad = settings.choice(_ASPECT, {"pad": True, "square": False}, "pad")
        self._shortest = settings.integer(_SHORTEST, 0, low=0, high=MAX_SIDE)
        self._class = weights.optional_vector("v.class_embd", vit.width)
        self._drop = int(settings.flag(_DROP_FIRST, bool(self._class)))
        self._table = vit.position_table((vit.image_size // vit.patch) ** 2 + bool(self._class))
        self._first_norm = Stage(vit.width, vit.norm("v.pre_ln")) if "v.pre_ln.weight" in weights else None
        up = projection(weights, "mm.0", vit.width * len(self._states), None)
        activate, down = activation(settings, _ACTIVATION, "gelu"), projection(weights, "mm.2", up.weight.rows, None)
        self._project = Stage(up.weight.width, lambda x: down(activate(up(x))))
        self.width = self._project.width

    def layout(self, width: int, height: int) -> list[str | Grid]:
        # A class row that is kept, or a patch that is dropped, leaves no square.
        return [Grid(1, self._table.rows - self._drop)]

    def tiles(self, picture: Image) -> list[Image]:
        vit = self._vit
        if self._pad:
            red, green, blue = (int(min(max(mean, 0), 1) * 255) for mean in vit.mean)
            picture = pad_to_square(picture, (red, green, blue))
        if self._shortest:
            return [resize_and_crop(picture, self._shortest, vit.image_size, vit.resample)]
        return [resize(picture, vit.image_size, vit.image_size, vit.resample)]

    def encode(self, tile: Image, run: Run) -> Floats:
        rows = self._vit.embed(tile, run)
        rows = (np.vstack([self._class.floats(), rows]) if self._class else rows) + self._table.floats()
        rows = run(self._first_norm, rows) if self._first_norm else rows
        later = sorted(set(self._states) - {0})
        tapped = self._vit.layers(rows, run, taps=[state - 1 for state in later])[:-1]
        states = {0: rows} | dict(zip(later, tapped, strict=True))
        return run(self._project, np.hstack([states[state][self._drop :] for state in self._states]))


_CLIP = MappingProxyType({**SIGLIP, "patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5})
_CLIP_PIXELS = MappingProxyType({**CLIP_COLOURS, "size": 224, "do_center_crop": True})
_SIGLIP_PIXELS = MappingProxyType({"image_mean": 0.5, "image_std": 0.5})
_PROCESSORS = MappingProxyType({"CLIP": _CLIP_PIXELS, "Llava": _CLIP_PIXELS, "Siglip": _SIGLIP_PIXELS})


def _processor_kind(preprocessor: Settings) -> str:
    """The class's name, without the endings that have changed over the years."""
    name = preprocessor.text("image_processor_type", preprocessor.text("feature_extractor_type", "CLIP"))
    return name.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")


def _with_defaults(config: Settings) -> Settings:
    """They depend on the kinds of tower and processor."""
    vision, preprocessor = config.section("vision_config"), config.section("preprocessor")
    tower = vision.choice(
        "model_type", {"clip_vision_model": _CLIP, "siglip_vision_model": SIGLIP}, "clip_vision_model"
    )
    kind = Settings({"image_processor_type": _processor_kind(preprocessor)}, preprocessor.label)
    pixels = kind.choice("image_processor_type", _PROCESSORS)
    sections = {"vision_config": tower | vision.values, "preprocessor": pixels | preprocessor.values}
    return Settings(config.values | sections, config.label)


def _translate_view(draft: Draft) -> None:
    preprocessor, side = draft.config.section("preprocessor"), draft.settings["vision.image_size"]
    preprocessor.expect("use_square_size", False)
    # The other processors pad only to make a batch's pictures alike.
    pads = _processor_kind(preprocessor) == "Llava" and preprocessor.flag("do_pad", False)
    draft.settings[_ASPECT] = "pad" if pads else "square"
    if crops := preprocessor.flag("do_center_crop", False):
        expect_square(preprocessor, "crop_size", side)
    if crops and type(preprocessor.get("size", {})) is int:
        draft.settings[_SHORTEST] = preprocessor.integer("size")
    elif (crops or pads) and "shortest_edge" in (size := preprocessor.section("size")):
        draft.settings[_SHORTEST] = size.integer("shortest_edge")
    else:
        expect_square(preprocessor, "size", side)


def _translate_states(draft: Draft) -> None:
    """The file keeps only the layers that lead to the chosen states."""
    config, key, layers = draft.config, "vision_feature_layer", draft.settings["vision.block_count"]
    chosen = config.get(key, -2)
    chosen = chosen if isinstance(chosen, list) else [chosen]
    if not chosen or not all(type(state) is int and -layers - 1 <= state <= layers for state in chosen):
        config.malformed(key, f"one or more numbers from {-layers - 1} to {layers}", config.get(key))
    draft.settings[_STATES] = states = [state % (layers + 1) for state in chosen]
    draft.settings["vision.block_count"] = kept = max(*states, 1)
    for name in list(draft.tensors):
        if name.startswith("v.post_ln.") or (name.startswith("v.blk.") and kept <= int(name.split(".")[2]) < layers):
            del draft.tensors[name]


def translate(draft: Draft) -> None:
    draft = replace(draft, config=_with_defaults(draft.config))
    translate_vit(draft)
    _translate_view(draft)
    _translate_states(draft)
    config, settings = draft.config, draft.settings
    settings["has_llava_projector"] = True
    settings[_DROP_FIRST] = config.choice("vision_feature_select_strategy", {"default": True, "full": False}, "default")
    settings[_ACTIVATION] = config.text("projector_hidden_act", "gelu")
    for name in ("mm.0", "mm.2"):
        # llama.cpp requires these biases.
        if (weight := draft.tensors.get(f"{name}.weight")) and not config.flag("multimodal_projector_bias", True):
            draft.add(f"{name}.bias", Tensor.of(name, np.zeros(weight.rows)))


LLAVA = VisionFamily("mlp", Llava, (source("llava", translate, {}),), "<image>", frame=("", "\n"))
