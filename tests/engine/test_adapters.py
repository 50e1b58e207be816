"""Adapters through `Model`: sharing steps, the prefix cache, activation and lifetimes."""

import gc
import weakref
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait.adapter import Adapter, Changes
from plait.engine.adapting import Adaptation
from plait.errors import InputError, PlaitError, UnsupportedError
from plait.memory.prefix import PrefixIndex, named_keys
from tests.adapter_files import lora_tensors, save_peft, write_control_vector, write_lora
from tests.models.running import TOLERANCE, batch, reference, tokens
from tests.tiny import WIDTH, nmse

GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 0}
PROMPT, INVOCATION = tokens(40), [0, 1, 0]
INVOKED = [*PROMPT[:9], *INVOCATION, *PROMPT[9:], *INVOCATION, 7, 8]


def lora(model, folder, seed=0, **options):
    description = model.description
    path = folder / f"{seed}.gguf"
    if not path.exists():
        write_lora(path, lora_tensors(description, seed), description.architecture, **options)
    return model.load_adapter(path)


def said(reply):
    return [(entry.token, entry.logprob) for entry in reply.logprobs]


def test_requests_with_different_adapters_share_steps_and_keep_their_bits(load, steps, tmp_path):
    def choices(model):
        one, two = lora(model, tmp_path), lora(model, tmp_path, 1)
        vector = model.load_adapter(write_control_vector(tmp_path / f"{id(model)}.gguf", {1: np.ones(WIDTH)}))
        return [None, {one: 1}, {one: 0.5}, {two: 1}, {one: 1, two: -1}, {vector: 2}]

    alone = load()
    expected = [said(alone.generate(PROMPT, adapters=adapters, **GREEDY)) for adapters in choices(alone)]
    assert len(set(map(tuple, expected))) == len(expected)
    model = load()
    steps.allow(0)
    streams = [model.generate(PROMPT, stream=True, adapters=adapters, **GREEDY) for adapters in choices(model)]
    steps.allow(None)
    assert [list(stream) and said(stream.reply) for stream in streams] == expected
    assert [1] * len(expected) in steps.rows


def test_the_prefix_cache_is_keyed_on_content_and_scale(model, tmp_path):
    one, twin, other = lora(model, tmp_path), lora(model, tmp_path), lora(model, tmp_path, 1)

    def cached(adapters, prompt=PROMPT):
        return model.generate(prompt, adapters=adapters, **GREEDY).usage.cached_tokens

    assert [cached(adapters) for adapters in (None, {one: 1}, {one: 2}, {other: 1}, {one: 1, other: 1})] == [0] * 5
    hits = ({}, {one: 0}, {twin: 1.0}, {one: 1, twin: 1}, {other: 1, one: 1})
    assert [cached(adapters) for adapters in hits] == [len(PROMPT) - 1] * 5
    follow_up = PROMPT + model.generate(PROMPT, adapters={one: 1}, **GREEDY).tokens
    assert cached({one: 1}, follow_up) == len(follow_up) - 1


def test_every_entry_point_takes_adapters(model, tmp_path):
    adapters, messages = {lora(model, tmp_path): 1}, [{"role": "user", "content": "hi"}]
    for one, many, prompt in ((model.generate, model.generate_many, "hi"), (model.chat, model.chat_many, messages)):
        expected = said(one(prompt, adapters=adapters, **GREEDY))
        assert [said(reply) for reply in many([prompt] * 2, adapters=adapters, **GREEDY)] == [expected] * 2
        assert expected != said(one(prompt, **GREEDY))


