"""Windows, recurrent state and snapshots, on the toy model."""

import hashlib
import itertools
import json
import struct

import numpy as np
import pytest

from plait.errors import BatchError, FileError, InputError, NoRoomError, RollbackError
from plait.graph.state import PAGE, Paged, Recurrent
from tests.runtime.machine import SEQUENCES, Machine, check_pages, run_machine
from tests.runtime.test_context import assert_holds, batch, fresh, tokens
from tests.runtime.toy import KINDS, WINDOW, recompute, toy

FADING = [kind for kind in KINDS if kind != "dense"]


def made(kind, **settings):
    return toy({"states": KINDS[kind]}, **{"size": 2000, "sequences": SEQUENCES} | settings)


def window_pages(context):
    return context._ledger.keeper.pages.held - 1


@pytest.mark.parametrize(
    ("kind", "micro_batch", "slots"),
    [
        ("windowed", 7, 400),
        ("windowed", 16, 2),
        ("all windowed", 512, 400),
        ("recurrent", 512, 8),
        ("hybrid", 16, 400),
        ("everything", 9, 400),
        ("everything", 40, 12),
    ],
)
def test_any_calls_equal_a_fresh_recomputation(kind, micro_batch, slots):
    def make():
        context, _ = made(kind, size=350, micro_batch=micro_batch, slots=slots)
        return Machine(context, lambda rows: (-(hidden := recompute(rows, KINDS[kind])), hidden), cramped=slots < 400)

    run_machine(make, examples=25)


@pytest.mark.parametrize("kind", ["windowed", "everything"])
def test_a_long_batch_runs_in_a_windows_worth_of_pages_and_two_slots(kind):
    context, backend = made(kind, micro_batch=50, slots=2)
    assert len(backend.cells[KINDS[kind][2]]) <= 12
    ids = tokens(1900)
    found = [context.decode(batch({"tokens": part, "outputs": "all"})).logits for part in (ids[:1000], ids[1000:])]
    assert np.array_equal(np.concatenate(found), -fresh(ids, states=KINDS[kind]))
    assert window_pages(context) == 3


def test_generating_frees_pages_as_they_leave_the_window():
    context, _ = made("windowed")
    for token in tokens(300):
        context.decode(batch({"tokens": [token]}))
        assert window_pages(context) <= 3
        assert context.cut_point(0, back := max(context.length() - PAGE, 0)) == back
    assert_holds(context, 0, tokens(300))


@pytest.mark.parametrize("kind", FADING)
def test_any_number_of_a_spans_rows_can_be_dropped(kind):
    context, _ = made(kind, micro_batch=16, slots=80)
    for dropped in range(71):
        context.remove(0)
        context.decode(batch({"tokens": tokens(90)}))
        context.decode(batch({"tokens": tokens(70, 90), "snapshots": "all"}))
        context.remove(0, start=160 - dropped)
        assert_holds(context, 0, tokens(160 - dropped))
        assert len(context._ledger.history(0).trail.snapshots) == 1, "those of the earlier decode are gone"


@pytest.mark.parametrize("kind", ["windowed", "all windowed"])
def test_a_window_is_whole_wherever_it_falls_in_its_pages(kind):
    context, _ = made(kind)
    for row in range(70, 70 + PAGE):
        context.remove(0)
        context.decode(batch({"tokens": tokens(250), "snapshots": [row]}))
        assert context.cut_point(0, row) == row
        context.remove(0, start=row)
        assert_holds(context, 0, tokens(row))


@pytest.mark.parametrize("kind", FADING)
def test_a_cut_where_the_state_is_gone_names_the_nearest_row_and_changes_nothing(kind):
    context, _ = made(kind)
    context.decode(batch({"tokens": tokens(400), "snapshots": [64]}, {"tokens": [1], "seq": 1}))
    for cut in (lambda: context.remove(0, start=200), lambda: context.copy(0, 1, end=200)):
        with pytest.raises(RollbackError, match=r"row 200, .* nearest row that works is 64"):
            cut()
    assert context.cut_point(0, 200) == 64
    assert_holds(context, 0, tokens(400))
    assert_holds(context, 1, [1])
    context.copy(0, 1, end=64)
    assert_holds(context, 1, tokens(64))


def test_sequences_share_a_step_and_copies_share_slots():
    context, backend = made("hybrid")
    context.decode(batch({"tokens": tokens(9), "snapshots": [3, 5]}))
    for seq in range(1, SEQUENCES):
        context.copy(0, seq)
    assert context._ledger.keeper.slots.held - 1 == 3
    context.decode(batch(*({"tokens": [seq], "seq": seq} for seq in range(SEQUENCES))))
    assert len(backend.steps) == 2
    reads, writes = backend.steps[-1].slots.T.tolist()
    assert len(set(reads)) == 1 and len(set(writes) - set(reads)) == SEQUENCES


