"""Depthwise convolutions, and the magnitudes of rows."""

import pytest

from tests.backends.test_spatial import check_depthwise, check_magnitudes, shapes

pytestmark = pytest.mark.gpu


@shapes
def test_depthwise(gpu, size, stride):
    check_depthwise(gpu, size, stride)


def test_magnitudes(gpu):
    check_magnitudes(gpu)
