"""Finds the mmproj file, which holds the vision encoder of a GGUF model."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from plait.errors import FileError
from plait.formats import hub
from plait.formats.checkpoint import Checkpoint
from plait.formats.gguf_reader import SHARD, read_gguf

_TYPE = re.compile(r"(?<![a-z0-9])(?:ud-)?(b?fp?(?:16|32)|mxfp4|[it]?q\d(?:_[a-z0-9]{1,3})*)(?![a-z0-9])")
_PREFERRED = ("f16", "bf16", "q8_0", "f32")


def _parsed(file: str) -> tuple[str, str]:
    """The model that a file's name gives, which may be none, and its type."""
    name = SHARD.sub("", PurePath(file).name).lower().removesuffix(".gguf")
    types = _TYPE.findall(name)
    words = re.split(r"[-_. ]+", _TYPE.sub("", name).replace("mmproj", ""))
    return "-".join(word for word in words if word not in ("", "ggml", "model")), types[-1] if types else ""


def mmproj_path(model: Path) -> Path:
    """Where to write a model's mmproj file, so that it is found."""
    return model.with_name(f"mmproj-{model.name}")


def choose(model: str, files: Sequence[str], *, repository: bool = False) -> str | None:
    """The one named after the model, or else one with no model's name if no other model is there to claim it.

    In a repository of one model, any name will do. Of several types, the model's own comes first.
    """
    ggufs = {file: _parsed(file) for file in sorted(files) if file.lower().endswith(".gguf")}
    encoders = {file: parsed for file, parsed in ggufs.items() if "mmproj" in file.lower()}
    if (exact := mmproj_path(Path(model)).name) in encoders:
        return exact
    name, kind = _parsed(model)
    if not (found := [file for file in encoders if encoders[file][0] == name]):
        found = [file for file in encoders if repository or not encoders[file][0]]
        models = {ggufs[file][0] for file in ggufs if file not in encoders and "imatrix" not in file.lower()}
        if found and (len(models) > 1 or len({encoders[file][0] for file in found}) > 1):
            raise FileError(f"cannot tell whether {model} goes with {' or '.join(found)}; name its mmproj file")
    order = (kind, *_PREFERRED)
    return next((file for wanted in order for file in found if encoders[file][1] == wanted), next(iter(found), None))


def open_mmproj(model: Checkpoint, given: str | os.PathLike[str] | None) -> Checkpoint | None:
    """The file given, or the one beside the model or in its hub repository."""
    if given is not None:
        return read_gguf(Path(os.path.expanduser(given)))
    if repository := hub.repository_of(model.path):
        file = choose(model.path.name, repository.files, repository=True)
        return read_gguf(repository.fetch(file)) if file else None
    try:
        file = choose(model.path.name, os.listdir(model.path.parent))
    except OSError as error:
        raise FileError(f"cannot look for an mmproj file in {model.path.parent}: {error.strerror}") from error
    return read_gguf(model.path.parent / file) if file else None
