"""From what a user typed to a `Checkpoint`."""

import os
from dataclasses import replace
from pathlib import Path

from plait.errors import FileError, InputError
from plait.formats import hub
from plait.formats.checkpoint import Checkpoint
from plait.formats.gguf_reader import read_gguf
from plait.formats.safetensors import INDEX, WEIGHTS, read_folder
from plait.formats.selection import select


def _open_path(path: Path, weights: bool) -> Checkpoint:
    if path.name in (WEIGHTS, INDEX, "config.json"):
        return read_folder(path.parent, weights=weights)
    if not path.is_dir():
        return read_gguf(path)
    files = os.listdir(path)
    if any(file.lower().endswith(".gguf") for file in files):
        first = select(str(path), files, None, weights=weights)[0]
        if first.lower().endswith(".gguf"):
            return read_gguf(path / first)
    return read_folder(path, weights=weights)


def open_checkpoint(
    source: str | os.PathLike[str], *, weights: bool = True, screen: hub.Screen | None = None
) -> Checkpoint:
    """Open a GGUF file, a folder, or a hub name such as `org/repo` or `org/repo:Q4_K_M`.

    With `weights=False` a Hugging Face model's weights are neither downloaded nor listed. `screen` sees a
    repository's config.json before its weights are downloaded, and may refuse it.
    """
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(f"a model is a path or a hub name, not {source!r}")
    path = Path(os.path.expanduser(source))
    try:
        if path.exists():
            return _open_path(path, weights)
    except OSError as error:
        raise FileError(f"cannot open {path}: {error.strerror}") from error
    name = hub.NAME.fullmatch(source) if isinstance(source, str) else None
    if not name or name[1].lower().endswith((".gguf", ".safetensors")):
        raise FileError(f"{path} does not exist; a model is a GGUF file, a folder or a hub name such as org/repo")
    path = hub.fetch(name[1], name[2], weights=weights, screen=screen)
    found = read_folder(path, weights=weights) if path.is_dir() else read_gguf(path)
    return replace(found, name=name[1] + (f":{name[2]}" if name[2] else ""))
