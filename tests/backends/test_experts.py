from dataclasses import replace

import numpy as np
import pytest

from plait.graph import ops
from plait.graph.columns import Columns
from plait.graph.experts import Blend, ExpertLinear, Route
from plait.quant.layouts import F16, Q4_K, Q8_0
from plait.quant.tensor import Tensor
from tests.backends.ops import random_weights, rows_in, runner


@pytest.mark.parametrize("group_best", [1, 2])
@pytest.mark.parametrize(("score", "normalize"), [("softmax", False), ("sigmoid", True)])
def test_routing(cpu, score, normalize, group_best):
    rng = np.random.default_rng(0)
    logits, bias, scales = rng.standard_normal((50, 72)), rng.normal(0, 0.01, 72), rng.uniform(1, 2, 72)
    vectors = Tensor.of("bias", bias), Tensor.of("scales", scales)
    run = runner(cpu, Route(rows_in(72), 5, score, normalize, 2.5, *vectors, 8, 3, group_best))
    scores = np.exp(logits) / (np.exp(logits).sum(1, keepdims=True) if score == "softmax" else 1 + np.exp(logits))
    ranks = (scores + bias).reshape(50, 8, 9)
    worth = np.sort(ranks)[..., -group_best:].sum(-1)
    ranks[worth < np.sort(worth)[:, -3:-2]] = -np.inf
    chosen = np.argsort(-ranks.reshape(50, 72))[:, :5]
    weights = np.take_along_axis(scores, chosen, 1)
    weights *= 2.5 * scales[chosen] / (weights.sum(1, keepdims=True) if normalize else 1)
    np.testing.assert_allclose(run(logits), np.concatenate([weights, chosen], axis=1), rtol=1e-5)
    # A broken model must not send the products outside their weights.
    assert set(run(np.full((1, 72), np.nan))[0, 5:]) <= set(range(72))


@pytest.mark.parametrize("routed", [True, False])
@pytest.mark.parametrize(("layout", "inputs", "outputs"), [(F16, 33, 21), (Q8_0, 288, 64), (Q4_K, 256, 40)], ids=str)
@pytest.mark.parametrize("shared", [True, False])
def test_each_slot_gets_the_bits_of_its_experts_plain_product(cpu, layout, inputs, outputs, routed, shared):
    rng, experts, rows = np.random.default_rng(0), 4, 290
    slots = 2 if routed else experts
    flat, bias = random_weights(layout, experts * outputs, inputs, rng)[0], rng.standard_normal((experts, outputs))
    width = inputs * (1 if shared else slots)
    x, source = rng.standard_normal((rows, width + experts), np.float32), rows_in(width + experts)
    route = Route(Columns(source, width, experts), slots) if routed else None
    stack = replace(flat, shape=(experts, outputs, inputs))
    node = ExpertLinear(Columns(source, 0, width), stack, route, Tensor.of("bias", bias))
    run = runner(cpu, node)

    plain = runner(cpu, ops.Linear(rows_in(inputs), flat, Tensor.of("bias", bias.ravel())))
    every = plain(x[:, :width].reshape(-1, inputs)).reshape(rows, -1, experts, outputs)
    chosen = np.argsort(-x[:, width:])[:, :slots] if routed else np.arange(slots)
    wanted = every[np.arange(rows)[:, None], np.arange(slots) * (not shared), chosen]
    for count in (rows, 1, 3):
        np.testing.assert_array_equal(run(x[:count]), wanted[:count].reshape(count, -1))
    if routed:
        weights = runner(cpu, route)(x)[:, :slots, None]
        np.testing.assert_allclose(runner(cpu, Blend(node, route))(x), (wanted * weights).sum(1), atol=1e-4)


def test_a_step_with_no_outputs_routes_nothing(cpu):
    rng = np.random.default_rng(0)
    x, source = rng.standard_normal((9, 4), np.float32), ops.Crop(rows_in(4))
    run = runner(cpu, ExpertLinear(source, Tensor.of("w", rng.standard_normal((4, 3, 4))), Route(source, 2)))
    everything = run(x)
    assert run(x, outputs=[]).shape == (0, 6)
    np.testing.assert_array_equal(run(x, outputs=[2, 7]), everything[[2, 7]])
