"""Reading and writing files, with errors that name the file."""

import json
import os
import stat
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from plait.errors import FileError
from plait.quant.layouts import Layout
from plait.quant.tensor import Tensor

MAX_HEADER_BYTES = 256 << 20

# What people save by mistake in place of a model, by its first bytes in lower case.
_IMPOSTORS = (
    (b"version https://git-lfs", "a Git LFS pointer, not the file itself; run `git lfs pull`"),
    ((b"<!doctype", b"<html", b"<head", b"<?xml"), "a web page; download the file from its direct link"),
    ((b"pk\x03\x04", b"\x80\x02"), "a PyTorch pickle or a zip archive; plait reads GGUF and safetensors"),
)


@dataclass(frozen=True)
class Entry:
    """Where a header says that a tensor is."""

    name: str
    layout: Layout
    shape: tuple[int, ...]
    offset: int


class Reader:
    """An open file that many threads can read at once. It closes when its last tensor is dropped.

    Bytes are read, not mapped: mapped pages would count as resident beside a backend's packed copy.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # Opening a pipe would wait for ever.
            if not stat.S_ISREG(path.stat().st_mode):
                self.refuse("is not a regular file")
            self._file = path.open("rb", buffering=0)
        except OSError as error:
            raise FileError(f"cannot open {path}: {error.strerror}") from error
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self.size, self._modified = self._stamp()
        if not self.size:
            self.refuse("is empty")

    def refuse(self, problem: str) -> NoReturn:
        raise FileError(f"{self.path} {problem}")

    def refuse_as_not(self, kind: str) -> NoReturn:
        """Say what the file is instead, if that can be told."""
        start = self.read(0, min(self.size, 256)).tobytes().lstrip(b"\xef\xbb\xbf \t\r\n").lower()
        found = next((what for marks, what in _IMPOSTORS if start.startswith(marks)), f"not {kind}")
        self.refuse(f"is {found}")

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        result = np.empty(count, np.uint8)
        done = 0
        try:
            while done < count:
                # macOS refuses reads of 2 GiB or more.
                if not (got := self._read_into(result[done : done + (1 << 30)].data, offset + done)):
                    self.refuse("was cut short while it was being read")
                done += got
            # Weights are read long after the header, and must not come from whatever was copied over the file since.
            if self._stamp() != (self.size, self._modified):
                self.refuse("has changed since it was opened; load it again")
        except OSError as error:
            raise FileError(f"cannot read {self.path}: {error.strerror}") from error
        return result

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _read_into(self, target: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [target], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(target)

    def tensors(self, entries: Sequence[Entry], start: int) -> dict[str, Tensor]:
        """Check that the entries, whose offsets count from `start`, lie apart and inside the file."""
        tensors = {entry.name: self._tensor(entry, start + entry.offset) for entry in entries}
        if len(tensors) < len(entries):
            self.refuse("is damaged: two tensors have the same name")
        end = 0
        for entry in sorted(entries, key=lambda entry: entry.offset):
            if entry.offset < end:
                self.refuse(f"is damaged: tensor {entry.name} overlaps the one before it")
            end = entry.offset + tensors[entry.name].nbytes
            if start + end > self.size:
                self.refuse(f"is cut short: it has {self.size:,} bytes, but {entry.name} ends at {start + end:,}")
        return tensors

    def _tensor(self, entry: Entry, offset: int) -> Tensor:
        if not entry.name.isprintable() or min(entry.shape) < 1 or entry.shape[-1] % entry.layout.block:
            self.refuse(f"is damaged: {entry.name[:80]!r} cannot be a {entry.layout} tensor of {list(entry.shape)}")
        row_bytes = entry.layout.row_bytes(entry.shape[-1])

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            return self.read(offset + start * row_bytes, (stop - start) * row_bytes).reshape(stop - start, row_bytes)

        return Tensor(entry.name, entry.layout, entry.shape, read)


def read_text(path: Path) -> str:
    """A UTF-8 file's text, without any BOM and with plain newlines."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise FileError(f"{path} is not UTF-8 text") from None


def parse_json(reader: Reader, offset: int, count: int, kind: str) -> Any:
    if count > min(MAX_HEADER_BYTES, reader.size - offset):
        reader.refuse_as_not(f"{kind}, or is cut short")
    try:
        return json.loads(reader.read(offset, count).tobytes())
    except (ValueError, RecursionError) as error:
        reader.refuse_as_not(f"{kind} ({error})")


def read_json(path: Path) -> Any:
    reader = Reader(path)
    return parse_json(reader, 0, reader.size, "valid JSON")


def read_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """A JSON file that holds an object. An optional file that is absent counts as empty."""
    if optional and not path.exists():
        return {}
    if not isinstance(value := read_json(path), dict):
        raise FileError(f"{path} does not hold a JSON object")
    return value


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A temporary path to write to. It becomes `path` if the block succeeds, and is removed if not."""
    partial = path.parent / f".{path.name}.{os.urandom(4).hex()}.part"
    try:
        try:
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from error
