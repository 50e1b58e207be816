import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from plait.batch import Batch
from plait.errors import InputError, NoRoomError, PlaitError, RollbackError, UnsupportedError
from plait.graph.state import PAGE
from tests.runtime.machine import SEQUENCES, Machine, check_pages, run_machine
from tests.runtime.toy import KINDS, PAGE_BYTES, VOCAB, Row, recompute, toy


def batch(*spans):
    made = Batch()
    for span in spans:
        made.add(**span)
    return made


def tokens(rows, first=0):
    return [(first + i) % VOCAB for i in range(rows)]


def fresh(ids, causal=True, states=KINDS["dense"]):
    rows = [Row(token, (p, p, p, 0), 0, p + 1 if causal else len(ids)) for p, token in enumerate(ids)]
    return recompute(rows, states)


def assert_holds(context, seq, ids):
    assert context.length(seq) == len(ids)
    found = context.decode(batch({"tokens": [7], "seq": seq, "snapshots": "all"})).logits
    assert np.array_equal(found, -fresh([*ids, 7], states=context.description.states)[-1:])
    context.remove(seq, start=len(ids))


@pytest.mark.parametrize(("multi_axis", "size", "micro_batch"), [(False, 100, 16), (True, 250, 7), (True, 150, 512)])
def test_any_calls_equal_a_fresh_recomputation(multi_axis, size, micro_batch):
    def make():
        context, _ = toy({"multi_axis": multi_axis}, size=size, micro_batch=micro_batch, sequences=SEQUENCES)
        return Machine(context, lambda rows: (-(hidden := recompute(rows)), hidden))

    run_machine(make, examples=40)


def test_shared_rows_are_computed_once_and_then_fork():
    context, backend = toy()
    tails = [{"tokens": [seq], "seq": seq} for seq in range(3)]
    result = context.decode(batch({"tokens": tokens(40), "seq": [0, 1, 2], "outputs": "none"}, *tails))
    assert [len(step.tokens) for step in backend.steps] == [40, 3]
    assert backend.copies == 2
    assert np.array_equal(result.logits, [-fresh([*tokens(40), seq])[-1] for seq in range(3)])


def test_shared_rows_after_different_histories_give_the_first_sequences_results():
    context, _ = toy()
    context.decode(batch({"tokens": [1], "seq": 0}, {"tokens": [2], "seq": 1}))
    result = context.decode(batch({"tokens": [3, 4], "seq": [1, 0]}), hidden="all", taps=[1])
    assert np.array_equal(result.hidden, fresh([2, 3, 4])[1:])
    assert np.array_equal(result.taps[1], result.hidden)
    assert_holds(context, 0, [1, 3, 4])


def test_ordinary_steps_copy_no_page_and_no_logits_and_plan_once():
    context, backend = toy(micro_batch=16)
    for rows in (40, 1, 1):
        assert context.decode(batch({"tokens": tokens(rows)})).logits is backend.results[-1]["logits"]
    assert (backend.copies, backend.plans) == (0, 1)


def test_a_decode_with_no_results_still_fills_memory():
    context, _ = toy()
    result = context.decode(batch({"tokens": [1, 2]}), logits=False)
    assert (result.logits, result.hidden, result.taps) == (None, None, {})
    assert context.decode(batch({"tokens": [3], "outputs": "none"})).logits.shape == (0, 2)
    assert_holds(context, 0, [1, 2, 3])


def test_a_long_bidirectional_span_runs_whole():
    context, backend = toy(size=2000)
    context.decode(batch({"tokens": tokens(800)}, {"embeddings": np.ones((862, 3)), "causal": False}, {"tokens": [1]}))
    assert [len(step.tokens) for step in backend.steps] == [512, 288, 862, 1]
    with pytest.raises(RollbackError, match=r"row 900 is inside a bidirectional span, which starts at row 800"):
        context.remove(0, start=900)
    assert context.length(0) == 1663


def test_size_counts_rows_however_they_are_spread():
    context, _ = toy(size=300)
    context.decode(batch(*({"tokens": [1], "seq": seq} for seq in range(256))))
    assert context.fits({0: 44}) and not context.fits({0: 44, 1: 1})
    with pytest.raises(NoRoomError, match="the batch has 45 rows, and 44 of the context's 300 are free"):
        context.decode(batch({"tokens": tokens(45)}))
    context.decode(batch({"tokens": tokens(44)}))
    assert context.room == 0


def test_a_full_context_of_prefixes_has_the_pages_to_fork_them_all():
    context, _ = toy(size=20, sequences=8)
    for seq in range(0, 8, 2):
        context.decode(batch({"tokens": [1, 2], "seq": seq}))
        context.copy(seq, seq + 1, end=1)
    context.decode(batch(*({"tokens": [3], "seq": seq} for seq in range(8))))
    assert context.room == 0


def test_a_copy_takes_no_room():
    context, _ = toy(size=100)
    context.decode(batch({"tokens": tokens(100)}))
    context.copy(0, 1)
    context.copy(0, 2, end=40)
    context.remove(0)
    assert context.room == 0
    context.remove(1)
    assert context.room == 60
    assert_holds(context, 2, tokens(40))


def test_the_size_is_the_trained_length_unless_memory_caps_it():
    told = []
    assert toy(notify=told.append)[0].size == 256 and not told
    context, backend = toy({"usual_size": 10**6}, free=100 * PAGE_BYTES, notify=told.append)
    assert context.size == 75 * PAGE and backend.nbytes <= backend.free
    assert len(told) == 1 and "capped at 2400 rows instead of 1000000" in told[0]
    with pytest.raises(NoRoomError, match="no room for a context"):
        toy(free=PAGE_BYTES - 1)


