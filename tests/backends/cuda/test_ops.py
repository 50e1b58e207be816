"""Ops and pages, against the CPU backend, in shapes that the tiny models do not have."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest

from plait.graph import columns, ops
from plait.graph.graph import Graph
from plait.graph.state import PAGE, Paged
from plait.quant.layouts import F16, Q8_0
from plait.quant.tensor import Tensor
from plait.runtime.capacity import row_bytes
from tests.backends import test_ops as on_cpu
from tests.backends.cuda.conftest import REAL
from tests.backends.ops import rows_in, runner, step_of
from tests.tiny import nmse

pytestmark = pytest.mark.gpu


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("kind", get_args(ops.Activation))
def test_activations_match_out_to_their_tails(gpu, cpu, kind):
    x = np.geomspace(1e-6, 200, 300) * np.array([[1], [-1]])
    node = ops.Activate(kind, rows_in(300)) * 3.0
    # The slowest decays come from softplus's tail, so its small values must be right too.
    tolerance = {"softplus": 1e-30, "exp": 1e-30}.get(kind, 3e-6)
    np.testing.assert_allclose(runner(gpu, node)(x), runner(cpu, node)(x), rtol=1e-5, atol=tolerance)


@pytest.mark.parametrize("adjacent", [False, True])
def test_partial_rotation_at_far_positions(gpu, cpu, adjacent):
    angles = ops.Angles(tuple(0.5**i for i in range(6)), (0, 1, 2, 3, 0, 1), 1.2)
    node, x = ops.Rotate(rows_in(60), angles, 20, adjacent), normal(3, 60)
    positions = np.random.default_rng(0).integers(0, 10**6, (3, 4))
    found, expected = (runner(backend, node)(x, positions=positions) for backend in (gpu, cpu))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("state", "group", "kv_type"),
    [
        (Paged(0, 2, 24, 40), 3, F16),
        (Paged(0, 1, 96, 32, window=20), 7, Q8_0),
        (Paged(0, 1, 128, 128, window=50), 4, F16),
        *[(Paged(0, 1, 32, 32, window=9), group, F16) for group in (1, 2)],
        (Paged(0, 1, 48, 32, latent=True), 2, F16),
        *[(Paged(0, 1, 256, 256), 1, Q8_0)] * REAL,
        *[(Paged(0, 1, 576, 512, latent=True), 16, kv_type) for kv_type in (F16, Q8_0) if REAL],
    ],
    ids=str,
)
def test_attention_over_scattered_pages_full_of_nan(gpu, cpu, state, group, kv_type):
    widths = [state.heads * width for width in (group * state.key_width, *state.stored_widths)]
    x = rows_in(sum(widths))
    queries, keys, values = (columns.Columns(x, sum(widths[:i]), n) if n else None for i, n in enumerate(widths))
    extras = (2.0, Tensor.of("sinks", 2 * normal(group * state.heads)), group == 7, group == 2) if state.window else ()
    # One case's window does not slide.
    extras += (None, 0, True) if group == 4 else ()
    node = ops.Attend(queries, ops.Remember(keys, values, state), state.key_width**-0.5, *extras)
    graph = Graph({"out": replace(node, sharpen_after=5) if state.window and group == 1 else node})
    long, short = [6, 1, 3], [5]
    steps = [
        [(0, 64, long, True)],
        [(64, 1, long, True), (0, 3, short, True)],
        [(3, 29, short, False), (65, 2, long, True)],
        [(67, 1, long, True)],
    ]
    storages = [backend.storage([state], 7, kv_type) for backend in (gpu, cpu)]
    for storage in storages:
        storage.write(state, range(7), np.full((7 * PAGE, row_bytes(state, kv_type)), 0xFF, np.uint8))
    plans = [storage.plan(graph) for storage in storages]
    for seed, spans in enumerate(steps):
        # Few bits, so that the queries lose nothing as float16.
        rows = np.round(16 * normal(sum(span[1] for span in spans), x.width, seed=seed)) / 16
        assert nmse(*(plan.run(step_of(rows, spans))["out"] for plan in plans)) <= 1e-6
    for storage in storages:
        storage.copy(6, 2, windowed=bool(state.window))
    np.testing.assert_array_equal(*(storage.read(state, [2, 3, 5]) for storage in storages))


@pytest.mark.parametrize(("group", "center"), [(75, True), (25, False)])
def test_norms(gpu, group, center):
    on_cpu.test_norms(gpu, group, center)


def test_columns(gpu, cpu):
    source, weight, bias = rows_in(123), Tensor.of("w", normal(37)), Tensor.of("b", normal(3))
    clamped = columns.Clamp(columns.Affine(columns.Columns(source, 4, 37, runs=3), weight, bias), -np.inf, 1.5)
    node = columns.Join(columns.Gate(clamped, columns.Columns(source, 7, 3)), source, runs=3)
    np.testing.assert_allclose(runner(gpu, node)(normal(3, 123)), runner(cpu, node)(normal(3, 123)), atol=1e-6)


@pytest.mark.parametrize(("width", "count"), [(7, 7), (100, 7), (501, 7), *[(128256, 128)] * REAL])
def test_the_largest_come_with_their_columns(gpu, width, count):
    x = normal(4, width)
    x[1], x[2, 3:], x[3, -2] = -np.abs(x[1]), -np.inf, -np.nan
    values, places = np.hsplit(runner(gpu, ops.Largest(rows_in(width), count))(x), 2)
    order = np.argsort(np.where(np.isnan(x), -np.inf, -x), kind="stable")
    np.testing.assert_array_equal(np.sort(places), np.sort(order[:, :count]))
    np.testing.assert_array_equal(values, np.take_along_axis(x, places.astype(int), 1))
