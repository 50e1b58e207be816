"""Routing and the experts' products."""

from dataclasses import replace

import numpy as np
import pytest

from plait.graph.columns import Columns
from plait.graph.experts import Blend, ExpertLinear, Route
from plait.quant.layouts import F16, MXFP4, Q4_K, Q8_0
from plait.quant.tensor import Tensor
from tests.backends.cuda.conftest import REAL
from tests.backends.cuda.test_products import HALF_LIMIT
from tests.backends.ops import random_weights, rows_in, runner
from tests.tiny import nmse

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("score", "normalize", "groups"), [("softmax", False, 1), ("sigmoid", True, 6)])
def test_routing_matches_the_cpu_and_survives_nan(gpu, cpu, score, normalize, groups):
    rng = np.random.default_rng(0)
    vectors = Tensor.of("bias", rng.normal(0, 0.01, 72) * (groups > 1)), Tensor.of("scales", rng.uniform(1, 2, 72))
    node = Route(rows_in(72), 5, score, normalize, 2.5, *vectors, groups, min(groups, 2))
    logits = np.vstack([rng.standard_normal((6, 72)), np.zeros(72), np.full(72, np.nan)])
    found = runner(gpu, node)(logits)
    np.testing.assert_allclose(found[:-1], runner(cpu, node)(logits)[:-1], rtol=1e-5)
    assert len(set(found[-1, 5:]) & set(range(72))) == 5


@pytest.mark.parametrize(
    ("layout", "inputs", "outputs", "experts", "slots", "shared", "rows"),
    [
        (Q4_K, 512, 40, 9, 2, True, 3),  # fewer choices than experts
        (F16, 33, 70, 6, 2, False, 30),  # an expert with more rows than a tile
        (Q8_0, 96, 21, 3, None, False, 5),  # a matrix for each head
        *[(MXFP4, 2880, 200, 8, 4, False, rows) for rows in (1, 20, 700) if REAL],
    ],
    ids=str,
)
def test_each_slot_gets_its_experts_product(gpu, layout, inputs, outputs, experts, slots, shared, rows):
    rng = np.random.default_rng(0)
    flat, values = random_weights(layout, experts * outputs, inputs, rng)
    width, bias = inputs * (1 if shared else slots or experts), values.std() * rng.standard_normal((experts, outputs))
    x, source = rng.standard_normal((rows, width + experts), np.float32), rows_in(width + experts)
    x[:, -1] += 2
    route = slots and Route(Columns(source, width, experts), slots)
    stack = replace(flat, shape=(experts, outputs, inputs))
    node = ExpertLinear(Columns(source, 0, width), stack, route, Tensor.of("bias", bias))

    chosen = np.argsort(-x[:, width:])[:, :slots] if slots else np.arange(experts)
    every = (x[:, :width].reshape(rows, -1, inputs) @ values.T).reshape(rows, -1, experts, outputs) + bias
    wanted = every[np.arange(rows)[:, None], np.arange(node.slots) * (not shared), chosen]
    assert nmse(runner(gpu, node)(x), wanted.reshape(rows, -1)) <= HALF_LIMIT
    if slots and (shared or REAL):
        weights = runner(gpu, route)(x)[:, :slots, None]
        assert nmse(runner(gpu, Blend(node, route))(x), (wanted * weights).sum(1)) <= HALF_LIMIT