@pytest.mark.parametrize("name", ["bert", "bert-reranker"])
def test_embeddings_and_scores_match_peft(tiny, load, tmp_path, name):
    model, peft = load(name), save_peft(tiny(name), tmp_path, target_modules=["query", "value"])
    adapters = {model.load_adapter(tmp_path): 3}
    for module in peft.modules():
        if hasattr(module, "set_scale"):
            module.set_scale("default", 3)
    if name == "bert":
        expected = reference(peft, input_ids=PROMPT).last_hidden_state[0].mean(axis=0)
        assert nmse(model.embed([PROMPT], normalize=False, adapters=adapters)[0], expected) <= TOLERANCE
        assert nmse(model.embed([PROMPT], normalize=False)[0], expected) > 10 * TOLERANCE
    else:
        (item,) = model.reranking_inputs("a", ["b c"])
        expected = reference(peft, input_ids=item.tokens, token_type_ids=item.tags).logits[0]
        assert nmse(model.rerank("a", ["b c"], adapters=adapters), expected) <= TOLERANCE
        assert nmse(model.rerank("a", ["b c"]), expected) > 10 * TOLERANCE


def test_an_activated_lora_matches_peft_and_reuses_the_base_models_rows(tiny, model, tmp_path):
    peft = save_peft(tiny("llama"), tmp_path, task_type="CAUSAL_LM", alora_invocation_tokens=INVOCATION)
    adapters = {model.load_adapter(tmp_path): 1}
    plain = model.generate(INVOKED, **GREEDY)
    reply = model.generate(INVOKED, adapters=adapters, **GREEDY)
    assert reply.usage.cached_tokens == len(INVOKED) - 5 and said(reply) != said(plain)
    assert not set(reply.tokens) & set(INVOCATION)
    output = reference(peft, input_ids=INVOKED + reply.tokens)
    expected = output.logits[0].log_softmax(-1)[range(len(INVOKED) - 1, len(INVOKED) + 5), reply.tokens]
    assert np.allclose([logprob for _, logprob in said(reply)], expected, atol=5e-3)
    # With no invocation it does nothing.
    assert said(model.generate(PROMPT, adapters=adapters, **GREEDY)) == said(model.generate(PROMPT, **GREEDY))


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_activation_does_not_depend_on_cuts_or_the_cache(load, tmp_path, name):
    def answers(model, warm):
        plain, late = lora(model, tmp_path), lora(model, tmp_path, 1, invocation=INVOCATION)
        if warm:
            model.generate(INVOKED, adapters={plain: 1, late: -1}, **GREEDY)
        reply = model.generate(INVOKED, adapters={plain: 1, late: 1}, **GREEDY)
        assert reply.usage.cached_tokens == (len(INVOKED) - 5 if warm else 0)
        first, first_plain = (model.embed([INVOKED], pooling="cls", adapters=each) for each in ({late: 1}, None))
        assert np.array_equal(first, first_plain)
        return said(reply), model.embed([INVOKED], adapters={late: 1}).tolist()

    assert answers(load(name, micro_batch=7), warm=False) == answers(load(name), warm=True)


def test_an_encoder_refuses_an_activated_lora(load, tmp_path):
    with pytest.raises(UnsupportedError, match="encoder"):
        lora(load("bert"), tmp_path, invocation=INVOCATION)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([1, 11, 111, None]), max_size=12),
    st.lists(st.sampled_from([1, 11]), min_size=1, max_size=3),
)
def test_an_activated_lora_starts_at_its_last_invocation(rows, invocation):
    adapter = Adapter("a", Changes(directions={0: np.ones(4, np.float32)}), invocation)
    start = max((row for row in range(len(rows)) if rows[row : row + len(invocation)] == invocation), default=99)
    runs = Adaptation({adapter: 1}, rows).runs(0, 14)
    assert [bool(mix) for low, high, mix in runs for _ in range(low, high)] == [row >= start for row in range(14)]


def test_a_bidirectional_span_is_keyed_on_its_adapters_and_stays_whole():
    adapter = Adapter("a", Changes(directions={0: np.ones(4, np.float32)}))
    keys = named_keys(b"picture", 3, causal=False)
    adapted, index = Adaptation({adapter: 1}, ()).keyed(keys), PrefixIndex()
    index.add(0, adapted)
    assert not list(index.matches(keys)) and not list(index.matches(adapted, 2))
    assert list(index.matches(adapted)) == [(0, 3)]


