import numpy as np
import pytest

from plait.batch import Batch
from plait.errors import BatchError, ContextLengthError, InputError
from tests.runtime.test_context import assert_holds, batch, tokens
from tests.runtime.toy import TAGS, VOCAB, WIDTH, toy

ROW = np.ones((1, WIDTH))


def with_ten_rows(**model):
    context, backend = toy(model)
    context.decode(batch({"tokens": tokens(10)}))
    return context, backend


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        ({"tokens": [1, VOCAB]}, f"token {VOCAB} is out of range"),
        ({"tokens": [-1]}, "token -1 is out of range"),
        ({"tokens": [1], "seq": 256}, "sequence 256 is out of range"),
        ({"tokens": [1], "seq": [2, -1]}, "sequence -1 is out of range"),
        ({"embeddings": np.ones((1, WIDTH + 1))}, f"width {WIDTH + 1}"),
        ({"embeddings": [[0, 0, 0], [0, np.nan, 0]]}, "row 1 has a non-finite value"),
        ({"embeddings": ROW * -np.inf}, "non-finite"),
        ({"embeddings": ROW * 1e300}, "non-finite"),
        ({"tokens": [1], "tags": TAGS}, f"tag {TAGS} is out of range"),
        ({"tokens": [1], "tags": [-1]}, "tag -1 is out of range"),
        ({"tokens": [1], "positions": [-1]}, "negative"),
        ({"tokens": [1, 2], "positions": [11, 10]}, "decrease, from 11 to 10"),
        ({"tokens": [1], "positions": [8]}, "decrease"),
        ({"tokens": [1], "positions": [9]}, "position 9 should be 10"),
        ({"tokens": [1], "positions": [11]}, "position 11 should be 10"),
        ({"tokens": [1, 2], "positions": [10, 12]}, "position 12 should be 11"),
        ({"tokens": [1], "positions": [3], "seq": 2}, "position 3 should be 0"),
        ({"embeddings": ROW, "positions": [[10, 1, 1, 0]]}, "four axes"),
        ({"tokens": [1], "seq": [0, 2]}, "sequence 0 has 10 rows and sequence 2 has 0"),
        ({"tokens": [1], "seq": [2, 1]}, "sequence 2 has 0 rows and sequence 1 has 1"),
    ],
)
def test_a_refusal_names_the_span_and_computes_nothing(span, cause):
    context, backend = with_ten_rows()
    with pytest.raises(BatchError, match=f"^span 1: .*{cause}"):
        context.decode(batch({"tokens": [1], "seq": 1}, span))
    assert len(backend.steps) == 1
    assert_holds(context, 0, tokens(10))
    assert_holds(context, 1, [])


def test_an_empty_batch_is_refused():
    with pytest.raises(BatchError, match="empty"):
        toy()[0].decode(batch())


@pytest.mark.parametrize("given", [[1, 2, 3], 1, "text"])
def test_a_batch_is_not_made_from_tokens(given):
    with pytest.raises(BatchError, match="`add`"):
        Batch(given)


def test_fits_needs_rows_by_sequence():
    with pytest.raises(InputError, match="dict"):
        toy()[0].fits(3)


def test_a_model_without_tags_refuses_them():
    with pytest.raises(BatchError, match="the model has no tags"):
        toy({"tag_count": 0})[0].decode(batch({"tokens": [1], "tags": 1}))


def test_a_learned_position_table_is_never_overrun():
    context, _ = with_ten_rows(max_position=12)
    with pytest.raises(ContextLengthError, match="needs 13 positions, and the model has 12"):
        context.decode(batch({"tokens": tokens(3)}))
    with pytest.raises(ContextLengthError, match="needs 13 positions"):
        context.decode(batch({"tokens": tokens(3), "positions": [10, 11, 12]}))
    context.decode(batch({"tokens": tokens(2)}))
    assert context.length(0) == 12


def test_positions_never_overflow():
    context, _ = with_ten_rows(multi_axis=True)
    context.decode(batch({"embeddings": ROW, "positions": [[10, 2**31 - 2, 0, 0]]}))
    with pytest.raises(ContextLengthError):
        context.decode(batch({"tokens": [1]}))


def test_with_four_axes_a_token_starts_after_the_last_position_and_an_embedding_may_start_at_it():
    context, backend = with_ten_rows(multi_axis=True)
    with pytest.raises(BatchError, match="must start after the sequence's last stored position, 9"):
        context.decode(batch({"tokens": [1], "positions": [9]}))
    context.decode(batch({"embeddings": ROW, "positions": [[9, 1, 1, 0]]}))
    context.decode(batch({"tokens": [1], "positions": [10]}, {"embeddings": ROW, "positions": [[11, 5, 7, 0]]}))
    assert backend.steps[-1].positions.tolist() == [[10, 10, 10, 0], [11, 5, 7, 0]]
    with pytest.raises(BatchError, match="decrease"):
        context.decode(batch({"tokens": [1], "positions": [20]}, {"embeddings": ROW, "positions": [19]}))


def test_text_resumes_past_an_images_longer_side_even_after_a_cut():
    context, backend = with_ten_rows(multi_axis=True)
    cells = [(10, 10 + row, 10 + column, 0) for row in range(4) for column in range(2)]
    context.decode(batch({"embeddings": np.ones((8, WIDTH)), "positions": cells}, {"tokens": [1]}))
    assert backend.steps[-1].positions[-1].tolist() == [14, 14, 14, 0]
    context.remove(0, start=13)
    context.decode(batch({"tokens": [1]}))
    assert backend.steps[-1].positions.tolist() == [[12, 12, 12, 0]]
    context.decode(batch({"embeddings": ROW, "positions": [[13, 20, 0, 0]]}, {"tokens": [1], "positions": [14]}))
    context.decode(batch({"tokens": [1]}))
    assert backend.steps[-1].positions.tolist() == [[21, 21, 21, 0]]