def test_the_most_crowded_snapshots_make_way_for_new_ones():
    context, _ = made("recurrent", slots=8)
    assert context.snapshots == 3
    context.decode(batch({"tokens": tokens(100), "snapshots": [40, 80, 82]}))
    context.decode(batch({"tokens": tokens(5, 100), "snapshots": [1]}))
    assert {context.cut_point(0, row) for row in range(106)} == {0, 40, 80, 101, 105}
    with pytest.raises(BatchError, match="sequence 0 than the 3"):
        context.decode(batch(*[{"tokens": [1, 2], "snapshots": [1, 2]}] * 2))
    with pytest.raises(NoRoomError, match="more than 8 slots"):
        context.decode(batch({"tokens": tokens(9), "snapshots": "all"}))
    assert_holds(context, 0, tokens(105))


@pytest.mark.parametrize("snapshots", ["every", 2, [4], [-1], [0.5], [[1]], True])
def test_impossible_snapshots_are_refused(snapshots):
    with pytest.raises(BatchError, match="span 0: snapshots"):
        batch({"tokens": tokens(3), "snapshots": snapshots})


def test_other_impossible_settings_are_refused():
    with pytest.raises(BatchError, match="bidirectional"):
        batch({"tokens": tokens(3), "snapshots": [1], "causal": False})
    with pytest.raises(InputError, match="slots"):
        made("hybrid", slots=1)


def test_windows_let_more_rows_fit_in_the_same_memory():
    sizes = []
    for window in None, WINDOW:
        states = (Paged(0, 1, 2, 2), *(Paged(layer, 1, 2, 2, window) for layer in range(1, 6)))
        context, backend = toy({"states": states}, free=1 << 20, size=10**6)
        assert backend.nbytes <= backend.free
        sizes.append(context.size)
    assert sizes[1] > 4 * sizes[0]


def test_slots_count_against_free_memory():
    told, states = [], (Recurrent(0, "sum", 2**18), Paged(1, 1, 2, 2))
    context, _ = toy({"states": states}, free=20 << 20, notify=told.append)
    assert told == ["the context is capped at 10 slots instead of 784, as 20 MiB of memory is free"]
    assert (context.slots, context.snapshots) == (10, 4)
    with pytest.raises(NoRoomError, match="no room for a context"):
        toy({"states": states}, free=3 << 20)


@pytest.fixture
def saved(tmp_path):
    context, backend = made("everything")
    context.decode(batch({"tokens": tokens(290), "snapshots": [70]}, {"tokens": tokens(10, 290), "snapshots": "all"}))
    context.save(tmp_path / "saved")
    return tmp_path / "saved", context, backend


def parts(path):
    data = path.read_bytes()
    end = 16 + int.from_bytes(data[12:16], "little")
    return json.loads(data[16:end]), data[end + 32 : -32]


def test_a_file_holds_the_windows_and_the_lasting_snapshots_as_documented(saved):
    path, context, backend = saved
    header, body = parts(path)
    assert (header["window"], header["snapshots"]) == ([[32, 96], [224, 300]], [70])
    assert header["sections"][1:] == [
        {"kind": "recurrent", "name": "sum", "layer": 0, "bytes": 2 * 8},
        {"kind": "paged", "layer": 1, "bytes": 300 * 8},
        {"kind": "windowed", "layer": 2, "bytes": 140 * 8},
    ]
    trail, (slots, _, window) = context._ledger.history(0).trail, backend.cells.values()
    assert body.startswith(slots[[trail.snapshots[70], trail.slot]].tobytes())
    assert body.endswith(window[trail.pages].ravel()[np.r_[32:96, 224:300]].tobytes())
    other, _ = made("everything")
    other.load(path, seq=2)
    assert_holds(other, 2, tokens(300))
    other.remove(2, start=70)
    assert_holds(other, 2, tokens(70))


@pytest.mark.parametrize(
    "changes",
    [{"snapshots": rows} for rows in (None, [0], [301], [70, 70], ["70"], [200], list(range(60, 70)))]
    + [{"window": window} for window in ({}, [], [32], [[32, 96, 128]], [[33, 97], [224, 300]], [[224, 300], [32, 96]])]
    + [{"window": [[0, 128], [288, 300]]}],
)
def test_a_file_with_an_impossible_trail_is_refused(saved, changes):
    path, context, _ = saved
    header, body = parts(path)
    text = json.dumps(header | changes).encode()
    data = b"PLAITSEQ" + struct.pack("<II", 1, len(text)) + text
    data += hashlib.sha256(data).digest() + body
    path.write_bytes(data + hashlib.sha256(data).digest())
    with pytest.raises(FileError, match=r"damaged: its (snapshots|window)"):
        context.load(path)


@pytest.mark.parametrize("failing", range(5))
def test_an_interrupted_load_over_the_last_slots_changes_nothing(saved, failing):
    context, backend = made("everything", size=301, sequences=1, slots=4)
    context.decode(batch({"tokens": tokens(200, 7), "snapshots": [100]}))
    context.decode(batch({"tokens": [1, 2], "snapshots": "all"}))
    context.remove(0, start=201)
    write, calls = backend.write, itertools.count()

    def interrupted(*arguments):
        write(*arguments)
        if next(calls) == failing:
            raise KeyboardInterrupt

    backend.write = interrupted
    with pytest.raises(KeyboardInterrupt):
        context.load(saved[0])
    check_pages(context)
    for rows in 200, 100:
        context.remove(0, start=rows)
        assert_holds(context, 0, tokens(rows, 7))
    context.load(saved[0])
    assert_holds(context, 0, tokens(300))
