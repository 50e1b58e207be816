"""Many requests at once, and the ways in which they end."""

import gc
import io
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plait
from plait.engine import waiting
from tests.tiny import VOCAB

SEEDED = {"max_tokens": 30, "seed": 5, "logprobs": 0, "ignore_eos": True, "repeat_penalty": 1.2}
ENDLESS = {"ignore_eos": True, "stream": True}


def prompts(count, longest=60):
    rng = np.random.default_rng(0)
    return [rng.integers(3, VOCAB, rng.integers(1, longest)).tolist() for _ in range(count)]


def settle():
    for thread in threading.enumerate():
        if thread.name == "plait-engine":
            thread.join(60)
            assert not thread.is_alive()


@pytest.mark.parametrize("settings", [{}, {"max_sequences": 3, "micro_batch": 7}, {"kv_type": "q8_0"}])
def test_a_batch_equals_its_requests_alone(load, settings):
    alone, together = load(speculate=False, **settings), load(**settings)
    expected = [alone.generate(prompt, **SEEDED).choices for prompt in prompts(8)]
    assert [reply.choices for reply in together.generate_many(iter(prompts(8)), **SEEDED)] == expected
    assert together.engine.counters.steps < alone.engine.counters.steps / 2


def test_calls_from_many_threads_batch_together(model, steps):
    expected = model.generate([9] * 40, **SEEDED).choices
    steps.allow(0)
    barrier = threading.Barrier(8, action=lambda: steps.allow(None))

    def ask(_):
        stream = model.generate([9] * 40, stream=True, **SEEDED)
        barrier.wait(60)
        list(stream)
        return stream.reply.choices

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [expected] * 8
    assert [1] * 8 in steps.rows


def test_when_memory_is_full_none_fails_and_each_may_use_all_of_it(load):
    model, options = load(context_size=150), SEEDED | {"max_tokens": None}
    replies = model.generate_many(prompts(4, 20), **options)
    assert model.engine.counters.pauses > 0
    for prompt, reply in zip(prompts(4, 20), replies, strict=True):
        assert (len(prompt) + len(reply.tokens), reply.finish_reason) == (151, "context")
        assert reply.choices == model.generate(prompt, **options).choices


def test_chat_many_checks_everything_first(model, steps):
    good, long = [{"role": "user", "content": "Hi"}], [{"role": "user", "content": "x" * 600}]
    with pytest.raises(plait.ContextLengthError, match=r"conversations\[1\]"):
        model.chat_many([good, long])
    with pytest.raises(plait.InputError, match="prompts must be a list"):
        model.generate_many("abc")
    assert (model.chat_many([]), steps.rows) == ([], [])
    assert model.chat_many([good], **SEEDED)[0].choices == model.chat(good, **SEEDED).choices


@pytest.mark.parametrize("leave", ["close", "drop"])
@pytest.mark.parametrize(("steps_first", "rows_computed"), [(1, 2 * 8), (6, 40 + 2)], ids=["reading", "answering"])
def test_leaving_stops_the_work_within_a_step(load, steps, leave, steps_first, rows_computed):
    model = load(micro_batch=8)
    steps.allow(steps_first)
    stream = model.generate([4] * 40, **ENDLESS)
    steps.wait_until_held()
    if leave == "close":
        stream.close()
        assert (list(stream), stream.reply.finish_reason) == ([], "cancelled")
    else:
        del stream
    steps.allow(None)
    settle()
    assert steps.total == rows_computed


def test_leaving_the_queue_touches_nobody(load, steps):
    model = load(max_sequences=1)
    steps.allow(2)
    staying, leaving = model.generate([4], stream=True, **SEEDED), model.generate([5] * 9, **ENDLESS)
    steps.wait_until_held()
    leaving.close()
    steps.allow(None)
    assert len(list(staying)) == 30
    settle()
    assert steps.total == 30


@pytest.mark.parametrize("stream", [False, True])
def test_ctrl_c_cancels_only_its_own_request(model, steps, monkeypatch, stream):
    def interrupt(queue):
        steps.wait_until_held()
        raise KeyboardInterrupt

    steps.allow(0)
    other = model.generate([4], stream=True, **SEEDED)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(waiting, "_take", interrupt)
        kept = model.generate([5], ignore_eos=True, stream=stream)
        next(kept)
    steps.allow(None)
    assert len(list(other)) == 30
    settle()
    assert steps.total <= 31


def test_one_requests_failure_does_not_harm_the_others(model, steps):
    def poison(batch):
        if any(list(span.tokens) == [13, 13] for span in batch.spans):
            raise MemoryError("poisoned")

    steps.before = poison
    steps.allow(0)
    good = model.generate([4], stream=True, **SEEDED)
    poisoned = model.generate([13, 13], stream=True, n=2)
    banned = model.generate([6], stream=True, n=2, logit_bias=dict.fromkeys(range(VOCAB), -np.inf))
    unheard = model.request([7], model.defaults)
    unheard.on_piece = unheard.on_done = lambda _: 1 / 0
    model.engine.submit(unheard)
    steps.allow(None)
    with pytest.raises(MemoryError, match="poisoned"):
        list(poisoned)
    with pytest.raises(plait.PlaitError, match="every token is banned"):
        list(banned)
    list(good)
    assert isinstance(unheard.error, ZeroDivisionError)
    assert good.reply.choices == model.generate([4], **SEEDED).choices


def test_closing_fails_what_is_running_and_what_comes_later(model, steps):
    context, batch = model.context(size=64), plait.Batch()
    batch.add([1])
    streams = [model.generate([4], n=64, **ENDLESS) for _ in range(9)]
    model.close()
    for call in lambda: list(streams[-1]), lambda: model.generate("a"), model.context, lambda: context.decode(batch):
        with pytest.raises(plait.PlaitError, match="closed"):
            call()


def test_a_stream_outlives_its_model_and_then_all_is_collected(tiny):
    model = plait.load(tiny("llama").gguf)
    stream, backend = model.generate([4], stream=True, **SEEDED), weakref.ref(model.backend)
    del model
    gc.collect()
    assert len(list(stream)) == 30
    del stream
    settle()
    gc.collect()
    assert backend() is None


def test_the_process_exits_cleanly_in_mid_answer_having_imported_little(tiny):
    code = f"""if True:
        import sys, plait
        assert "numpy" not in sys.modules
        stream = plait.load({str(tiny("llama").gguf)!r}, quiet=True).generate("a", stream=True, ignore_eos=True, n=128)
        next(stream)
        print(*sorted({{"gguf", "huggingface_hub", "torch", "jinja2", "rich"}} & set(sys.modules)))
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "\n", "")


@pytest.mark.parametrize(("terminal", "quiet"), [(True, False), (True, True), (False, False)])
def test_the_progress_bar_shows_only_on_a_terminal(load, monkeypatch, terminal, quiet):
    model, stderr = load(quiet=quiet), io.StringIO()
    model.generate("a", max_tokens=1)
    stderr.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    model.generate_many(["a", "b", "c"], max_tokens=2)
    assert "3/3" in stderr.getvalue() if terminal and not quiet else not stderr.getvalue()
