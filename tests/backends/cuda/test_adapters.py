"""Adapters on the CUDA backend."""

import numpy as np
import pytest

from plait.runtime.context import Context
from tests.adapters import random_adapter, terms_and_reference
from tests.backends.cuda.conftest import REAL
from tests.backends.cuda.test_products import HALF_LIMIT
from tests.models.running import TOLERANCE, batch, tokens
from tests.tiny import WIDTH, nmse

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("inputs", "outputs", "experts", "slots", "shared", "rows"),
    [
        (301, 150, None, None, True, 18),
        (33, 21, 5, 2, False, 3),
        (8, 20, 3, None, False, 2),  # a matrix for each head
        *[(8192, 2048, None, None, True, rows) for rows in (2, 300) if REAL],
        *[(512, 1024, 8, 4, True, rows) for rows in (2, 130) if REAL],
    ],
)
def test_each_row_gets_its_own_terms(gpu, inputs, outputs, experts, slots, shared, rows):
    found, wanted, before = terms_and_reference(gpu, inputs, outputs, experts, slots, shared, rows)
    assert nmse(found - before, wanted - before) <= 10 * HALF_LIMIT
    np.testing.assert_array_equal(found[0], before[0])


@pytest.mark.parametrize("name", ["llama", "gpt-oss", "gemma4-small", "deepseek-v2", "bert"] if REAL else ["llama"])
def test_rows_with_different_adapters_match_the_cpu(gpu, cpu, tiny, name):
    description = tiny(name, **({} if REAL else {"num_hidden_layers": 1})).description
    one, other = random_adapter(description, 0), random_adapter(description, 1, only="attn_q", layers=[0])
    spans = [
        {"tokens": tokens(2), "adapters": {one: 1.5, other: -1}},
        {"tokens": tokens(1)},
        {"embeddings": np.random.default_rng(0).normal(size=(1, WIDTH)), "adapters": {one: 1}},
    ]
    results = []
    for backend in (cpu, gpu):
        context, found = Context(description, backend, size=128, sequences=3), []
        # A GPU replays the later steps, in which the rows have changed places.
        for turn in range(3 if REAL else 1):
            moved = (span | {"seq": seq} for seq, span in enumerate(spans[turn:] + spans[:turn]))
            result = context.decode(batch(*moved), hidden="outputs")
            found.append(result.hidden if result.logits is None else result.logits)
        results.append(found)
    assert nmse(results[1], results[0]) <= TOLERANCE / 10

    one.close()
    other.close()
    assert not gpu.weights.factors
    assert not gpu.weights.entries
