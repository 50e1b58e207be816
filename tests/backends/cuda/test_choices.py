import pytest

from tests.backends.choices import check_chosen_products, check_marks_and_digits
from tests.backends.cuda.test_products import HALF_LIMIT

pytestmark = pytest.mark.gpu


def test_marks_and_digits(gpu):
    check_marks_and_digits(gpu)


def test_each_row_gets_its_own_product(gpu):
    check_chosen_products(gpu, 9, HALF_LIMIT)
