import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.adapter import Adapter, Changes
from plait.batch import Batch
from plait.memory.prefix import PrefixIndex, row_keys, token_keys

IMAGE = np.arange(12.0).reshape(3, 4)


def keys(*spans, adapters=None):
    batch = Batch()
    for span in spans:
        batch.add(**span, adapters=adapters)
    return row_keys(batch.spans)


def matched(stored, wanted, limit=None):
    index = PrefixIndex()
    index.add(5, stored)
    match = next(index.matches(wanted, limit), None)
    return match.rows if match else 0


# Each part is a causal token, or a bidirectional span of them. 256 and 1 sort differently as bytes and as numbers.
ids = st.sampled_from([0, 1, 256])
prompts = st.lists(ids | ids | st.lists(ids, min_size=1, max_size=3), max_size=6)


def keys_of(prompt):
    return keys(
        *({"tokens": [part]} if isinstance(part, int) else {"tokens": part, "causal": False} for part in prompt)
    )


def shared_rows(one, other, limit):
    rows = 0
    for part, same in zip(one, other, strict=False):
        if part != same or rows + np.size(part) > limit:
            break
        rows += np.size(part)
    return rows


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 5), st.none() | prompts), max_size=12), prompts, st.integers(0, 12))
def test_the_matches_are_those_of_a_full_search_with_the_longest_first(changes, wanted, limit):
    index, stored = PrefixIndex(), {}
    for seq, prompt in changes:
        stored.pop(seq, None)
        if prompt is None:
            index.discard(seq)
        else:
            stored[seq] = prompt
            index.add(seq, keys_of(prompt))
    assert list(index) == list(stored)
    for prompt in (wanted, *(known + wanted for known in stored.values())):
        shared = {seq: rows for seq, known in stored.items() if (rows := shared_rows(prompt, known, limit))}
        matches = list(index.matches(keys_of(prompt), limit))
        assert dict(matches) == shared
        assert [match.rows for match in matches] == sorted(shared.values(), reverse=True)


@pytest.mark.parametrize(
    ("changed", "rows"),
    [
        ({}, 6),
        ({"embeddings": IMAGE + np.array([[0], [0], [1e-3]])}, 4),
        ({"tags": [0, 1, 0]}, 3),
        ({"positions": [2, 3, 9]}, 4),
        ({"causal": False}, 2),
    ],
)
def test_the_key_covers_all_that_changes_a_row(changed, rows):
    image = {"embeddings": IMAGE.copy(), "positions": [2, 3, 4]}
    stored = keys({"tokens": [1, 2]}, image, {"tokens": [3]})
    assert matched(stored, keys({"tokens": [1]}, {"tokens": [2]}, image | changed, {"tokens": [3]})) == rows


def test_the_key_covers_token_tags_and_span_bounds():
    assert matched(keys({"tokens": [1, 2], "tags": [0, 1]}), token_keys([1, 2])) == 1
    halves = [{"tokens": [1, 2], "causal": False}, {"tokens": [3, 4], "causal": False}]
    assert matched(keys(*halves), keys({"tokens": [1, 2, 3, 4], "causal": False})) == 0


@pytest.mark.parametrize("span", [{"tokens": [1, 2, 3]}, {"embeddings": IMAGE}, {"embeddings": IMAGE, "causal": False}])
def test_the_key_covers_adapters(span):
    one, twin, other = (Adapter("", Changes(directions={0: np.full(4, value, np.float32)})) for value in (1, 1, 2))
    stored = keys(span, adapters={one: 1})
    assert matched(stored, keys(span, adapters={twin: 1.0, other: 0})) == 3
    for adapters in ({one: 0.5}, {other: 1}, {one: 1, other: 1}, {}):
        assert matched(stored, keys(span, adapters=adapters)) == 0
    assert matched(keys(span), keys(span, adapters={one: 0})) == 3


def test_touching_defers_eviction():
    index = PrefixIndex()
    for seq in range(3):
        index.add(seq, token_keys([seq] * 4))
    index.touch(0)
    assert (list(index), len(index), index.length(0), 2 in index) == ([1, 2, 0], 3, 4, True)
