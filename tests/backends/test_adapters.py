"""The CPU's kernels for low-rank terms."""

import numpy as np
import pytest

from tests.adapters import terms_and_reference
from tests.tiny import nmse


@pytest.mark.parametrize(
    ("inputs", "outputs", "experts", "slots", "shared", "rows"),
    [
        (1069, 577, None, None, True, 123),  # several chunks, blocks and bands, and a remainder of each
        (33, 21, 5, 2, False, 9),
        (33, 21, 5, 2, True, 9),
        (8, 64, 3, None, False, 2),  # a matrix for each head
    ],
)
def test_each_row_gets_its_own_terms(cpu, inputs, outputs, experts, slots, shared, rows):
    found, wanted, before = terms_and_reference(cpu, inputs, outputs, experts, slots, shared, rows)
    assert nmse(found - before, wanted - before) <= 1e-11
    np.testing.assert_array_equal(found[0], before[0])
