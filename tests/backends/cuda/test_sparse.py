"""Sparse attention, against the CPU backend, which also reads the start of each sequence for the slow interpreter."""

import numpy as np
import pytest

from plait.graph.state import PAGE
from tests.backends.cuda.conftest import REAL
from tests.backends.ops import step_of
from tests.backends.sparse import CASES, Case
from tests.tiny import nmse

pytestmark = pytest.mark.gpu
WIDE = {"V3.2": Case(128, 1, 576, 512, count=2048, index_heads=64), "V4": Case(64, 1, 512, 512, every=4, window=128)}
ALL = CASES | WIDE if REAL else CASES


@pytest.mark.parametrize("name", ALL)
def test_a_sequence_goes_on_as_it_does_on_the_cpu(gpu, cpu, monkeypatch, name):
    # The bidirectional span ends a group of any size.
    case, start, span = ALL[name], *((4222, 70) if REAL else (126, 2))
    graph, pages = case.graph(), list(range((start + span) // PAGE + 1, 0, -1))
    # Too little room to rank a step's rows all at once.
    monkeypatch.setattr("plait.backends.cuda.lower.sparse._MOST_RANKS", 3 << (13 if REAL else 8))
    ours, theirs = (backend.storage(graph.states, len(pages) + 1, case.kv_type) for backend in (gpu, cpu))
    plans = [storage.plan(graph) for storage in (ours, theirs)]
    for state in graph.states:
        theirs.write(state, pages, np.full((len(pages) * PAGE, state.row_bytes(case.kv_type)), 0xFF, np.uint8))
    plans[1].run(step_of(case.rows(start), [(0, start, pages, True)]))
    for state in graph.states:
        ours.write(state, pages, theirs.read(state, pages))
    for seed, spans in enumerate([[(0, 1, [0], True), (start, span, pages, False)], [(start + span, 1, pages, True)]]):
        step = step_of(case.rows(sum(count for _, count, _, _ in spans), seed + 1), spans)
        found, expected = (plan.run(step) for plan in plans)
        assert not case.count or np.array_equal(found["chosen"], expected["chosen"])
        assert nmse(found["out"], expected["out"]) <= 1e-6
    for state in graph.states:
        entries = [
            storage.read(state, pages).reshape(-1, state.span * state.row_bytes(case.kv_type))
            for storage in (ours, theirs)
        ]
        np.testing.assert_array_equal(*(each[:, : state.entry_bytes(case.kv_type)] for each in entries))
