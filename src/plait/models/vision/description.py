"""A model's vision encoder, found, understood and checked against the model."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from plait.errors import FileError, InputError, UnsupportedError
from plait.formats.checkpoint import Checkpoint
from plait.formats.files import read_object
from plait.formats.mmproj import open_mmproj
from plait.formats.settings import Settings
from plait.models.description import Description
from plait.models.hf.quantized import plain_tensors
from plait.models.hf.source import Draft
from plait.models.hf.translate import model_type_of, rename
from plait.models.vision.families import VISION_FAMILIES
from plait.models.vision.family import Grid, Labelled, Limited, Parts
from plait.models.weights import Recode, Weights

# The tensors' shapes say these, and converters have written them wrongly.
_HARMLESS = ("vision.projection_dim", "vision.feed_forward_length")
# Files for models that also hear hold a second encoder.
_AUDIO = ("a.", "mm.a.")


class Vision:
    """An mmproj file, or what a folder translates to. Building one checks every shape, and keeps no matrix."""

    def __init__(self, mmproj: Checkpoint, recode: Recode | None = None) -> None:
        self.path, self.metadata = mmproj.path, mmproj.metadata
        own = {key.removeprefix("clip."): value for key, value in self.metadata.items() if key.startswith("clip.")}
        settings, weights = Settings(own, "clip."), Weights(mmproj.tensors, recode)
        if not settings.flag("has_vision_encoder", False):
            raise FileError("it is not an mmproj file with a vision encoder")
        key = "vision.projector_type" if "vision.projector_type" in settings else "projector_type"
        # The first files were all LLaVA's, and do not say so.
        self.family = settings.choice(key, VISION_FAMILIES, "mlp")
        self.encoder = self.family.build(Parts(settings, weights))
        # The tensors in use, after `recode`.
        self.tensors = weights.taken
        if unread := [key for key in settings.unread() if key.startswith("vision.") and key not in _HARMLESS]:
            raise UnsupportedError(f"the setting clip.{unread[0]} is not supported")
        idle = (*self.family.idle, *_AUDIO)
        if unused := [name for name in weights.stored if name not in weights.taken and not name.startswith(idle)]:
            raise UnsupportedError(f"tensor {unused[0]} is no part of the {self.family.projector} encoder")

    def layout(self, width: int, height: int, number: int) -> list[str | Grid]:
        """What a picture of this size becomes, after `number` others in its prompt."""
        label = [self.encoder.label(number)] if isinstance(self.encoder, Labelled) else []
        return [*label, *self.encoder.layout(width, height)]

    def limit(self, tokens: int) -> None:
        """Resize each picture to at most this many rows. Call it before the first picture."""
        if not isinstance(self.encoder, Limited):
            raise UnsupportedError(
                f"image_max_tokens is not supported by the {self.family.projector} encoder, whose tiles have a fixed "
                "size; it is for those that keep a picture's shape"
            )
        self.encoder.limit(tokens)

    def check_fits(self, model: Description) -> None:
        if self.encoder.width != model.input_width:
            widths = f"its rows are {self.encoder.width} wide, and the model's are {model.input_width}"
            raise FileError(f"it belongs to another model: {widths}")
        if self.family.multi_axis != model.multi_axis or not (model.causal or model.decision):
            raise FileError(f"a {self.family.projector} encoder does not go with a {model.architecture} model")


def _merged(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    config = Settings(given, "config.json's ")
    sections = {key: value | config.section(key).values for key, value in defaults.items() if isinstance(value, dict)}
    return Settings({**defaults, **config.values, **sections}, config.label)


def _translated(folder: Checkpoint, width: int) -> Checkpoint | None:
    """The mmproj file that a folder would convert to, if it has an encoder that plait knows."""
    known = {source.model_type: (family, source) for family in VISION_FAMILIES.values() for source in family.sources}
    if not (found := known.get(model_type_of(folder.metadata))):
        return None
    family, source = found
    if not (tensors := {name: tensor for name, tensor in folder.tensors.items() if re.match(source.prefix, name)}):
        return None
    # Newer versions of transformers keep the image processor's settings inside the processor's.
    processor = Settings(read_object(folder.path / "processor_config.json", optional=True), "processor_config.json's ")
    images = processor.section("image_processor").values
    if family.has_preprocessor and not images:
        images = read_object(folder.path / "preprocessor_config.json")
    draft = Draft(_merged(source.defaults, {**folder.metadata, "preprocessor": processor.values | images}), {})
    rename(source, plain_tensors(draft.config, tensors), draft)
    source.translate(draft)
    settings = {"has_vision_encoder": True, "projector_type": family.projector, "vision.projection_dim": width}
    metadata = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        **{f"clip.{key}": value for key, value in (settings | draft.settings).items()},
    }
    return replace(folder, kind="gguf", metadata=metadata, tensors=draft.tensors)


def find_vision(
    checkpoint: Checkpoint,
    model: Description,
    mmproj: str | os.PathLike[str] | None = None,
    *,
    recode: Recode | None = None,
) -> Vision | None:
    """The encoder in `mmproj`, or else the folder's own, or the one that goes with a GGUF file. None if there is none.

    For a model from the hub, this may download the mmproj file.
    """
    if mmproj is not None and (not isinstance(mmproj, str | os.PathLike) or not os.fspath(mmproj)):
        raise InputError(f"mmproj is the path of a GGUF file, not {mmproj!r}")
    own = checkpoint.kind == "hf" and mmproj is None
    found = checkpoint if own else open_mmproj(checkpoint, mmproj)
    if not found:
        return None
    with found.named_in_errors():
        if not (translated := _translated(found, model.width) if own else found):
            return None
        vision = Vision(translated, recode)
        vision.check_fits(model)
    return vision
