"""A sequence in a file. The format is a lasting promise; docs/batches.md describes it."""

import hashlib
import json
import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from plait.backends.base import Storage
from plait.errors import FileError
from plait.formats.files import Reader, atomic_path
from plait.graph.state import PAGE, Paged
from plait.memory.history import NEXT, ROW, SPAN_START, TIME, History, Marks
from plait.quant.layouts import Layout
from plait.runtime.capacity import row_bytes

MAGIC = b"PLAITSEQ"
VERSION = 1
_PREAMBLE = struct.Struct("<8sII")  # magic, version, header bytes
_MAX_HEADER_BYTES = 1 << 20
_DIGEST_BYTES = 32
_MARK_BYTES = 16
# Rows move this many pages at a time, so a long sequence needs little extra memory.
_CHUNK_PAGES = 32


@dataclass(frozen=True)
class Format:
    """What a context's rows mean. A file is loaded only where all of this is the same."""

    architecture: str
    fingerprint: str
    kv_type: Layout
    states: Sequence[Paged]

    def sections(self, rows: int, marks: int) -> list[dict[str, Any]]:
        paged = [
            {"kind": "paged", "layer": state.layer, "first": 0, "bytes": rows * row_bytes(state, self.kv_type)}
            for state in self.states
        ]
        return [{"kind": "marks", "bytes": marks * _MARK_BYTES}, *paged]

    def chunks(self, rows: int) -> Iterator[tuple[Paged, slice, int]]:
        """The paged sections in file order, in parts: a state, a slice of the page table and the rows in it."""
        for state in self.states:
            for start in range(0, rows, _CHUNK_PAGES * PAGE):
                yield state, slice(start // PAGE, start // PAGE + _CHUNK_PAGES), min(_CHUNK_PAGES * PAGE, rows - start)


def save(path: Path, form: Format, history: History, storage: Storage) -> None:
    header = {
        "architecture": form.architecture,
        "model": form.fingerprint,
        "kv_type": form.kv_type.name,
        "rows": history.length,
        "sections": form.sections(history.length, len(history.marks)),
    }
    text = json.dumps(header).encode()
    head = _PREAMBLE.pack(MAGIC, VERSION, len(text)) + text
    head += hashlib.sha256(head).digest() + history.marks.astype("<i4").tobytes()
    digest = hashlib.sha256(head)
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(head)
        for state, pages, rows in form.chunks(history.length):
            # The rest of the last page may hold another sequence's rows.
            data = np.ascontiguousarray(storage.read(state, history.pages[pages])[:rows]).data
            digest.update(data)
            file.write(data)
        file.write(digest.digest())


@contextmanager
def backup(form: Format, storage: Storage, pages: Sequence[int]) -> Iterator[Callable[[], None]]:
    """Gives a function that puts back what the pages hold now. That waits on disk, as memory may be full."""
    if not pages:
        yield lambda: None
        return
    from tempfile import TemporaryFile

    chunks = [(state, pages[chunk]) for state, chunk, _ in form.chunks(len(pages) * PAGE)]

    def restore(file: IO[bytes]) -> None:
        while True:
            # A second Ctrl-C must not leave the rows half restored.
            with suppress(KeyboardInterrupt):
                file.seek(0)
                for state, part in chunks:
                    data = file.read(len(part) * PAGE * row_bytes(state, form.kv_type))
                    storage.write(state, part, np.frombuffer(data, np.uint8).reshape(len(part) * PAGE, -1))
                return

    try:
        with TemporaryFile() as file:
            for state, part in chunks:
                file.write(storage.read(state, part).tobytes())
            file.flush()
            yield lambda: restore(file)
    except OSError as error:
        raise FileError(f"cannot keep the old rows in a temporary file: {error.strerror or error}") from error


class SavedFile:
    """A file whose header is sound and fits `form`."""

    def __init__(self, file: Reader, form: Format) -> None:
        self._file, self._form = file, form
        self._offset, self._digest = 0, hashlib.sha256()
        self.rows, marks = self._check_header(self._read_header())
        self.marks = self._read_marks(marks)

    def transfer(self, storage: Storage, pages: "array[int]") -> None:
        """Read the rows into `pages`, which are rubbish if this raises."""
        for state, chunk, rows in self._form.chunks(self.rows):
            width = row_bytes(state, self._form.kv_type)
            padded = np.zeros((len(pages[chunk]) * PAGE, width), np.uint8)
            padded[:rows] = self._read(rows * width).reshape(rows, width)
            storage.write(state, pages[chunk], padded)
        self._check_digest()

    def _read_header(self) -> dict[str, Any]:
        if self._file.read(0, min(len(MAGIC), self._file.size)).tobytes() != MAGIC:
            self._file.refuse("is not a saved plait sequence")
        _, version, length = _PREAMBLE.unpack(self._read(_PREAMBLE.size).tobytes())
        if version != VERSION:
            self._file.refuse(f"has format version {version}, and this plait reads version {VERSION}")
        if length > _MAX_HEADER_BYTES:
            self._damaged("its header is too long")
        text = self._read(length).tobytes()
        self._check_digest()
        try:
            header = json.loads(text)
        except (ValueError, RecursionError):
            header = None
        if not isinstance(header, dict):
            self._damaged("its header is not a JSON object")
        return header

    def _check_header(self, header: dict[str, Any]) -> tuple[int, int]:
        """The numbers of rows and of marks."""
        form = self._form
        if header.get("model") != form.fingerprint:
            other = f"a {header.get('architecture')!r} with other weights or settings"
            self._file.refuse(f"was saved from another model: {other}")
        if (kv_type := header.get("kv_type")) != form.kv_type.name:
            self._file.refuse(f"was saved with kv_type {kv_type!r}, and this context has '{form.kv_type}'")
        match header:
            case {"rows": int(rows), "sections": [{"bytes": int(mark_bytes)}, *_]} if rows >= 0 and mark_bytes >= 0:
                marks = mark_bytes // _MARK_BYTES
            case _:
                self._damaged("its header does not count its rows")
        sections = form.sections(rows, marks)
        if header["sections"] != sections:
            self._damaged("its sections are not those of this model's layers")
        wanted = self._offset + sum(section["bytes"] for section in sections) + _DIGEST_BYTES
        if self._file.size != wanted:
            self._damaged(f"it has {self._file.size} bytes, not {wanted}")
        return rows, marks

    def _read_marks(self, count: int) -> Marks:
        marks = self._read(count * _MARK_BYTES).view("<i4").reshape(count, 4).astype(np.int32)
        rows = marks[:, ROW]
        in_range = (marks >= 0).all() and (rows < self.rows).all() and (rows[1:] > rows[:-1]).all()
        if not (in_range and (marks[:, TIME] < marks[:, NEXT]).all() and (marks[:, SPAN_START] <= rows).all()):
            self._damaged("its positions are impossible")
        return marks

    def _read(self, count: int) -> NDArray[np.uint8]:
        if self._offset + count > self._file.size:
            self._damaged("it is cut short")
        data = self._file.read(self._offset, count)
        self._offset += count
        self._digest.update(data.data)
        return data

    def _check_digest(self) -> None:
        expected = self._digest.digest()
        if self._read(_DIGEST_BYTES).tobytes() != expected:
            self._damaged("its checksum is wrong")

    def _damaged(self, problem: str) -> NoReturn:
        self._file.refuse(f"is damaged: {problem}")
