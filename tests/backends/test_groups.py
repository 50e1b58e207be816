"""Pooled vectors and hashed n-grams, against NumPy and Python's own integers."""

from functools import reduce
from operator import xor

import gguf
import numpy as np
import pytest

from plait.errors import FileError
from plait.graph.ngrams import Ngrams, Tokens
from plait.graph.pooling import Pooled
from plait.graph.shelf import shelf, shelve
from plait.quant.layouts import F16, Q5_0, Q8_0
from plait.quant.tensor import Tensor
from tests.backends.ops import random_weights, rows_in, runner

POOLS = [("mean", 4, 40, F16), ("first", 2, 32, Q8_0), ("gated", 16, 96, Q8_0)]
TABLES = [(F16, 20), (Q5_0, 160)]
# As large as the published ones, whose products with a token take all of 63 bits.
MULTIPLIERS, SIZES, OFFSETS, END = (
    (36_803_174_212_345, 23_703_573_157_769, 8_052_911_324_071),
    (7, 11, 13, 17),
    (0, 7, 18, 31),
    5,
)


def pool(kind, count, width):
    offsets = Tensor.of("offsets", np.random.default_rng(0).normal(size=(count, width // 2)))
    return Pooled(shelve(rows_in(width), shelf(0, width)), count, kind, offsets if kind == "gated" else None)


def hashed(layout, width):
    table, values = random_weights(layout, sum(SIZES), width, np.random.default_rng(0))
    return Ngrams(rows_in(3), table, MULTIPLIERS, SIZES, OFFSETS, END), values


@pytest.mark.parametrize(("kind", "count", "width", "kv_type"), POOLS)
def test_groups_are_pooled_across_steps_and_pages(cpu, kind, count, width, kv_type):
    node, x = pool(kind, count, width), np.random.default_rng(1).standard_normal((48, width), np.float32)
    run, pages = runner(cpu, node, pages=3, kv_type=kv_type), [2, 0]
    found = np.vstack([run(x[a:b], spans=[(a, b - a, pages, True)]).copy() for a, b in ((0, 15), (15, 16), (16, 48))])
    stored = gguf.GGMLQuantizationType(kv_type.ggml_type)
    groups = gguf.quants.dequantize(gguf.quants.quantize(x, stored), stored).reshape(-1, count, width)
    expected = np.zeros((len(groups), count, node.width))
    if kind == "gated":
        values, gates = np.split(groups, 2, axis=2)
        weights = np.exp(gates + node.offsets.floats())
        expected[:, -1] = (values * weights).sum(1) / weights.sum(1)
    else:
        expected[:, -1] = groups.mean(1) if kind == "mean" else groups[:, 0]
    np.testing.assert_allclose(found, expected.reshape(found.shape), atol=1e-5)


def test_an_embedding_row_has_the_stand_in_for_its_token(cpu):
    found = runner(cpu, Tokens(3, 248_056) + rows_in(3))(np.zeros((3, 3)), tokens=[0, -2, 0])
    np.testing.assert_array_equal(found, np.repeat([[0], [248_056], [0]], 3, axis=1))


@pytest.mark.parametrize(("layout", "width"), TABLES, ids=str)
def test_n_grams_are_hashed_exactly_and_stop_at_an_end(cpu, layout, width):
    node, table = hashed(layout, width)
    recent = [(248_319, 248_001, 199_999), (0, 1, 2), (END, 8, 9), (8, END, 9), (8, 9, END)]
    expected = []
    for row in recent:
        seen = (*row[:2], END if row[1] == END else row[2])
        hashes = [
            reduce(xor, (token * factor for token, factor in zip(seen[:n], MULTIPLIERS[:n], strict=True)))
            for n in (2, 2, 3, 3)
        ]
        expected.append(table[[h % size + at for h, size, at in zip(hashes, SIZES, OFFSETS, strict=True)]].ravel())
    np.testing.assert_allclose(runner(cpu, node)(np.array(recent)), expected, atol=1e-6)


def test_groups_and_heads_that_do_not_fit_are_refused():
    with pytest.raises(FileError, match="groups of 3 rows"):
        pool("mean", 3, 32)
    with pytest.raises(FileError, match="no 17 rows from 32 on"):
        Ngrams(rows_in(3), hashed(F16, 8)[0].table, MULTIPLIERS, SIZES, (0, 7, 18, 32), END)
