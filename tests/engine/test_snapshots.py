"""The prefix cache on models whose state fades: windowed and recurrent ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.backends.cpu.backend import CpuBackend
from plait.engine.scheduler import Scheduler, Task
from plait.memory.prefix import token_keys
from tests.engine.test_engine import SEEDED, prompts
from tests.runtime.machine import check_pages
from tests.runtime.test_context import batch, fresh
from tests.runtime.toy import KINDS, VOCAB, toy
from tests.tiny import CHATML, WIDTH

models = pytest.mark.parametrize("name", ["gemma3", "qwen3next", "nemotron-h"])

# Like Qwen3's, its generation prompt opens the reasoning, which it leaves out of earlier turns.
REWRITING = CHATML.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
SYSTEM = {"role": "system", "content": "You are brief, and you never say a thing twice. " * 2}
LONG = SEEDED | {"max_tokens": 70}


def user(text):
    return {"role": "user", "content": text}


@models
def test_a_second_turn_computes_only_its_tail_though_the_answer_is_rewritten(load, steps, name):
    warm, cold = (load(name, chat_template=REWRITING, context_size=1000) for _ in range(2))
    messages = [SYSTEM, user("What is the capital of France?")]
    settled = len(warm.template.encode(messages, add_generation_prompt=False))
    warm.chat(messages, **LONG)
    messages += [{"role": "assistant", "content": "Paris."}, user("And of Peru?")]
    before = steps.total
    reply = warm.chat(messages, **SEEDED)
    assert settled <= reply.usage.cached_tokens < settled + 12
    assert steps.total - before == reply.usage.prompt_tokens - reply.usage.cached_tokens + SEEDED["max_tokens"] - 1
    assert reply.choices == cold.chat(messages, **SEEDED).choices


@models
def test_another_conversation_starts_after_the_system_message(load, name):
    warm, cold = load(name, context_size=1000), load(name, context_size=1000)
    warm.chat([SYSTEM, user("Tell me all that you know about the history of Rome.")], **LONG)
    reply = warm.chat([SYSTEM, user("Why?")], **SEEDED)
    assert reply.usage.cached_tokens >= len(warm.template.encode([SYSTEM], add_generation_prompt=False)) - 1
    assert reply.choices == cold.chat([SYSTEM, user("Why?")], **SEEDED).choices


@models
def test_the_end_of_an_answer_serves_one_follow_up_after_another(load, name):
    warm, cold = load(name, context_size=1000), load(name, context_size=1000)
    history = [*range(3, 90)]
    history += warm.generate(history, **SEEDED).tokens
    for question in [5] * 70, [6] * 70:
        reply = warm.generate(history + question, **SEEDED)
        assert reply.usage.cached_tokens >= len(history) - 1
    assert reply.choices == cold.generate(history + question, **SEEDED).choices


@models
def test_an_edit_to_a_long_prompt_replays_only_part_of_it(load, name, monkeypatch):
    monkeypatch.setattr("plait.engine.scheduler.LONG_READ", 200)
    warm, cold = load(name, context_size=1000), load(name, context_size=1000)
    document = np.random.default_rng(0).integers(3, 90, 240).tolist()
    warm.generate(document, **SEEDED)
    document[130] += 1
    reply = warm.generate(document, **SEEDED)
    assert 120 <= reply.usage.cached_tokens <= 130
    assert reply.choices == cold.generate(document, **SEEDED).choices


@models
def test_several_answers_read_a_mixed_prompt_once(load, steps, name):
    prompt = [[*range(3, 60)], np.random.default_rng(0).normal(size=(9, WIDTH)), [7] * 30]
    together = load(name, micro_batch=40).generate(prompt, n=3, **SEEDED)
    assert steps.total == 95 + 3 * SEEDED["max_tokens"]
    assert together.choices == load(name, max_sequences=1).generate(prompt, n=3, **SEEDED).choices


@models
def test_requests_that_are_paused_and_evicted_equal_those_run_alone(load, name):
    alone, crowded = load(name), load(name, context_size=230, micro_batch=16)
    expected = [alone.generate(prompt, **LONG).choices for prompt in prompts(6)]
    assert [reply.choices for reply in crowded.generate_many(prompts(6), **LONG)] == expected
    assert crowded.engine.counters.pauses


def test_more_texts_than_slots_are_embedded(load, monkeypatch):
    texts = [[token, token + 1] for token in range(3, 60)]
    expected = load("qwen3next").embed(texts)
    monkeypatch.setattr(CpuBackend, "free_bytes", lambda _: 1 << 20)
    short = load("qwen3next", quiet=True)
    assert short.context().slots < len(texts)
    assert np.array_equal(short.embed(texts), expected)


class Bench:
    """A scheduler over a context of the toy model, whose every output is checked against a cold run."""

    def __init__(self, kind, max_running=4, **settings):
        self.context, _ = toy({"states": KINDS[kind]}, **{"size": 5000, "sequences": max_running + 3} | settings)
        self.scheduler, self.wanted, self.computed = Scheduler(self.context, max_running), {}, 0

    def add(self, prompt, outputs=1, boundaries=()):
        task = Task(token_keys(prompt), boundaries)
        self.wanted[task] = outputs
        self.scheduler.add(task)

    def step(self):
        for task, rows in (chunks := self.scheduler.plan()):
            assert self.context.length(task.seq) == task.stored and rows <= task.pending
        spans = [
            {"tokens": task.keys()[task.stored :][:rows], "snapshots": [row - task.stored for row in task.due(rows)]}
            | {"seq": task.seq}
            for task, rows in chunks
        ]
        for (task, rows), logits in zip(chunks, self.context.decode(batch(*spans)).logits, strict=True):
            task.stored += rows
            self.computed += rows
            if not task.pending:
                assert np.array_equal(logits, -fresh(task.keys().tolist(), states=self.context.description.states)[-1])
                task.output.append(int(logits[0]) % VOCAB)
                if len(task.output) == self.wanted[task]:
                    self.scheduler.remove(task)
                    del self.wanted[task]

    def finish(self):
        before = self.computed
        for _ in range(5000):
            if not self.wanted:
                return self.computed - before
            self.step()
        raise AssertionError("the tasks never finished")


runs = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 20, 45])), min_size=1, max_size=3)
arrivals = st.lists(st.tuples(runs, st.integers(1, 6), st.lists(st.integers(0, 140), max_size=3), st.integers(0, 4)))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sampled_from(list(KINDS)), st.integers(150, 500), st.integers(5, 80), st.integers(2, 30), arrivals)
def test_every_task_finishes_with_a_cold_runs_logits_however_few_the_slots(kind, size, micro_batch, slots, script):
    bench = Bench(kind, size=size, micro_batch=micro_batch, slots=slots)
    for prompt_runs, outputs, boundaries, steps in script:
        bench.add([token for token, count in prompt_runs for _ in range(count)], outputs, boundaries)
        for _ in range(steps):
            if bench.wanted:
                bench.step()
    bench.finish()
    check_pages(bench.context)


@pytest.mark.parametrize("kind", ["windowed", "hybrid"])
def test_tasks_that_arrive_together_read_a_common_prefix_once(kind):
    bench = Bench(kind)
    for ending in 1, 2, 3:
        bench.add([9] * 300 + [ending] * 100)
    assert bench.finish() == 300 + 3 * 100


@pytest.mark.parametrize("kind", ["windowed", "hybrid"])
def test_a_row_where_prompts_have_parted_gets_a_snapshot(kind):
    bench, costs = Bench(kind), []
    # The last is nearest to the first, which has no snapshot there.
    for ending in [5] * 100, [1] * 100, [5] + [6] * 99:
        bench.add([9] * 300 + ending)
        costs.append(bench.finish())
    assert costs == [400, 400, 100]
