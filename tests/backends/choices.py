"""Checks, for any backend, of the ops by which a row's token or kind chooses its weights."""

from dataclasses import replace

import numpy as np

from plait.graph.choices import EMBEDDING, Digits, Either, LinearFor, Marks
from plait.graph.columns import Columns, Join
from plait.graph.experts import ExpertLinear, Route
from plait.quant.layouts import F16, Q8_0
from tests.backends.ops import random_weights, rows_in, runner
from tests.tiny import nmse


def check_marks_and_digits(backend):
    node = Join(Marks(((), (7,), (EMBEDDING, 0, 9))), Digits(3))
    places = np.array([0, 1, 6, 2**30, 99])
    found = runner(backend, node)(np.zeros((5, 1)), tokens=[7, -1, 0, 8, -2], positions=places[:, None] * [0, 0, 0, 1])
    assert found[:, :3].tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 1], [0, 0, 0], [0, 0, 1]]
    assert (found[:, 3:] @ 2.0 ** np.arange(32)).tolist() == (places + 1).tolist()


def check_chosen_products(backend, rows, limit):
    """Two matrices of different types, and a stack whose first matrix is left out."""
    rng = np.random.default_rng(0)
    x, source = rng.standard_normal((rows, 66), np.float32), rows_in(66)
    inputs, route, second = Columns(source, 0, 64), Route(Columns(source, 64, 2), 1), x[:, 65:] > x[:, 64:65]
    (one, ones), (other, others) = (random_weights(layout, 21, 64, rng) for layout in (Q8_0, F16))
    products = (LinearFor(inputs, weight, route=route, expert=expert) for expert, weight in enumerate((one, other)))
    flat, values = random_weights(F16, 42, 64, rng)
    stacked = ExpertLinear(inputs, replace(flat, shape=(2, 21, 64)), route, blank=True)
    run = runner(backend, Join(Either(*products, route), stacked))
    # This leaves numbers that are not finite where the skipped results would be.
    run(np.hstack([np.full((rows, 64), np.nan), -x[:, 64:]]))
    found, x = run(x), x[:, :64]
    assert nmse(found[:, :21], np.where(second, x @ others.T, x @ ones.T)) <= limit
    assert nmse(found[:, 21:], second * (x @ values[21:].T)) <= limit
