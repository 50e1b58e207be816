"""Pooled vectors and hashed n-grams, against the CPU tests' references."""

import pytest

from tests.backends import test_groups as on_cpu

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", on_cpu.POOLS, ids=str)
def test_pooling(gpu, case):
    on_cpu.test_groups_are_pooled_across_steps_and_pages(gpu, *case)


def test_tokens(gpu):
    on_cpu.test_an_embedding_row_has_the_stand_in_for_its_token(gpu)


@pytest.mark.parametrize("case", on_cpu.TABLES, ids=str)
def test_n_grams(gpu, case):
    on_cpu.test_n_grams_are_hashed_exactly_and_stop_at_an_end(gpu, *case)
