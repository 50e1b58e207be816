"""The parts of a cluster that need no Ray."""

import subprocess
import sys

import numpy as np
import pytest

import plait
from plait.backends.cpu.backend import CpuPlan
from plait.cli import main
from plait.cluster.affinity import Affinity, marks
from plait.engine.engine import MOST_LOSSES
from plait.errors import LostError
from plait.server.failures import as_failure


def chat(*texts, system="Be brief."):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}, *turns]}


@pytest.mark.parametrize(
    ("first", "later", "continues"),
    [
        (chat("a"), chat("a", "b", "c"), True),
        (chat([{"type": "text", "text": "a", "cache_control": {}}]), chat("a", "b", "c"), True),
        ({"input": "a"}, {"input": [{"role": "user", "content": "a"}, {"role": "user", "content": "b"}]}, True),
        ({"prompt": "x" * 100}, {"prompt": "x" * 100 + "y" * 100}, True),
        ({"prompt": [1] * 100}, {"prompt": [1] * 200}, True),
        (chat("a"), chat("b"), False),
        (chat("a"), chat("a", "b", "c", system="Go on."), False),
        ({"prompt": "x" * 640 + "a" * 70}, {"prompt": "x" * 640 + "b" * 70}, False),
        ([], {"messages": [3], "prompt": 4}, False),
    ],
)
def test_only_a_continuation_goes_back_to_a_busier_replica(first, later, continues):
    affinity = Affinity(slack=2)
    assert affinity.choose(marks(first), {"home": 0, "other": 1}) == "home"
    assert affinity.choose(marks(later), {"home": 2, "other": 0}) == ("home" if continues else "other")


def test_a_conversation_moves_for_good_from_a_crowded_or_dead_replica():
    affinity, own = Affinity(slack=2), marks(chat("a"))
    loads = [{1: 0, 2: 1}, {1: 3, 2: 0}, {1: 0, 2: 1}, {1: 5}]
    assert [affinity.choose(own, one) for one in loads] == [1, 2, 2, 1]


def test_micro_batches_overlap_in_a_pipeline(tiny, monkeypatch):
    batch, events = plait.Batch(), []
    batch.add(tokens=list(range(200)) * 2, seq=0, outputs="all")

    def start(plan, step):
        results = plan.run(step)
        events.append(len(step.tokens))
        return lambda: events.append("wait") or results

    with plait.load(tiny("llama").folder, threads=1) as model:
        expected = model.context().decode(batch).logits
        monkeypatch.setattr(CpuPlan, "depth", 2, raising=False)
        monkeypatch.setattr(CpuPlan, "start", start, raising=False)
        assert np.array_equal(model.context().decode(batch).logits, expected)
    assert events == [67, 67, 67, "wait", 67, "wait", 67, "wait", 65, "wait", "wait", "wait"]


def test_an_answer_survives_a_few_losses_of_memory_but_not_many(tiny, monkeypatch):
    run, steps, fatal = CpuPlan.run, [], set()

    def failing(plan, step):
        steps.append(len(step.tokens))
        if len(steps) in fatal:
            raise LostError("gone")
        return run(plan, step)

    options = {"max_tokens": 12, "seed": 1, "ignore_eos": True}
    with plait.load(tiny("llama").folder, threads=1, speculate=False) as model:
        expected = model.generate([1, 2, 3], **options).tokens
        monkeypatch.setattr(CpuPlan, "run", failing)
        fatal.update(range(3, 3 + 2 * MOST_LOSSES, 2))
        assert model.generate([1, 2, 3], **options).tokens == expected
        assert steps[:6] == [1, 1, 1, 5, 1, 6]
        fatal.update(range(100))
        with pytest.raises(LostError) as caught:
            model.generate([1, 2, 3], **options)
    assert as_failure(caught.value).status == 503


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stages 0", "--stages must be"),
        ("--stages 2 --replicas 2", "together"),
        ("--ray auto", "needs --stages or --replicas"),
        ("--stages 2 --device cuda", "runs on CPUs"),
        ("--replicas 2", "does not exist"),
    ],
)
def test_bad_flags_are_refused_before_ray_is_imported(flags, message, capsys):
    assert main(["serve", "missing.gguf", "--port", "0", *flags.split()])
    assert message in capsys.readouterr().err and "ray" not in sys.modules


def test_a_plain_server_imports_nothing_of_the_cluster():
    code = "import sys, plait.cli.serve, plait.server.app; sys.exit(bool({'ray', 'plait.cluster'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
