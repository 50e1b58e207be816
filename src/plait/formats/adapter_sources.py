"""From what a user typed to an adapter's files: a GGUF file, or the folder that PEFT saves."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from plait.errors import FileError, UnsupportedError
from plait.formats import hub
from plait.formats.checkpoint import Checkpoint
from plait.formats.files import read_object
from plait.formats.gguf_reader import read_gguf
from plait.formats.safetensors import read_safetensors
from plait.formats.selection import PEFT_CONFIG, gguf_files
from plait.formats.sources import locate

_WEIGHTS = "adapter_model.safetensors"


def _select(owner: str, files: Sequence[str], tag: str | None, *, weights: bool = True) -> list[str]:
    """A tag names a PEFT folder inside a repository, or else one of its GGUF files."""
    folder = f"{tag.strip('/')}/" if tag else ""
    if folder + PEFT_CONFIG in files:
        if folder + _WEIGHTS not in files:
            raise UnsupportedError(f"{owner} has no {_WEIGHTS}; plait never loads pickled weights, which can run code")
        return [folder + PEFT_CONFIG, folder + _WEIGHTS]
    if not any(file.lower().endswith(".gguf") for file in files):
        inner = [file.rpartition("/")[0] for file in files if file.endswith(f"/{PEFT_CONFIG}")]
        advice = f"; add one of its folders to the name, such as :{inner[0]}" if inner else ""
        raise FileError(f"{owner} is no adapter: it has no {folder}{PEFT_CONFIG} and no GGUF file{advice}")
    return gguf_files(owner, files, tag)


def _open_path(path: Path) -> Checkpoint:
    if path.name in (PEFT_CONFIG, _WEIGHTS, "adapter_model.bin"):
        path = path.parent
    if path.is_dir():
        first = _select(str(path), os.listdir(path), None)[0]
        if first == PEFT_CONFIG:
            config = read_object(path / PEFT_CONFIG)
            return Checkpoint("hf", path.resolve().name, path, config, read_safetensors(path / _WEIGHTS))
        path /= first
    return read_gguf(path)


def open_adapter(source: str | os.PathLike[str]) -> Checkpoint:
    """A PEFT folder's `metadata` is its adapter_config.json."""
    found = locate(source, "an adapter", _open_path)
    if isinstance(found, Checkpoint):
        return found
    path = hub.fetch(found.repo, found.tag, weights=True, screen=None, select=_select)
    return replace(_open_path(path), name=str(found))
