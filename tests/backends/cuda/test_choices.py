import numpy as np
import pytest

from plait.models.families.granite_switch import latest
from tests.backends.choices import check_chosen_products, check_marks_and_digits
from tests.backends.cuda.test_products import HALF_LIMIT
from tests.backends.ops import runner

pytestmark = pytest.mark.gpu


def test_marks_and_digits(gpu):
    check_marks_and_digits(gpu)


def test_each_row_gets_its_own_product(gpu):
    check_chosen_products(gpu, 9, HALF_LIMIT)


@pytest.mark.parametrize("first", [0, 2**20 - 4])
def test_the_last_control_token_wins_with_half_width_queries(gpu, first):
    run, positions = runner(gpu, latest(((), (7,), (8,)))), np.tile(first + np.arange(6)[:, None], 4)
    found = run(np.zeros((6, 1)), tokens=[0, 8, 7, 8, -1, 7], positions=positions)
    assert found.argmax(1).tolist() == [0, 2, 1, 2, 2, 1]
