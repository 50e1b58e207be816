"""The ops of hyper-connections, compressed keys and listed experts, against float64 NumPy."""

import numpy as np
import pytest

from plait.graph.columns import Columns
from plait.graph.compress import Compress
from plait.graph.experts import Route
from plait.graph.streams import Mix, Shares
from plait.quant.tensor import Tensor
from tests.backends.ops import rows_in, runner
from tests.backends.test_recurrent import Stepper

ROWS = 3


def side_by_side(*pieces):
    """One input of all the pieces, and a node for each."""
    pieces = [piece.reshape(len(piece), -1) for piece in pieces]
    x, widths = np.hstack(pieces), [piece.shape[1] for piece in pieces]
    whole = rows_in(x.shape[1])
    return x, [Columns(whole, sum(widths[:index]), width) for index, width in enumerate(widths)]


def mix(rng, runs, outputs):
    """An op, its input, and NumPy's result."""
    streams, shares = rng.normal(size=(ROWS, runs, 37)), rng.normal(size=(ROWS, runs, outputs or 1))
    x, (first, second) = side_by_side(streams, shares)
    expected = np.einsum("nrw,nro->now", streams, shares) if outputs else streams.sum(1)
    return Mix(first, second if outputs else None, runs), x, expected.reshape(ROWS, -1)


def shares(rng, count, rounds, eps=0.01):
    logits = rng.normal(0, 2, (ROWS, 2 + count, count))
    logits[0] *= 50
    gates, square = 1 / (1 + np.exp(-logits[:, :2])), np.exp(logits[:, 2:])
    square = square / square.sum(2, keepdims=True) + eps
    for axis in ([1, 2] * rounds)[:-1]:
        square /= square.sum(axis, keepdims=True) + eps
    expected = np.hstack([gates[:, 0] + eps, square.reshape(ROWS, -1), 2 * gates[:, 1]])
    return Shares(rows_in(expected.shape[1]), count, rounds, eps), logits.reshape(ROWS, -1), expected


def route(rng, listed):
    logits, biases = rng.normal(0, 2, (4, 21)), rng.normal(size=(2, 21))
    lists, media = np.array([[2, 9, 20], [7, 7, 0], [1, 2, 3], [0, 0, 0]]), np.array([0, 0, 1, 1])
    x, nodes = side_by_side(logits, lists, media)
    bias, media_bias = (Tensor.of("bias", values) for values in biases)
    by_row = {"listed": nodes[1] if listed else None, "media": nodes[2], "media_bias": media_bias}
    scores = np.sqrt(np.logaddexp(0, logits))
    chosen = np.argsort(-scores - biases[media])[:, :3]
    if listed:
        chosen[:2] = lists[:2]
    weights = np.take_along_axis(scores, chosen, 1)
    expected = spread(np.hstack([1.5 * weights / weights.sum(1, keepdims=True), chosen]))
    return Route(nodes[0], 3, "root_softplus", True, 1.5, bias, **by_row), x, expected


def spread(routes):
    """Each expert's weight, whatever slots it is in."""
    weights, experts = np.split(routes, 2, axis=1)
    return np.einsum("ns,nse->ne", weights, np.eye(21)[experts.astype(int)])


CASES = {
    "mix": lambda rng: mix(rng, 5, 4),
    "sum": lambda rng: mix(rng, 3, None),
    "shares": lambda rng: shares(rng, 4, 20),
    "shares-odd": lambda rng: shares(rng, 3, 1),
    "listed-experts": lambda rng: route(rng, True),
    "media-bias": lambda rng: route(rng, False),
}


def check_row_op(backend, case):
    node, x, expected = CASES[case](np.random.default_rng(0))
    found = runner(backend, node)(x)
    if isinstance(node, Route):
        # The products rely on a row's experts being different.
        assert all(len(set(row[3:])) == 3 for row in found)
        found = spread(found)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def check_compress(backend, ratio, overlap, width):
    rng, shape = np.random.default_rng(0), (1 + overlap, width)
    (values, gates), offsets = rng.normal(size=(2, 13, *shape)), rng.normal(size=(ratio, *shape))
    # The first of these would overflow a plain exponential, and the second would leave only zeros.
    gates[5, :, 0], gates[..., 1] = 200, gates[..., 1] - 150
    weights, expected = np.exp(gates + offsets[np.arange(13) % ratio]), []
    for row in range(13):
        first = row - row % ratio
        members = [(i, -1) for i in range(first, row + 1)] + [(i, 0) for i in range(first)[-ratio:] if overlap]
        places = tuple(np.array(members).T)
        expected.append(np.average(values[places], axis=0, weights=weights[places]))
    x, nodes = side_by_side(values, gates)
    stepper = Stepper(backend, Compress(0, *nodes, Tensor.of("offsets", offsets.reshape(ratio, -1)), overlap, "test"))
    # Slots 2 and 3 are left as snapshots: inside a group, and at the end of one.
    first = stepper.run((x[:7], 0, [2] + [3] * (ratio - 1) + [4] * (7 - ratio)))
    later = stepper.run((x[7:], 4, 4), (x[1:3], 2, 5), (x[ratio : ratio + 1], 3, 3))
    np.testing.assert_allclose(np.vstack([first, later]), np.array(expected)[[*range(13), 1, 2, ratio]], atol=5e-5)
    assert not stepper.slot(0).any()


row_ops = pytest.mark.parametrize("case", CASES)
groupings = pytest.mark.parametrize(("ratio", "overlap", "width"), [(4, True, 192), (5, False, 21)])


@row_ops
def test_row_ops(cpu, case):
    check_row_op(cpu, case)


@groupings
def test_groups_are_pooled_across_steps_and_from_snapshots(cpu, ratio, overlap, width):
    check_compress(cpu, ratio, overlap, width)
