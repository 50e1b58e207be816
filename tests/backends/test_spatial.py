"""Depthwise convolutions, and the magnitudes of rows."""

import numpy as np
import pytest
import torch

from plait.graph.ops import Magnitude
from plait.graph.spatial import Depthwise
from plait.quant.tensor import Tensor
from tests.backends.ops import rows_in, runner
from tests.references.mobilenet import Conv


def check_depthwise(backend, size, stride):
    side, width, rng = 3, 70, np.random.default_rng(0)
    image, taps = (rng.standard_normal((n, n, width), np.float32) for n in (side * stride, size))
    conv = Conv(width, width, size, stride, groups=width).requires_grad_(False)
    conv.weight.copy_(torch.tensor(taps).permute(2, 0, 1)[:, None])
    expected = conv(torch.tensor(image).permute(2, 0, 1)).flatten(1).T
    rows = image.reshape(side, stride, side, stride, width).swapaxes(1, 2).reshape(side**2, -1)
    node = Depthwise(rows_in(rows.shape[1]), Tensor.of("taps", taps.ravel()), size, side, stride)
    np.testing.assert_allclose(runner(backend, node)(rows), expected, atol=1e-5)


def check_magnitudes(backend):
    x = np.random.default_rng(0).normal(2, 1, (3, 75)) * np.array([[0], [1e-3], [5]])
    np.testing.assert_allclose(runner(backend, Magnitude(rows_in(75), center=True))(x)[:, 0], x.std(1), rtol=1e-5)
    found = runner(backend, Magnitude(rows_in(75), floor=1e-5, reciprocal=True))(x)[:, 0]
    np.testing.assert_allclose(found, np.maximum((x * x).mean(1), 1e-5) ** -0.5, rtol=1e-5)


shapes = pytest.mark.parametrize(("size", "stride"), [(3, 1), (5, 2), (3, 2)])


@shapes
def test_depthwise(cpu, size, stride):
    check_depthwise(cpu, size, stride)


def test_magnitudes(cpu):
    check_magnitudes(cpu)
