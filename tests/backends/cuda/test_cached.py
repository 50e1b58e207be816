"""The expert cache in front of RAM."""

import pytest

from plait.quant.layouts import F16, Q4_K
from tests.backends.test_cached import check_same_bits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("layout", "inputs", "outputs", "share"), [(Q4_K, 256, 40, 0.6), (F16, 33, 70, 0.3)], ids=str)
def test_the_bits_are_those_of_resident_experts(gpu, layout, inputs, outputs, share):
    check_same_bits(gpu, layout, inputs, outputs, share, counts=(1, 1, 1, 12, 2))
