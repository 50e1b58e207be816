"""A sequence in a file. The format is a lasting promise; docs/batches.md describes it."""

import hashlib
import json
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from plait.backends.base import Storage
from plait.errors import FileError
from plait.formats.files import Reader, atomic_path
from plait.graph.state import PAGE, Paged, Recurrent, State
from plait.memory.history import NEXT, ROW, SPAN_START, TIME, History, Marks, Switches
from plait.memory.trail import MAX_SNAPSHOTS, Ranges, Reach, pages_for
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
_SKIPPED_BYTES = 1 << 22


class Outline(NamedTuple):
    """What a file holds of a sequence."""

    rows: int
    marks: int
    window: Ranges  # the rows that states with a window hold
    snapshots: Sequence[int]

    @property
    def moments(self) -> list[int]:
        """The numbers of rows after which recurrent state is held."""
        return sorted({*self.snapshots, self.rows} - {0})

    def ranges(self, state: Paged) -> Ranges:
        return self.window if state.window else [(0, self.rows)]


@dataclass(frozen=True)
class Format:
    """What a context's rows mean. A file is loaded only where all of this is the same."""

    architecture: str
    fingerprint: str
    kv_type: Layout
    states: Sequence[State]
    reach: Reach
    # A drafting head's fingerprint and states. They change no output, so a file need not have the same, or any.
    drafter: str = ""
    drafter_states: Sequence[State] = ()

    def sections(self, outline: Outline) -> list[dict[str, Any]]:
        return [{"kind": "marks", "bytes": outline.marks * _MARK_BYTES}, *self._sections(outline, self.states)]

    def drafter_section(self, outline: Outline) -> dict[str, Any]:
        sizes = (section["bytes"] for section in self._sections(outline, self.drafter_states))
        return {"model": self.drafter, "bytes": sum(sizes)}

    def _sections(self, outline: Outline, states: Sequence[State]) -> list[dict[str, Any]]:
        sections = []
        for state in states:
            if isinstance(state, Recurrent):
                kind, count = {"kind": "recurrent", "name": state.name}, len(outline.moments)
            else:
                kind = {"kind": "windowed" if state.window else "paged"}
                count = sum(stop - start for start, stop in outline.ranges(state))
            sections.append({**kind, "layer": state.layer, "bytes": count * row_bytes(state, self.kv_type)})
        return sections

    def chunks(self, outline: Outline, history: History) -> Iterator[tuple[State, Sequence[int], int]]:
        """The states' sections in file order, in parts: a state, some of its pages or a slot, and the rows there."""
        trail = history.trail
        for state in (*self.states, *self.drafter_states):
            if isinstance(state, Recurrent):
                yield from ((state, [trail.snapshots.get(row, trail.slot)], 1) for row in outline.moments)
                continue
            table = trail.pages if state.window else history.pages
            for first, last in outline.ranges(state):
                for start in range(first, last, _CHUNK_PAGES * PAGE):
                    stop = min(start + _CHUNK_PAGES * PAGE, last)
                    yield state, table[start // PAGE : pages_for(stop)], stop - start


def save(path: Path, form: Format, history: History, storage: Storage) -> None:
    trail = form.reach.trimmed(history.trail.only_lasting(), history.length)
    outline = Outline(history.length, len(history.marks), trail.ranges(history.length), trail.lasting)
    header = {
        "architecture": form.architecture,
        "model": form.fingerprint,
        "kv_type": form.kv_type.name,
        "rows": outline.rows,
        "window": outline.window,
        "snapshots": outline.snapshots,
        "sections": form.sections(outline),
    }
    if history.switches:
        header["adapters"] = [(row, key.hex()) for row, key in history.switches]
    if form.drafter_states:
        header["drafter"] = form.drafter_section(outline)
    text = json.dumps(header).encode()
    if len(text) > _MAX_HEADER_BYTES:
        raise FileError(f"cannot save {path}: the sequence changes adapters too often, {len(history.switches)} times")
    head = _PREAMBLE.pack(MAGIC, VERSION, len(text)) + text
    head += hashlib.sha256(head).digest() + history.marks.astype("<i4").tobytes()
    digest = hashlib.sha256(head)
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(head)
        for state, pages, rows in form.chunks(outline, history):
            # The rest of the last page may hold another sequence's rows.
            data = np.ascontiguousarray(storage.read(state, pages)[:rows]).data
            digest.update(data)
            file.write(data)
        file.write(digest.digest())


def _held(state: State, history: History) -> set[int]:
    """The pages or the slots that a history has in a state's pool."""
    if isinstance(state, Recurrent):
        return history.trail.slots - {0}
    return set(history.trail.pages) - {0} if state.window else set(history.pages)


def _rows_in(state: State, pages: Sequence[int]) -> int:
    return len(pages) * (1 if isinstance(state, Recurrent) else PAGE)


@contextmanager
def backup(form: Format, storage: Storage, before: History, after: History) -> Iterator[Callable[[], None]]:
    """Gives a function that puts back what `after` took from `before`. That waits on disk, as memory may be full."""
    chunks = []
    for state in (*form.states, *form.drafter_states):
        both = sorted(_held(state, before) & _held(state, after))
        chunks += [(state, both[start : start + _CHUNK_PAGES]) for start in range(0, len(both), _CHUNK_PAGES)]
    if not chunks:
        yield lambda: None
        return
    from tempfile import TemporaryFile

    def restore(file: IO[bytes]) -> None:
        while True:
            # A second Ctrl-C must not leave the rows half restored.
            with suppress(KeyboardInterrupt):
                file.seek(0)
                for state, part in chunks:
                    data = file.read(_rows_in(state, part) * row_bytes(state, form.kv_type))
                    storage.write(state, part, np.frombuffer(data, np.uint8).reshape(_rows_in(state, part), -1))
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
        header = self._read_header()
        self._drafter_bytes = self._check_drafter(header)
        self.outline = self._check_header(header)
        self._same_drafter = header.get("drafter") == form.drafter_section(self.outline)
        self.rows = self.outline.rows
        self.switches = self._check_switches(header.get("adapters", []))
        self.marks = self._read_marks(self.outline.marks)

    def check_adapters(self, key: bytes) -> None:
        """Refuse a file whose last row was computed with other adapters than the `Mix` with this key."""
        last = self.switches[-1][1] if self.switches else b""
        if last != key and self.rows:
            given = "and `load` was given none" if not key else "other than those given, or at other scales"
            self._file.refuse(f"was saved with adapters, {given}" if last else "was saved with no adapters")

    def transfer(self, storage: Storage, history: History) -> None:
        """Read into a history's pages and slots, which are rubbish if this raises.

        A head whose memory the file lacks gets zeros, so it drafts less well until new rows outweigh them.
        """
        for state, pages, rows in self._form.chunks(self.outline, history):
            width = row_bytes(state, self._form.kv_type)
            padded = np.zeros((_rows_in(state, pages), width), np.uint8)
            if self._same_drafter or state not in self._form.drafter_states:
                padded[:rows] = self._read(rows * width).reshape(rows, width)
            storage.write(state, pages, padded)
        for left in range(0 if self._same_drafter else self._drafter_bytes, 0, -_SKIPPED_BYTES):
            self._read(min(left, _SKIPPED_BYTES))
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

    def _check_header(self, header: dict[str, Any]) -> Outline:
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
        outline = Outline(rows, marks, *self._check_trail(header, rows))
        sections = form.sections(outline)
        if header["sections"] != sections:
            self._damaged("its sections are not those of this model's layers")
        wanted = self._offset + sum(section["bytes"] for section in sections) + self._drafter_bytes + _DIGEST_BYTES
        if self._file.size != wanted:
            self._damaged(f"it has {self._file.size} bytes, not {wanted}")
        return outline

    def _check_drafter(self, header: dict[str, Any]) -> int:
        section = header.get("drafter", {"bytes": 0})
        if not (isinstance(section, dict) and isinstance(size := section.get("bytes"), int) and size >= 0):
            self._damaged("its drafter's memory has no size")
        return size

    def _check_trail(self, header: dict[str, Any], rows: int) -> tuple[Ranges, list[int]]:
        """The window's rows and the snapshots. The end and each snapshot must have all that they can see."""
        reach, window, snapshots = self._form.reach, header.get("window"), header.get("snapshots")
        most = MAX_SNAPSHOTS if reach.window or reach.recurrent else 0
        if not (isinstance(snapshots, list) and len(snapshots) <= most and _ascend(snapshots, 1, rows)):
            self._damaged("its snapshots are impossible")
        if not (
            isinstance(window, list)
            and (reach.window or not window)
            and all(isinstance(pair, list) and len(pair) == 2 for pair in window)
            and _ascend(list(chain(*window)), 0, rows)
            and all(edge % PAGE == 0 or edge == rows for edge in chain(*window))
        ):
            self._damaged("its window is impossible")
        ranges = [(start, stop) for start, stop in window]
        if reach.window and any(reach.nearest_within(ranges, row) != row for row in (*snapshots, rows)):
            self._damaged("its window lacks rows")
        return ranges, snapshots

    def _check_switches(self, listed: Any) -> Switches:
        switches = None
        with suppress(TypeError, ValueError):
            switches = tuple((row, bytes.fromhex(key)) for row, key in listed)
        if switches is None or not _ascend([row for row, _ in switches], 0, self.rows - 1):
            self._damaged("its adapters are impossible")
        return switches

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


def _ascend(numbers: list[Any], low: int, high: int) -> bool:
    whole = all(type(number) is int for number in numbers)
    return whole and all(a < b for a, b in pairwise([low - 1, *numbers, high + 1]))
