from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import plait
from plait.engine.embedding import packs
from tests.tiny import WIDTH, nmse

TEXTS = ["the cat", "a much longer text, of the kind that fills a micro-batch by itself", "x", "42 in all?", "the cat"]


def reference(tiny, *texts, **options):
    inputs = AutoTokenizer.from_pretrained(tiny.folder)(*texts, return_token_type_ids=len(texts) > 1, **options)
    return tiny.model(**{name: torch.tensor([values]) for name, values in inputs.items()})


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 60)), st.integers(1, 100), st.integers(1, 8))
def test_packs_hold_everything_once_and_leave_no_room_for_more(lengths, rows, most):
    groups = list(packs(lengths, rows, most))
    assert sorted(i for group in groups for i in group) == list(range(len(lengths)))
    for number, group in enumerate(groups):
        used = sum(lengths[i] for i in group)
        assert len(group) == 1 or (used <= rows and len(group) <= most)
        assert len(group) == most or all(used + lengths[i] > rows for later in groups[number + 1 :] for i in later)


@pytest.mark.parametrize(("name", "default"), [("bert", "mean"), ("qwen3-embedder", "last")])
def test_each_pooling_matches_transformers(load, tiny, name, default):
    model = load(name, micro_batch=32)
    states = [reference(tiny(name), text).last_hidden_state[0].numpy() for text in TEXTS]
    for pooling, pool in {"mean": lambda x: x.mean(0), "cls": lambda x: x[0], "last": lambda x: x[-1]}.items():
        assert nmse(model.embed(TEXTS, pooling=pooling, normalize=False), [pool(rows) for rows in states]) < 1e-4
    raw, unit = model.embed(TEXTS, pooling=default, normalize=False), model.embed(TEXTS)
    assert unit.dtype == np.float32
    np.testing.assert_allclose(unit, raw / np.linalg.norm(raw, axis=1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_vector_is_the_same_alone_in_a_batch_and_from_threads(load, name):
    model, texts = load(name), [*TEXTS, "z " * 200]
    together = model.embed(texts, pooling="mean")
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda text: model.embed(text, pooling="mean"), texts))
    assert (np.concatenate(alone) == together).all()
    assert model.embed([]).shape == (0, WIDTH)


def test_embedding_leaves_the_prefix_cache_alone(model):
    first = model.generate("the cat", max_tokens=5, seed=0, logprobs=0)
    model.embed(["a"] * 300)
    again = model.generate("the cat", max_tokens=5, seed=0, logprobs=0)
    assert again.usage.cached_tokens > 0
    assert again.choices == first.choices


def test_past_the_limit_is_an_error_unless_truncation_was_asked_for(load):
    model = load("bert", micro_batch=64)
    at_limit = model.embed("a " * 510)
    with pytest.raises(plait.ContextLengthError, match=r"texts\[1\].* 513 tokens.* 512"):
        model.embed(["a", "a " * 510 + "b"])
    assert (model.embed("a " * 510 + "b", truncate=True) == at_limit).all()


@pytest.mark.parametrize("query", ["the cat", "a b c d e f g h i j k l m n o p q r s t u v w x y z"])
@pytest.mark.parametrize("limit", [20, 21, 512])
def test_reranking_matches_transformers(load, tiny, query, limit):
    model, cut = load("bert-reranker", context_size=limit), {"truncation": True, "max_length": limit}
    expected = [reference(tiny("bert-reranker"), query, text, **cut).logits.item() for text in TEXTS]
    np.testing.assert_allclose(model.rerank(query, TEXTS, truncate=True), expected, atol=5e-3)
    assert model.rerank(query, []).shape == (0,)


def test_a_classifier_with_several_labels_gives_a_row_for_each_document(load):
    assert load("xlm-roberta-reranker").rerank("a", ["b", "c"]).shape == (2, 3)


@pytest.mark.parametrize(
    ("name", "call", "cause"),
    [
        ("bert", lambda model: model.generate("a"), "cannot generate"),
        ("bert", lambda model: model.chat([{"role": "user", "content": "a"}]), "cannot generate"),
        ("bert", lambda model: model.rerank("a", ["b"]), "not a reranker"),
        ("bert", lambda model: model.embed(["a"], pooling="max"), "pooling must be"),
        ("bert", lambda model: model.embed(["a", None]), r"texts\[1\].*NoneType"),
        ("llama", lambda model: model.embed([""]), "empty"),
        ("bert-reranker", lambda model: model.embed("a"), "is a reranker"),
        ("bert-reranker", lambda model: model.rerank("a", "b"), "documents must be a list"),
        ("bert-reranker", lambda model: model.rerank("a", ["b " * 600]), "604 tokens"),
    ],
)
def test_misuse_is_refused(load, name, call, cause):
    with pytest.raises(plait.PlaitError, match=cause):
        call(load(name))
