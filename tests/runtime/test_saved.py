import hashlib
import itertools
import json
import struct

import numpy as np
import pytest

from plait.errors import FileError, NoRoomError
from tests.runtime.machine import check_pages
from tests.runtime.test_context import assert_holds, batch, tokens
from tests.runtime.toy import toy


def holding(rows, first=0, **settings):
    context, backend = toy(**{"sequences": 2} | settings)
    context.decode(batch({"tokens": tokens(rows, first)}))
    return context, backend


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my chat é.plait"


def write_as_documented(path, body, version=1, marks=(), **changes):
    """A file of two rows, built from docs/batches.md alone."""
    paged = [{"kind": "paged", "layer": layer, "bytes": 16} for layer in range(2)]
    sections = [{"kind": "marks", "bytes": 16 * len(marks)}, *paged]
    header = {"architecture": "toy", "model": "toy-1", "kv_type": "F16", "rows": 2, "window": [], "snapshots": []}
    header |= {"sections": sections} | changes
    text = json.dumps(header).encode()
    data = b"PLAITSEQ" + struct.pack("<II", version, len(text)) + text
    data += hashlib.sha256(data).digest() + np.array(marks, "<i4").tobytes() + body
    path.write_bytes(data + hashlib.sha256(data).digest())


def test_the_format_is_as_documented_and_holds_no_row_past_the_end(path):
    context, backend = holding(5)
    context.copy(0, 1, end=2)
    context.save(path, seq=1)
    write_as_documented(
        path.with_name("expected"), b"".join(cells[0, :2].tobytes() for cells in backend.cells.values())
    )
    assert path.read_bytes() == path.with_name("expected").read_bytes()


def test_a_long_sequence_moves_to_another_context(path):
    holding(1100, size=1200)[0].save(path)
    context, _ = holding(3, size=1200, micro_batch=5)
    context.load(str(path), seq=1)
    assert_holds(context, 1, tokens(1100))


def test_every_damaged_byte_and_every_wrong_length_is_refused(path):
    context, _ = holding(3)
    context.decode(batch({"tokens": [1, 2], "causal": False, "seq": 1}))
    context.save(path, seq=1)
    good = path.read_bytes()
    flipped = (good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in range(len(good)))
    for bad in (*flipped, *(good[:at] for at in range(len(good))), good + b"\0"):
        path.write_bytes(bad)
        with pytest.raises(FileError, match=f"{path.name} (is damaged|is empty|is not a saved|has format version)"):
            context.load(path)
    check_pages(context)
    assert_holds(context, 0, tokens(3))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 2}, "format version 2"),
        ({"drafter": {"bytes": -1}}, "drafter's memory has no size"),
        ({"drafter": {"bytes": 8}}, "damaged: it has"),
        ({"adapters": [[2, "00"]]}, "adapters are impossible"),
        ({"adapters": [[0, 7]]}, "adapters are impossible"),
        ({"adapters": [[0, "00"]]}, "saved with adapters"),
        ({"model": "toy-2"}, "another model"),
        ({"kv_type": "Q8_0"}, "kv_type 'Q8_0', and this context has 'F16'"),
        ({"rows": 10**30}, "sections"),
        ({"rows": -1}, "damaged"),
        ({"rows": "2"}, "damaged"),
        ({"sections": []}, "damaged"),
        ({"snapshots": [1]}, "snapshots"),
        ({"window": [[0, 2]]}, "window"),
        ({"marks": [[2, 0, 1, 0]]}, "impossible"),
        ({"marks": [[1, -9, -5, 1]]}, "impossible"),
        ({"marks": [[0, 0, 1, 1]]}, "impossible"),
    ],
)
def test_a_whole_file_that_does_not_fit_is_refused(path, changes, cause):
    context, _ = holding(3)
    write_as_documented(path, bytes(32), **changes)
    with pytest.raises(FileError, match=cause):
        context.load(path)
    assert_holds(context, 0, tokens(3))


def test_a_full_context_loads_over_its_own_rows_but_not_from_a_damaged_file(path):
    holding(250, first=1)[0].save(path)
    good = path.read_bytes()
    context, _ = holding(250)
    with pytest.raises(NoRoomError, match="250 rows, and 6 are free"):
        context.load(path, seq=1)
    path.write_bytes(good[:-40] + bytes(8) + good[-32:])
    with pytest.raises(FileError, match="checksum"):
        context.load(path)
    assert_holds(context, 0, tokens(250))
    path.write_bytes(good)
    context.load(path)
    assert_holds(context, 0, tokens(250, first=1))
    check_pages(context)


@pytest.mark.parametrize("interrupts", [{0}, {1}, {3}, {2, 4}])
def test_an_interrupted_load_over_a_full_context_changes_nothing(path, interrupts):
    holding(1100, first=1, size=1200)[0].save(path)
    context, backend = holding(1100, size=1200)
    context.copy(0, 1, end=3)
    write, calls = backend.write, itertools.count()

    def interrupted(*arguments):
        write(*arguments)
        if next(calls) in interrupts:
            raise KeyboardInterrupt

    backend.write = interrupted
    with pytest.raises(KeyboardInterrupt):
        context.load(path)
    check_pages(context)
    assert_holds(context, 0, tokens(1100))
    assert_holds(context, 1, tokens(3))


def test_a_load_with_nowhere_to_keep_the_old_rows_changes_nothing(path, monkeypatch):
    holding(250, first=1)[0].save(path)
    context, _ = holding(250)
    monkeypatch.setattr("tempfile.tempdir", str(path.parent / "missing"))
    with pytest.raises(FileError, match="temporary file"):
        context.load(path)
    assert_holds(context, 0, tokens(250))


@pytest.mark.parametrize(
    ("error", "seen"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "Full"), FileError)]
)
def test_a_failed_save_keeps_the_old_file_and_leaves_no_other(path, error, seen):
    context, backend = holding(3)
    path.write_bytes(b"old")

    def fail(*_):
        raise error

    backend.read = fail
    with pytest.raises(seen):
        context.save(path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_impossible_paths_are_named(tmp_path):
    context, _ = holding(3)
    (tmp_path / "folder").mkdir()
    for call in (context.save, context.load):
        for name in ("folder", "missing/file"):
            with pytest.raises(FileError, match=name.split("/")[0]):
                call(tmp_path / name)
    assert [file.name for file in tmp_path.iterdir()] == ["folder"]
