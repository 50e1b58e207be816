import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.backends.cpu.backend import CpuBackend
from plait.errors import FileError, UnsupportedError
from plait.graph.ops import Attend, Remember
from plait.graph.sparse import AttendChosen, Choose, index_keys
from plait.graph.state import Paged
from tests.backends.ops import rows_in
from tests.backends.sparse import CASES, check, run

# More than a segment, so that a step of few rows shares its scoring out.
ROWS = 300


@pytest.fixture(scope="module")
def backends():
    both = [CpuBackend(threads=threads) for threads in (1, 3)]
    yield both
    for backend in both:
        backend.close()


@pytest.mark.parametrize("name", CASES)
def test_choices_and_results_match_a_plain_reference(backends, name):
    check(backends[1], CASES[name], ROWS, [1, 30, 62, 270, 271, 275, 290], (30, 271), 2e-5)


def test_every_instruction_set_agrees(cpu):
    check(cpu, CASES["groups of rows"], 70, [66], (), 2e-5)


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.sampled_from(list(CASES)[:3]), st.sets(st.integers(1, ROWS - 1), max_size=5), st.integers(0, 99))
def test_bits_do_not_depend_on_cutting_or_threads(backends, name, cuts, seed):
    case = CASES[name]
    # Unlike the reference's, these scores are rounded as they are summed.
    x = np.random.default_rng(seed).standard_normal(case.rows(ROWS).shape, np.float32)
    whole, pieces = run(backends[0], case, x, [])[0], run(backends[1], case, x, sorted(cuts | {280, 281, 290}))[0]
    assert all(np.array_equal(whole[part], pieces[part]) for part in whole)


def test_scores_that_are_no_numbers_still_choose_rows_in_sight(backends):
    x = CASES["latent"].rows(60)
    x[::3, -16:], x[1::3, -16:] = np.nan, -np.inf
    chosen = run(backends[0], CASES["latent"], x, [])[0]["chosen"][20:]
    assert (np.diff(chosen, prepend=-1) > 0).all() and (chosen[:, -1] <= np.arange(20, 60)).all()


def test_states_and_ops_that_do_not_fit_together_are_refused():
    x = rows_in(32)
    single, grouped = (Remember(x, None, index_keys(0, 32, every)) for every in (1, 4))
    with pytest.raises(UnsupportedError, match="groups of 3 rows"):
        index_keys(0, 32, 3)
    with pytest.raises(FileError, match="sparse state"):
        Attend(x, single, 1.0)
    with pytest.raises(FileError, match="sparse states"):
        AttendChosen(x, Remember(x, x, Paged(0, 1, 32, 32)), None, 1.0)
    with pytest.raises(FileError, match="other groups"):
        AttendChosen(x, single, Choose(x, None, grouped, 8), 1.0)
