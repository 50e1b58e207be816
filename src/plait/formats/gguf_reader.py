"""Reads GGUF headers, trusting no count or offset in them."""

import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from plait.errors import FileError, UnsupportedError
from plait.formats.checkpoint import Checkpoint
from plait.formats.files import MAX_HEADER_BYTES, Entry, Reader
from plait.formats.gguf_types import ARRAY, SCALARS, STRING, TENSOR_TYPES
from plait.formats.settings import Settings
from plait.quant.tensor import Tensor

MAX_ENTRIES = 1 << 17  # keys, and tensors
MAX_STRINGS = 1 << 22  # in all arrays together
SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)

_STRINGS_AT_ONCE = 1024


def _short_strings(data: bytes, most: int) -> tuple[list[str], int]:
    """The strings that `data` starts with, for as long as they have 1 to 255 bytes and no NUL; and their size.

    Start-up waits for a vocabulary's 300,000 strings, and a loop over them is several times slower than this.
    """
    raw = np.frombuffer(data, np.uint8)
    if len(raw) < 9 or most < 16:
        return [], 0
    # Such a string's length is one byte and seven zeros. Each guess at a start must lead exactly to the next.
    starts = np.flatnonzero((raw[:-8] != 0) & (raw[1:-7] == 0))[: most + 1]
    if len(starts) < 2 or starts[0]:
        return [], 0
    lengths = np.ndarray(len(raw) - 7, "<u8", data, strides=1)[starts[:-1]]
    sound = (lengths < 256) & (lengths == np.diff(starts) - 8) & (raw[starts[:-1] + 8] != 0)
    count = len(sound) if sound.all() else int(sound.argmin())
    text = raw[: starts[count]].copy()
    text[starts[:count]] = 0
    return text.tobytes().decode("utf-8", "replace").split("\0" * 8)[1:], len(text)


class _Header:
    """A cursor over the start of a file, which reads more of it as needed."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.data = b""
        self.at = 0
        self.strings_left = MAX_STRINGS

    def reach(self, end: int) -> bytes:
        """The file's start, at least as far as `end`."""
        have = len(self.data)
        if end > have:
            if end > self.reader.size:
                self.reader.refuse(f"is cut short or damaged: its header runs past its {self.reader.size:,} bytes")
            if end > MAX_HEADER_BYTES:
                self.reader.refuse(f"has a header of more than {MAX_HEADER_BYTES >> 20} MiB")
            wanted = min(max(end, 2 * have, 2 << 20), self.reader.size, MAX_HEADER_BYTES)
            self.data += self.reader.read(have, wanted - have).data
        return self.data

    def take(self, count: int) -> bytes:
        start, self.at = self.at, self.at + count
        return self.reach(self.at)[start : self.at]

    def scalar(self, code: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int, code: str = "<Q") -> int:
        count: int = self.scalar(code)
        if count > limit:
            self.reader.refuse(f"is damaged: it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return self.take(self.scalar("<Q")).decode("utf-8", "replace")

    def strings(self) -> list[str]:
        count = self.count("strings", self.strings_left)
        self.strings_left -= count
        result: list[str] = []
        while wanted := min(count - len(result), _STRINGS_AT_ONCE):
            # Room for strings of the usual length; any that lie past it are read one by one.
            end = min(self.at + 48 * wanted, self.reader.size, MAX_HEADER_BYTES)
            found, size = _short_strings(self.reach(end)[self.at : end], wanted)
            self.at += size
            result += found
            result += [self.string() for _ in range(wanted - len(found))]
        return result

    def value(self, key: str) -> Any:
        kind = self.scalar("<I")
        if kind != ARRAY:
            return self.string() if kind == STRING else self.scalar(self.code(key, kind))
        if (kind := self.scalar("<I")) == STRING:
            return self.strings()
        dtype = np.dtype(self.code(key, kind))
        return np.frombuffer(self.take(self.scalar("<Q") * dtype.itemsize), dtype)

    def code(self, key: str, kind: int) -> str:
        if kind not in SCALARS:
            self.reader.refuse(f"is damaged: {key} has {'nested arrays' if kind == ARRAY else f'value type {kind}'}")
        return SCALARS[kind]

    def metadata(self, count: int) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        for _ in range(count):
            key = self.string()
            if not 0 < len(key) < 1024 or not key.isprintable() or key in metadata:
                self.reader.refuse(f"is damaged: the key {key[:80]!r} is malformed or repeated")
            metadata[key] = self.value(key)
        return metadata

    def entry(self) -> Entry:
        name = self.string()
        axes = self.count("axes for a tensor", 4, "<I")
        shape = struct.unpack(f"<{axes}Q", self.take(8 * axes))[::-1] or (1,)
        kind, offset = struct.unpack("<IQ", self.take(12))
        if kind not in TENSOR_TYPES:
            raise UnsupportedError(f"{self.reader.path}: tensor {name[:80]!r} has the unknown weight type {kind}")
        return Entry(name, TENSOR_TYPES[kind], shape, offset)


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    reader = Reader(path)
    header = _Header(reader)
    if not b"GGUF".startswith(header.take(min(4, reader.size))):
        reader.refuse_as_not("a GGUF file")
    version = header.scalar("<I")
    if version in (2 << 24, 3 << 24):
        raise UnsupportedError(f"{path} is a big-endian GGUF file; plait reads little-endian ones")
    if version not in (2, 3):
        raise UnsupportedError(f"{path} is GGUF version {version}; plait reads versions 2 and 3")
    tensor_count = header.count("tensors", MAX_ENTRIES)
    metadata = header.metadata(header.count("keys", MAX_ENTRIES))
    entries = [header.entry() for _ in range(tensor_count)]
    alignment = Settings(metadata, f"{path}: ").integer("general.alignment", 32)
    if alignment & (alignment - 1) or any(entry.offset % alignment for entry in entries):
        reader.refuse(f"is damaged: its alignment, {alignment}, is no power of two or does not fit its tensors")
    return metadata, reader.tensors(entries, header.at + -header.at % alignment)


def _shard_path(path: Path, index: int, count: int) -> Path:
    return path.with_name(SHARD.sub(f"-{index + 1:05}-of-{count:05}", path.name))


def read_gguf(path: Path) -> Checkpoint:
    """Open a GGUF file, or a split one by any of its parts."""
    metadata, tensors = _read_file(path)
    split = Settings(metadata, f"{path}: ")
    count = split.integer("split.count", 1, low=0)
    if count > 1:
        if not SHARD.search(path.name):
            raise FileError(f"{path} is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf")
        total, tensors = split.integer("split.tensors.count", low=0), {}
        for index in reversed(range(count)):
            if not (part := _shard_path(path, index, count)).exists():
                raise FileError(f"{part} is missing; it is part {index + 1} of {count}")
            # The first part comes last, so its metadata is what remains.
            metadata, more = _read_file(part)
            if Settings(metadata, f"{part}: ").integer("split.no", low=0) != index or tensors.keys() & more.keys():
                raise FileError(f"{part} is not part {index + 1} of this model")
            tensors = more | tensors
        if len(tensors) != total:
            raise FileError(f"the {count} parts of {path} hold {len(tensors)} tensors, but should hold {total}")
        path = _shard_path(path, 0, count)
    return Checkpoint("gguf", Path(SHARD.sub("", path.name)).stem, path, metadata, tensors)
