"""The recurrent ops against NumPy, and the slots that they read and write."""

from dataclasses import replace

import numpy as np
import pytest

from plait.errors import FileError
from plait.graph.columns import Columns
from plait.graph.graph import Graph
from plait.graph.ops import Activate, Crop
from plait.graph.recurrent import Convolve, DeltaRule, Mamba2
from plait.quant.layouts import F16
from plait.quant.tensor import Tensor
from tests.backends.ops import rows_in, step_of

ROWS = 21


def convolution(width, taps, rng):
    """An op, its input, and NumPy's result and last state."""
    x, weight = rng.normal(size=(ROWS, width)), rng.normal(size=(width, taps))
    expected = np.stack([np.convolve(x[:, i], weight[i, ::-1])[:ROWS] for i in range(width)], axis=1)
    return Convolve(0, rows_in(width), Tensor.of("taps", weight)), x, expected, x[1 - taps :]


def scan(kind, heads, width, key_heads, depth, tiled, rng, by_key=False):
    values = rng.normal(size=(ROWS, heads, width))
    queries, keys = rng.normal(size=(2, ROWS, key_heads, depth)) / depth**0.5
    decays, strengths = rng.uniform(0.7, 1, (ROWS, heads, depth if by_key else 1)), rng.uniform(size=(ROWS, heads))
    decays[9, 0] = 0
    shared = np.arange(heads) % key_heads if tiled else np.arange(heads) // (heads // key_heads)
    state, expected = np.zeros((heads, depth, width)), []
    for row in range(ROWS):
        query, key = queries[row, shared, None], keys[row, shared, None]
        state *= decays[row, :, :, None]
        news = values[row, :, None] - (key @ state if kind is DeltaRule else 0)
        state += key.swapaxes(1, 2) * news * strengths[row, :, None, None]
        expected.append((query @ state).ravel())
    pieces = [piece.reshape(ROWS, -1) for piece in (values, queries, keys, decays, strengths)]
    x, ends = np.hstack(pieces), np.cumsum([piece.shape[1] for piece in pieces]).tolist()
    whole = rows_in(x.shape[1])
    inputs = [Columns(whole, start, end - start) for start, end in zip([0, *ends], ends, strict=False)]
    node = kind(0, *inputs, depth, tiled)
    return node, x, np.array(expected), state.reshape(heads, depth, -1, node.strip).swapaxes(1, 2)


CASES = {
    "convolution": lambda rng: convolution(531, 4, rng),
    "convolution-narrow": lambda rng: convolution(40, 2, rng),
    "delta": lambda rng: scan(DeltaRule, 6, 32, 2, 32, False, rng),
    "delta-tiled-odd": lambda rng: scan(DeltaRule, 6, 12, 2, 19, True, rng),
    "delta-by-key": lambda rng: scan(DeltaRule, 3, 32, 3, 19, False, rng, by_key=True),
    "mamba2": lambda rng: scan(Mamba2, 4, 80, 2, 16, False, rng),
}


class Stepper:
    def __init__(self, backend, node):
        graph = Graph({"out": node})
        self._storage, self._state = backend.storage(graph.states, 1, F16, slots=6), node.state
        self._plan = self._storage.plan(graph)

    def run(self, *runs):
        """Each run is its rows, the slot that it starts from, and the slot that all its rows write, or each does."""
        slots = []
        for rows, source, targets in runs:
            targets = np.broadcast_to(targets, len(rows))
            slots += zip([source, *targets], targets, strict=False)
        step = step_of(np.vstack([run[0] for run in runs]), [(0, len(run[0]), [0], True) for run in runs])
        return self._plan.run(replace(step, slots=np.array(slots, np.int32)))["out"]

    def slot(self, number):
        return self._storage.read(self._state, [number]).view(np.float32).ravel()


@pytest.mark.parametrize("case", CASES)
def test_results_and_states_match_numpy(cpu, case):
    node, x, expected, state = CASES[case](np.random.default_rng(0))
    stepper = Stepper(cpu, node)
    np.testing.assert_allclose(stepper.run((x, 0, 1)), expected, atol=1e-5)
    np.testing.assert_allclose(stepper.slot(1), state.ravel(), atol=1e-5)
    assert not stepper.slot(0).any()


@pytest.mark.parametrize("case", CASES)
def test_bits_do_not_depend_on_cutting_snapshots_or_company(cpu, case):
    node, x, _, _ = CASES[case](np.random.default_rng(1))
    stepper = Stepper(cpu, node)
    whole = stepper.run((x, 0, 1))
    # Slots 2 and 3 are left as snapshots, after 1 and 6 rows.
    assert np.array_equal(stepper.run((x[:8], 0, [2, 3, 3, 3, 3, 3, 4, 4])), whole[:8])
    assert np.array_equal(stepper.run((x[::-1], 0, 5), (x[8:9], 4, 4))[-1], whole[8])
    assert np.array_equal(stepper.run((x[9:], 4, 4), (x[1:], 2, 5)), np.vstack([whole[9:], whole[1:]]))
    assert np.array_equal(stepper.run((x[6:], 3, 3)), whole[6:])
    assert all(np.array_equal(stepper.slot(slot), stepper.slot(1)) for slot in (3, 4, 5))


def test_decays_are_accurate_for_the_smallest_time_steps(cpu):
    x = np.linspace(-30, 4, 100, dtype=np.float32)[None]
    steps = Activate("softplus", rows_in(100))
    graph = Graph({"steps": steps, "decays": Activate("exp", steps * -2)})
    found, expected = cpu.storage((), 1, F16).plan(graph).run(step_of(x)), np.logaddexp(0, x.astype(np.float64))
    np.testing.assert_allclose(found["steps"], expected, rtol=2e-6)
    np.testing.assert_allclose(found["decays"], np.exp(-2 * expected), rtol=2e-6)


def test_shapes_that_do_not_fit_are_refused():
    x, three, weight = rows_in(32), rows_in(3), Tensor.of("taps", np.ones((32, 4)))
    with pytest.raises(FileError, match="3 heads cannot share"):
        DeltaRule(0, x, x, x, three, three, 16)
    with pytest.raises(FileError, match=r"taps is \[32, 4\], not \[3, 4\]"):
        Convolve(0, three, weight)
    with pytest.raises(FileError, match="cropped"):
        Convolve(0, Crop(x), weight)
