"""Packed products and lookups, against the gguf package."""

from dataclasses import replace

import numpy as np
import pytest

from plait.graph import ops
from plait.graph.graph import Graph
from plait.quant.layouts import BF16, F16, F32, FLOATS, LAYOUTS, Q4_K, Q6_K
from plait.quant.tensor import Tensor
from tests.backends.cuda.conftest import REAL
from tests.backends.ops import check_padded_lookup, random_weights, rows_in, runner, step_of
from tests.tiny import nmse

pytestmark = pytest.mark.gpu
layouts = pytest.mark.parametrize("layout", LAYOUTS, ids=str)
# Rounding to float16 or bfloat16 moves a number by at most 2**-11 or 2**-8 of itself. Float32 is not rounded.
LIMITS = {F32: 1e-11, BF16: 2**-16}
HALF_LIMIT = 2**-20


def width_for(layout):
    """Several chunks, and as ragged as the type allows."""
    return {1: 301, 32: 544, 64: 576, 256: 512}[layout.block]


@layouts
@pytest.mark.parametrize("rows", [1, 9, 17, 33, 130] if REAL else [3])
def test_products_match_gguf(gpu, layout, rows):
    rng, width = np.random.default_rng(layout.ggml_type), width_for(layout)
    weight, values = random_weights(layout, 141 if REAL else 45, width, rng)
    x = rng.standard_normal((rows, width), np.float32)
    found = runner(gpu, ops.Linear(rows_in(width), weight))(x)
    assert nmse(found, x.astype(np.float64) @ values.T) <= LIMITS.get(layout, HALF_LIMIT)


@pytest.mark.parametrize("fill", [0x00, 0x80, 0xFF] if REAL else [0x80])
@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout not in FLOATS], ids=str)
def test_extreme_codes_and_scales_unpack_rightly(gpu, layout, fill):
    weight, values = random_weights(layout, 5, 256, np.random.default_rng(0), fill)
    picked = np.arange(0, 256, 37)
    found = runner(gpu, ops.Linear(rows_in(256), weight))(np.eye(256)[picked])
    np.testing.assert_allclose(found, values.T[picked], rtol=0, atol=2**-9 * np.abs(values).max())


@layouts
def test_lookup_is_exact_and_leaves_embedding_rows_unscaled(gpu, layout):
    rng, width = np.random.default_rng(1), width_for(layout)
    table, values = random_weights(layout, 141, width, rng)
    x = rng.standard_normal((4, width), np.float32)
    found = runner(gpu, ops.Lookup(table, scale=2))(x, tokens=[140, 0, -4, 65])
    np.testing.assert_array_equal(found, [2 * values[140], 2 * values[0], x[3], 2 * values[65]])


@pytest.mark.parametrize("width", [45, 64])
def test_lookup_pads_token_rows_to_the_width_of_embedding_rows(gpu, width):
    check_padded_lookup(gpu, width)


@pytest.mark.parametrize("rows", [1, 20, 130] if REAL else [2, 70])
@pytest.mark.parametrize("layout", LAYOUTS if REAL else [Q4_K, F16], ids=str)
def test_a_gate_and_its_partner_are_joined_in_their_product(gpu, monkeypatch, layout, rows):
    from plait.backends.cuda import tiling

    choose = tiling.product_tile
    monkeypatch.setattr(tiling, "product_tile", lambda *arguments: replace(choose(*arguments), parts=1))
    monkeypatch.delattr("plait.backends.cuda.kernels.matmul.multiply")
    rng, source = np.random.default_rng(3), rows_in(512)
    (gate, gates), (partner, partners) = (random_weights(layout, 77, 512, rng) for _ in range(2))
    x = rng.standard_normal((rows, 512), np.float32)
    found = runner(gpu, ops.Linear(source, partner) * ops.Activate("relu", ops.Linear(source, gate)))(x)
    expected = np.maximum(x.astype(np.float64) @ gates.T, 0) * (x.astype(np.float64) @ partners.T)
    assert nmse(found, expected) <= 2 * LIMITS.get(layout, HALF_LIMIT)


@pytest.mark.parametrize("rows", [2, 70])
def test_products_that_share_an_input_keep_their_own_weights_and_biases(gpu, rows):
    rng, source = np.random.default_rng(2), rows_in(512)
    x, outputs, expected = rng.standard_normal((rows, 512), np.float32), {}, {}
    for name, layout, height, biased in [("a", Q4_K, 130, 1), ("b", Q6_K, 7, 1), ("c", Q4_K, 64, 1), ("d", Q4_K, 9, 0)]:
        (weight, values), bias = random_weights(layout, height, 512, rng), 100 * rng.standard_normal(height)
        outputs[name] = ops.Linear(source, weight, Tensor.of("bias", bias) if biased else None)
        expected[name] = x @ values.T + biased * bias
    found = gpu.storage((), 1, F16).plan(Graph(outputs)).run(step_of(x))
    for name in outputs:
        assert nmse(found[name], expected[name]) <= HALF_LIMIT
