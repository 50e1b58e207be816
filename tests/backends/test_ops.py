"""Row ops and attention against float64 NumPy, on every instruction set."""

import math
from contextlib import closing
from itertools import pairwise

import gguf
import numpy as np
import pytest

from plait.backends.cpu.backend import CpuBackend
from plait.graph import columns, ops
from plait.graph.graph import Graph
from plait.graph.state import PAGE, Paged
from plait.quant.layouts import F16, Q8_0
from plait.quant.tensor import Tensor
from tests.backends.ops import rows_in, runner, step_of

ACTIVATIONS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "relu_squared": lambda x: np.maximum(x, 0) ** 2,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "tanh": np.tanh,
    "signed_root": lambda x: np.sign(x) * np.sqrt(np.abs(x)),
    "softplus": lambda x: np.logaddexp(0, x),
}


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations(cpu, kind):
    x = np.float32([[0, -1e4, 1e4, -90, 90, *np.linspace(-12, 12, 200)]])
    found = runner(cpu, ops.Activate(kind, rows_in(x.shape[1])))(x)
    np.testing.assert_allclose(found, ACTIVATIONS[kind](x.astype(np.float64)), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("group", "center"), [(75, True), (75, False), (25, False), (1, False)])
def test_norms(cpu, group, center):
    rng = np.random.default_rng(0)
    x, (weight, bias) = rng.normal(3, 2, (4, 75)), rng.standard_normal((2, group))
    node = ops.Norm(rows_in(75), Tensor.of("w", weight), 0.01, Tensor.of("b", bias), center)
    grouped = x.reshape(4, -1, group)
    grouped = grouped - center * grouped.mean(-1, keepdims=True)
    wanted = grouped / np.sqrt((grouped**2).mean(-1, keepdims=True) + 0.01) * weight + bias
    np.testing.assert_allclose(runner(cpu, node)(x), wanted.reshape(4, 75), atol=1e-5)


@pytest.mark.parametrize("adjacent", [True, False])
def test_rope_on_four_axes_and_far_positions(cpu, adjacent):
    rng, pairs = np.random.default_rng(0), 17
    frequencies, axes = (1e4 ** -np.linspace(0, 1, pairs)).astype(np.float32), rng.integers(0, 4, pairs)
    x, positions = rng.standard_normal((6, 2, 40)), rng.integers(0, 2_000_000, (6, 4))
    node = ops.Rotate(rows_in(80), ops.Angles(tuple(frequencies), tuple(axes), 1.5), 40, adjacent)
    turns = 1.5 * np.exp(1j * (positions[:, None, axes].astype(np.float32) * frequencies).astype(np.float64))
    a, b = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if adjacent else (slice(pairs), slice(pairs, 2 * pairs))
    wanted, turned = x.copy(), (x[..., a] + 1j * x[..., b]) * turns
    wanted[..., a], wanted[..., b] = turned.real, turned.imag
    np.testing.assert_allclose(
        runner(cpu, node)(x.reshape(6, 80), positions=positions), wanted.reshape(6, 80), atol=2e-6
    )


def test_columns(cpu):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((5, 3, 41), np.float32), rng.standard_normal(37, np.float32)
    source = rows_in(123)
    scaled = columns.Affine(columns.Columns(source, 4, 37, runs=3), Tensor.of("w", weight), Tensor.of("b", np.ones(1)))
    gated = columns.Gate(columns.Clamp(scaled, -math.inf, 1.5), columns.Columns(source, 0, 1, runs=3))
    found = runner(cpu, columns.Join(gated, source, runs=3))(x.reshape(5, -1))
    wanted = np.concatenate([np.minimum(x[..., 4:] * weight + 1, 1.5) * x[..., :1], x], axis=-1)
    np.testing.assert_array_equal(found, wanted.reshape(5, -1))


def attention_graph(state, group, *extras):
    """The input's columns are the queries, then the keys, then the values."""
    widths = [state.heads * width for width in (group * state.key_width, *state.stored_widths)]
    x, picks = rows_in(sum(widths)), np.split(np.eye(sum(widths)), np.cumsum(widths)[:2])
    queries, keys, values = (ops.Linear(x, Tensor.of("pick", pick)) if len(pick) else None for pick in picks)
    return Graph({"out": ops.Attend(queries, ops.Remember(keys, values, state), 0.3, *extras)}), widths


