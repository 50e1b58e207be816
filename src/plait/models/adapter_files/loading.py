"""`load_adapter`: from a name to an `Adapter` that is known to fit its model."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from plait.adapter import Adapter, Changes
from plait.errors import FileError, InputError, UnsupportedError
from plait.formats.adapter_sources import open_adapter
from plait.formats.settings import Settings
from plait.models.adapter_files import from_gguf, from_peft
from plait.models.adapter_files.fitting import fitted
from plait.models.description import Description

MAX_INVOCATION = 1024


def load_adapter(
    source: str | os.PathLike[str], model: Description, config: Mapping[str, Any], layers: Iterable[int] | None
) -> Adapter:
    """`config` is the model's config.json, if it came with one. `layers` narrows a control vector."""
    files = open_adapter(source)
    with files.named_in_errors():
        if from_gguf.is_control_vector(files):
            changes, invocation = Changes(directions=from_gguf.directions(files, model)), []
        elif files.kind == "gguf":
            changes = Changes(fitted(from_gguf.pairs(files, model), model))
            invocation = _invocation(files.metadata, "adapter.alora.invocation_tokens", model)
        else:
            changes = Changes(fitted(from_peft.pairs(files, model, config), model))
            invocation = _invocation(files.metadata, "alora_invocation_tokens", model)
        if not (changes.pairs or changes.directions):
            raise FileError("the adapter has no weights")
        if layers is not None:
            changes = _narrowed(changes, layers, files.name)
        model.check_adapter(changes)
    return Adapter(files.name, changes, invocation)


def _invocation(metadata: Mapping[str, Any], key: str, model: Description) -> list[int]:
    settings = Settings(metadata)
    tokens = settings.items(key, int, [])
    if len(tokens) > MAX_INVOCATION or not all(
        type(token) is int and 0 <= token < model.vocab_size for token in tokens
    ):
        settings.malformed(key, f"at most {MAX_INVOCATION} token ids below {model.vocab_size}", tokens)
    if tokens and not model.causal:
        raise UnsupportedError(f"{key} is not supported for an encoder, whose every row sees the later ones")
    return tokens


def _narrowed(changes: Changes, layers: Iterable[int], name: str) -> Changes:
    if not changes.directions:
        raise InputError(f"layers is for control vectors, and {name} is a LoRA")
    if isinstance(layers, str | bytes) or not isinstance(layers, Iterable):
        raise InputError(f"layers must be a range or a list of layer numbers, not {type(layers).__name__}")
    wanted = layers if isinstance(layers, range) else list(layers)
    if not (kept := {layer: row for layer, row in changes.directions.items() if layer in wanted}):
        span = f"{min(changes.directions)} to {max(changes.directions)}"
        raise InputError(f"{name} has no direction for any of those layers; its own are {span}")
    return Changes(directions=kept)
