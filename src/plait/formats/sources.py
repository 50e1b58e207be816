"""From what a user typed to a `Checkpoint`."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from plait.errors import FileError, InputError
from plait.formats import hub
from plait.formats.checkpoint import Checkpoint
from plait.formats.gguf_reader import read_gguf
from plait.formats.safetensors import INDEX, WEIGHTS, read_folder
from plait.formats.selection import PEFT_CONFIG, select


class HubName(NamedTuple):
    repo: str
    tag: str | None

    def __str__(self) -> str:
        return f"{self.repo}:{self.tag}" if self.tag else self.repo


def locate(source: str | os.PathLike[str], what: str, read: Callable[[Path], Checkpoint]) -> Checkpoint | HubName:
    """Read a path that exists. Anything else must be a name on the hub."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(f"{what} is a path or a hub name, not {source!r}")
    path = Path(os.path.expanduser(source))
    try:
        if path.exists():
            return read(path)
    except OSError as error:
        raise FileError(f"cannot open {path}: {error.strerror}") from error
    name = hub.NAME.fullmatch(source) if isinstance(source, str) else None
    if not name or name[1].lower().endswith((".gguf", ".safetensors")):
        raise FileError(f"{path} does not exist; {what} is a GGUF file, a folder or a hub name such as org/repo")
    return HubName(name[1], name[2])


def _open_path(path: Path, weights: bool) -> Checkpoint:
    if path.name in (WEIGHTS, INDEX, "config.json"):
        return read_folder(path.parent, weights=weights)
    if not path.is_dir():
        return read_gguf(path)
    files = os.listdir(path)
    if PEFT_CONFIG in files or any(file.lower().endswith(".gguf") for file in files):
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
    name = locate(source, "a model", lambda path: _open_path(path, weights))
    if isinstance(name, Checkpoint):
        return name
    path = hub.fetch(name.repo, name.tag, weights=weights, screen=screen)
    found = read_folder(path, weights=weights) if path.is_dir() else read_gguf(path)
    return replace(found, name=str(name))
