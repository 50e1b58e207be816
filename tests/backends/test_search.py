"""The quantizer's search, read back by gguf's dequantizer."""

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.backends.cpu.encode import encoded
from plait.errors import FileError, UnsupportedError
from plait.quant import layouts
from plait.quant.layouts import BF16, F16, F32, IQ4_XS, Q4_0, Q4_K, Q8_0
from plait.quant.tensor import Tensor
from tests.backends.conftest import WIDTHS

# The squared error of llama.cpp's quantizer on NORMAL, as a share of its squares.
THEIRS = {
    "Q4_0": 0.0074,
    "Q4_1": 0.00612,
    "Q5_0": 0.00183,
    "Q5_1": 0.00143,
    "Q2_K": 0.0891,
    "Q3_K": 0.0227,
    "Q4_K": 0.00511,
    "Q5_K": 0.00129,
    "Q6_K": 0.000313,
    "IQ4_NL": 0.00579,
    "IQ4_XS": 0.00588,
}
NORMAL = np.random.default_rng(0).standard_normal((67, 512), np.float32) / 50
SEARCHED = [getattr(layouts, name) for name in THEIRS]


def rounded(values, layout, importance=None):
    tensor = encoded(Tensor.of("w", values), layout, importance)
    return gguf.dequantize(tensor.read(0, tensor.rows), layout.ggml_type).reshape(values.shape)


def loss(values, found, importance=1):
    return ((found - values) ** 2 * importance).sum() / (values**2 * importance).sum()


@pytest.mark.parametrize("layout", SEARCHED, ids=str)
def test_it_loses_less_than_llama_cpp(layout):
    assert loss(NORMAL, rounded(NORMAL, layout)) < 0.99 * THEIRS[layout.name]


@pytest.mark.parametrize("name", WIDTHS.values())
@pytest.mark.parametrize("layout", [Q4_K, IQ4_XS], ids=str)
def test_every_width_of_vector(monkeypatch, name, layout):
    monkeypatch.setenv("PLAIT_ISA", name)
    assert loss(NORMAL, rounded(NORMAL, layout)) < 0.99 * THEIRS[layout.name]


@pytest.mark.parametrize("layout", SEARCHED, ids=str)
def test_awkward_blocks(layout):
    plain, spike = NORMAL[0, :256], np.eye(256, dtype=np.float32)[7]
    assert not rounded(0 * plain[None], layout).any()
    assert abs(rounded(plain[None] * 1e-30, layout)).max() < 1e-6
    for row in (spike, -6e4 * spike, 0 * plain + 3, 0 * plain - 3, plain + 1, plain - 1, abs(plain), plain * 5e5):
        assert loss(row, rounded(row[None], layout)[0]) < 2 * THEIRS[layout.name]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(SEARCHED), st.integers(0, 999), st.floats(-2, 2), st.floats(0, 8))
def test_importance_helps_at_any_size_and_spread(layout, seed, size, spread):
    rng = np.random.default_rng(seed)
    values = (rng.standard_t(5, (19, 256)) * 10**size).astype(np.float32)
    importance = (10 ** (rng.uniform(-1, 1, (1, 256)) * (1 + spread))).astype(np.float32)
    guided = rounded(values, layout, importance)
    assert loss(values, guided, importance) < loss(values, rounded(values, layout), importance)


def test_each_matrix_of_a_stack_has_its_own_importance_however_it_is_read():
    values, importance = NORMAL[:15].reshape(3, 5, 512), np.exp(100 * NORMAL[20:23])
    importance[1] = 0
    even = np.ones((1, 512), np.float32)
    stack = encoded(Tensor.of("w", values), Q4_K, importance)
    found = np.concatenate([stack.read(*rows) for rows in ((0, 3), (3, 3), (3, 11), (11, 15))])
    alone = [encoded(Tensor.of("w", values[i]), Q4_K, even if i == 1 else importance[i : i + 1]) for i in range(3)]
    assert np.array_equal(found, np.concatenate([matrix.read(0, 5) for matrix in alone]))


@pytest.mark.parametrize("before", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, -7e4])
def test_weights_that_no_block_can_hold_are_refused(before, bad):
    values = NORMAL[:2].copy()
    values[1, 300] = bad
    for after in (Q8_0, Q4_0):
        tensor = encoded(encoded(Tensor.of("w", values), before), after)
        assert tensor.read(0, 1).any()
        with pytest.raises(FileError, match="tensor w cannot be quantized"):
            tensor.read(0, 2)


@pytest.mark.parametrize("layout", [layouts.MXFP4, layouts.NVFP4, layouts.IQ2_XS, layouts.TQ1_0], ids=str)
def test_types_that_the_search_does_not_know_are_refused(layout):
    with pytest.raises(UnsupportedError, match=layout.name):
        encoded(Tensor.of("w", NORMAL), layout)
