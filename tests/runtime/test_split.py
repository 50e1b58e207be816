from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from plait.runtime.split import split


@st.composite
def span_lists(draw):
    shapes = draw(st.lists(st.tuples(st.integers(1, 40), st.booleans()), min_size=1, max_size=10))
    return [
        SimpleNamespace(rows=rows, causal=causal, after=draw(st.just(-1) | st.integers(-1, number - 1)))
        for number, (rows, causal) in enumerate(shapes)
    ]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(span_lists(), st.integers(1, 50))
def test_splitting(spans, budget):
    micro_batches = split(spans, budget)
    rows = [[(number, row) for number, start, stop in pieces for row in range(start, stop)] for pieces in micro_batches]
    assert [row for part in rows for row in part] == [
        (n, row) for n, span in enumerate(spans) for row in range(span.rows)
    ]
    for pieces, part in zip(micro_batches, rows, strict=True):
        assert 0 < len(part) <= budget or (len(pieces) == 1 and not spans[pieces[0][0]].causal)
        for number, start, stop in pieces:
            assert spans[number].causal or (start, stop) == (0, spans[number].rows)
            assert spans[number].after not in [other for other, _, _ in pieces]
    # A micro-batch ends early only for a reason.
    for part, following in zip(rows, micro_batches[1:], strict=False):
        span = spans[following[0][0]]
        assert len(part) + (1 if span.causal else span.rows) > budget or span.after >= part[0][0]
