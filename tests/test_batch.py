import numpy as np
import pytest

from plait.batch import Batch
from plait.errors import BatchError


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        ({}, "neither"),
        ({"tokens": [1], "embeddings": [[1.0]]}, "both"),
        ({"tokens": []}, "empty"),
        ({"embeddings": np.ones((0, 4))}, "empty"),
        ({"tokens": "text"}, "tokens must be 32-bit integers"),
        ({"tokens": b"text"}, "tokens must be 32-bit integers"),
        ({"tokens": [1.5]}, "tokens must be 32-bit integers"),
        ({"tokens": [2**32 + 1]}, "out of range"),
        ({"tokens": [10**30]}, "tokens must be 32-bit integers"),
        ({"tokens": np.array([2**32 + 1])}, "out of range"),
        ({"tokens": [[1, 2]]}, "flat"),
        ({"tokens": 1}, "flat"),
        ({"embeddings": [1.0, 2.0]}, r"\[rows, width\]"),
        ({"embeddings": [[1.0], [1.0, 2.0]]}, "cannot be read"),
        ({"embeddings": [[1j]]}, "real numbers"),
        ({"embeddings": [["1"]]}, "real numbers"),
        ({"tokens": [1], "seq": []}, "seq"),
        ({"tokens": [1], "seq": [0, 0]}, "different"),
        ({"tokens": [1], "seq": None}, "sequence ids"),
        ({"tokens": [1], "outputs": True}, "outputs"),
        ({"tokens": [1], "causal": "no"}, "causal"),
        ({"tokens": [1], "positions": [0, 1]}, "positions must be of shape"),
        ({"tokens": [1], "positions": [[0, 0, 0]]}, "positions must be of shape"),
        ({"tokens": [1], "positions": [0.5]}, "positions must be 32-bit integers"),
        ({"tokens": [1], "positions": [2**31]}, "out of range"),
        ({"tokens": [1], "tags": [0, 0]}, "tags"),
    ],
)
def test_a_malformed_span_is_named_and_not_added(span, cause):
    batch = Batch()
    batch.add(tokens=[1])
    with pytest.raises(BatchError, match=f"^span 1: .*{cause}"):
        batch.add(**span)
    assert batch.rows == 1


@pytest.mark.parametrize(
    "tokens", [[1, 3], (1, 3), range(1, 4, 2), np.arange(5, dtype=np.uint8)[1::2], [np.int64(1), 3]]
)
def test_tokens_may_be_any_integers(tokens):
    batch = Batch()
    batch.add(tokens=tokens, seq=np.int64(2))
    assert (list(batch.spans[0].tokens), batch.spans[0].seqs) == ([1, 3], (2,))


def test_a_span_keeps_what_it_was_given_when_the_caller_reuses_a_buffer():
    batch, buffer = Batch(), np.ones((2, 3), np.float32)
    batch.add(embeddings=buffer)
    buffer[:] = 0
    assert batch.spans[0].embeddings.tolist() == [[1, 1, 1]] * 2