def test_fits_knows_when_short_memory_runs_out_of_pages_before_rows():
    context, _ = toy(free=8 * PAGE_BYTES)
    assert context.fits(dict.fromkeys(range(8), 1)) and not context.fits(dict.fromkeys(range(9), 1))
    with pytest.raises(NoRoomError, match="partly filled pages"):
        context.decode(batch(*({"tokens": [1], "seq": seq} for seq in range(9))))
    check_pages(context)


def test_an_encoder_packs_whole_sequences_and_keeps_nothing():
    context, backend = toy({"causal": False}, size=64, micro_batch=32)
    texts = [tokens(rows, seq) for seq, rows in enumerate([5, 20, 7, 64, 1, 30, 30])]
    result = context.decode(batch(*({"tokens": ids, "seq": seq} for seq, ids in enumerate(texts))), hidden="all")
    assert np.array_equal(result.hidden, np.concatenate([fresh(ids, causal=False) for ids in texts]))
    assert [len(step.tokens) for step in backend.steps] == [32, 64, 31, 30]
    assert (context.length(0), context.room) == (0, 64)
    with pytest.raises(UnsupportedError, match="encoder"):
        context.save("never written")


@pytest.mark.parametrize("micro_batch", [4, 512])
def test_an_encoders_later_span_sees_its_earlier_one(micro_batch):
    context, backend = toy({"causal": False}, micro_batch=micro_batch)
    spans = [{"tokens": ids, "seq": seq} for seq, ids in [(0, [1, 2, 3]), (1, [4, 5]), (0, [6, 7]), (2, [8])]]
    rows = [Row(token, (p, p, p, 0), 0, 3 if p < 3 else 5) for p, token in enumerate([1, 2, 3, 6, 7])]
    assert np.array_equal(context.decode(batch(*spans)).logits[[0, 2]], -recompute(rows)[[2, 4]])
    # Its pages do not outlive a step.
    assert backend.steps[0].tokens.tolist()[:7] == [1, 2, 3, 4, 5, 6, 7]


def forked():
    context, backend = toy(micro_batch=8, sequences=4)
    context.decode(batch({"tokens": tokens(40)}))
    context.copy(0, 1, end=35)
    return context, backend


FORKING = [{"tokens": tokens(3, 9)}, {"tokens": tokens(6, 20), "seq": 1}, {"tokens": [1], "seq": [2, 3]}]


def assert_still_forked(context):
    check_pages(context)
    for seq, rows in enumerate([40, 35, 0, 0]):
        assert_holds(context, seq, tokens(rows))


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_failure_in_a_later_micro_batch_changes_nothing(error):
    context, backend = forked()
    done = len(backend.steps)

    def fail_second():
        if len(backend.steps) > done:
            backend.before_step = lambda: None
            raise error

    backend.before_step = fail_second
    with pytest.raises(error):
        context.decode(batch(*FORKING))
    assert_still_forked(context)


@pytest.mark.parametrize("call", ["decode", "copy", "remove", "load"])
def test_an_interrupt_at_any_call_changes_nothing(call, tmp_path):
    context, _ = forked()
    context.save(tmp_path / "saved", seq=1)
    arguments = {"decode": [batch(*FORKING)], "copy": [1, 0], "remove": [0], "load": [tmp_path / "saved", 0]}[call]
    for wait in count():
        events = count()

        def interrupt(frame, event, _, wait=wait, events=events):
            ours = frame.f_globals["__name__"].startswith(("plait.memory", "plait.runtime"))
            # Once the commit is over, the call has succeeded.
            if ours and event in ("call", "c_return") and context.length(0) == 40 and next(events) == wait:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            getattr(context, call)(*arguments)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        check_pages(context)
        assert [context.length(seq) for seq in range(4)] == [40, 35, 0, 0]
        if wait % 10 == 0:
            assert_still_forked(context)
    assert wait > 10 and context.length(0) != 40


def test_threads_take_turns():
    context, _ = toy(size=1000, micro_batch=4)
    context.decode(batch({"tokens": tokens(10), "seq": 9}))

    def work(seq):
        for rows in range(1, 12):
            context.copy(9, seq)
            context.decode(batch({"tokens": tokens(rows, seq), "seq": seq}))
            assert_holds(context, seq, tokens(10) + tokens(rows, seq))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    check_pages(context)


def test_a_closed_context_says_so(tmp_path):
    context, _ = toy()
    context.decode(batch({"tokens": [1]}))
    context.close()
    context.close()
    for call in (lambda: context.decode(batch({"tokens": [1]})), lambda: context.save(tmp_path / "saved")):
        with pytest.raises(PlaitError, match="closed"):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "settings", [{"size": 0}, {"size": 2**40}, {"size": 1.5}, {"micro_batch": 0}, {"sequences": -1}, {"kv_type": "F32"}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        toy(**settings)


def test_q8_0_needs_whole_blocks():
    with pytest.raises(UnsupportedError, match="Q8_0 needs heads whose width is a multiple of 32"):
        toy(kv_type="q8_0")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda context: context.decode([1]), "Batch"),
        (lambda context: context.decode(batch({"tokens": [1]}), hidden=True), "hidden"),
        (lambda context: context.decode(batch({"tokens": [1]}), taps=[2]), "tapped layer"),
        (lambda context: context.decode(batch({"tokens": [1]}), taps=1), "taps"),
        (lambda context: context.remove(256), "sequence"),
        (lambda context: context.remove(0, start=-1), "start"),
        (lambda context: context.remove(0, start=True), "start"),
        (lambda context: context.copy(0, -1), "sequence"),
        (lambda context: context.copy(0, 1, end="3"), "end"),
        (lambda context: context.save(3), "not a path"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(InputError, match=cause):
        call(toy()[0])