def test_bad_adapters_are_refused_before_any_work(load, model, tmp_path):
    own, closed, foreign = lora(model, tmp_path), lora(model, tmp_path), lora(load(), tmp_path)
    closed.close()
    for adapters, cause in (
        ({closed: 1}, "unloaded"),
        ({foreign: 1}, "another model"),
        ({own: float("nan")}, "finite"),
        ({"path.gguf": 1}, "load_adapter"),
        ([own], "a dict"),
    ):
        for call in (model.generate, model.embed):
            with pytest.raises(InputError, match=cause):
                call("hi", adapters=adapters)
    assert model.engine.counters.requests == 0


def test_unloading_harms_no_request_and_frees_the_weights_after_it(load, steps, tmp_path):
    other, model = load(), load(max_sequences=1)
    prompts = (PROMPT, PROMPT[::-1])
    expected = [said(reply) for reply in other.generate_many(prompts, adapters={lora(other, tmp_path): 1}, **GREEDY)]
    adapter = lora(model, tmp_path)
    weights = weakref.ref(adapter.changes)
    steps.allow(2)
    streams = [model.generate(prompt, stream=True, adapters={adapter: 1}, **GREEDY) for prompt in prompts]
    steps.wait_until_held()
    adapter.close()
    gc.collect()
    steps.allow(None)
    assert [list(stream) and said(stream.reply) for stream in streams] == expected
    gc.collect()
    assert weights() is None


def test_a_hundred_loads_leave_nothing_and_change_nothing(model, tmp_path):
    before, arrays = said(model.generate(PROMPT, **GREEDY)), []
    for turn in range(100):
        adapter = lora(model, tmp_path)
        arrays += [weakref.ref(pair.a) for pair in adapter.changes.pairs.values()]
        model.generate(PROMPT[:4], adapters={adapter: 1 + turn}, max_tokens=1)
        # Dropping it is as good as closing it.
        if turn % 2:
            adapter.close()
    gc.collect()
    assert not any(array() is not None for array in arrays)
    assert said(model.generate(PROMPT, **GREEDY)) == before


def test_every_order_of_closing_and_collecting(tiny, tmp_path):
    """Whatever is left either gives the same bits or says that it is closed."""
    events = [(verb, name) for verb in ("close", "drop") for name in ("model", "context", "adapter")]
    # Each thing is closed, or dropped without that.
    orders = [order for order in permutations(events, 3) if len({name for _, name in order}) == 3]
    assert len(orders) == 48
    expected = None
    gc.freeze()  # so that collections pass over all that the suite has imported
    try:
        for order in orders:
            held = {"model": plait.load(tiny("llama").gguf, threads=1, context_size=64)}
            held |= {"context": held["model"].context(), "adapter": lora(held["model"], tmp_path)}
            work, weights = (
                batch({"tokens": PROMPT[:5], "adapters": {held["adapter"]: 1}}),
                weakref.ref(held["adapter"].changes),
            )
            found = held["context"].decode(work).logits.copy()
            expected = found if expected is None else expected
            held["model"].generate(PROMPT[:5], adapters={held["adapter"]: 1}, max_tokens=1)
            closed = set()
            for verb, name in order:
                if verb == "close":
                    held[name].close()
                    closed |= set(held) if name == "model" else {name}
                else:
                    del held[name]
                gc.collect()
                if "adapter" in held:
                    assert (held["adapter"].changes is None) == ("adapter" in closed), order
                if "context" in closed and "context" in held:
                    with pytest.raises(PlaitError, match="closed"):
                        held["context"].decode(work)
                elif "context" in held:
                    held["context"].remove(0)
                    assert np.array_equal(held["context"].decode(work).logits, expected), order
                if "model" in closed:
                    with pytest.raises(PlaitError, match="closed"):
                        lora(held["model"], tmp_path)
            del work
            gc.collect()
            assert weights() is None, order
    finally:
        gc.unfreeze()