def stored(x, kv_type):
    return gguf.quants.quantize(x, gguf.GGMLQuantizationType(kv_type.ggml_type)).view(np.uint8)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("state", "group", "kv_type"),
    [
        (Paged(0, 1, 30, 23, latent=True), 4, F16),
        (Paged(0, 1, 96, 64, latent=True), 2, Q8_0),
        (Paged(0, 2, 20, 41), 5, F16),
        (Paged(0, 2, 20, 41, window=70), 5, F16),
        (Paged(0, 2, 64, 32), 1, Q8_0),
    ],
)
def test_attention_over_scattered_pages(cpu, state, group, kv_type, causal):
    rng, rows = np.random.default_rng(0), 560
    cap, sinks = (2.0, rng.normal(3, 2, state.heads * group).astype(np.float32)) if state.window else (0.0, None)
    graph, widths = attention_graph(state, group, cap, Tensor.of("sinks", sinks) if cap else None)
    x, pages = rng.standard_normal((rows, sum(widths)), np.float32), rng.permutation(20)[:18].tolist()
    storage = cpu.storage([state], 20, kv_type)
    plan = storage.plan(graph)
    # Pages are reused as they are, so what they held must not matter.
    storage.write(state, range(20), np.full_like(storage.read(state, range(20)), 0xFF))
    found = plan.run(step_of(x, [(0, rows, pages, causal)]))["out"]

    queries, *kept = np.split(x, np.cumsum(widths)[:2], axis=1)
    kept = [stored(part, kv_type) for part in kept if part.size]
    np.testing.assert_array_equal(storage.read(state, pages)[:rows], np.concatenate(kept, axis=1))
    kind = gguf.GGMLQuantizationType(kv_type.ggml_type)
    keys, *values = (
        gguf.quants.dequantize(part, kind).reshape(rows, state.heads, -1).repeat(group, 1) for part in kept
    )
    values = keys[..., : state.value_width] if state.latent else values[0]
    scores = 0.3 * queries.reshape(keys.shape).astype(np.float64).swapaxes(0, 1) @ keys.transpose(1, 2, 0)
    scores, sunk = (cap * np.tanh(scores / cap), np.exp(sinks)[:, None, None]) if cap else (scores, 0)
    behind = np.arange(rows)[:, None] - np.arange(rows)
    weights = np.exp(scores) * ((behind >= 0) | (not causal)) * (abs(behind) < (state.window or rows))
    wanted = (weights / (weights.sum(-1, keepdims=True) + sunk)) @ values.swapaxes(0, 1)
    np.testing.assert_allclose(found, wanted.swapaxes(0, 1).reshape(rows, -1), atol=1e-5)

    if causal:
        # Short pieces have an item for each segment, and long ones do not.
        cuts = [0, 1, PAGE, 250, 255, 256, 257, 273, 505, 519, rows]
        for start, stop in pairwise(cuts):
            piece = plan.run(step_of(x[start:stop], [(start, stop - start, pages, True)]))["out"]
            np.testing.assert_array_equal(piece, found[start:stop])


@pytest.mark.parametrize(("state", "group"), [(Paged(0, 1, 30, 23, latent=True), 24), (Paged(0, 2, 20, 41), 16)])
def test_attention_is_cut_finer_for_many_threads_and_keeps_its_bits(state, group):
    graph, widths = attention_graph(state, group)
    x, found, items = np.random.default_rng(0).standard_normal((560, sum(widths)), np.float32), [], []
    for threads in (1, 9):
        with closing(CpuBackend(threads)) as backend:
            plan = backend.storage([state], 20, F16).plan(graph)
            plan.run(step_of(x[:530], [(0, 530, range(18), True)]))
            found.append(plan.run(step_of(x[530:], [(530, 30, range(18), True)]))["out"])
            call = next(call for stage in plan.program.stages for call in stage if call.after)
            items.append(call.spread * plan.program.registers[call.count])
    np.testing.assert_array_equal(*found)
    assert items[1] >= 6 * items[0]
