"""Running a description, and the same rows through transformers."""

from contextlib import contextmanager

import numpy as np
import torch

from plait.backends.cpu.backend import CpuBackend
from plait.batch import Batch
from plait.runtime.context import Context
from tests.tiny import VOCAB

TOLERANCE = 1e-4


def tokens(count, seed=0):
    # RoBERTa gives its padding token, 1, no position.
    return np.random.default_rng(seed).integers(2, VOCAB, count).tolist()


@contextmanager
def running(description, threads=2, **options):
    backend = CpuBackend(threads=threads)
    try:
        yield Context(description, backend, **{"size": 1024, "sequences": 8} | options)
    finally:
        backend.close()


def batch(*spans):
    """Each span is the arguments of `Batch.add`; all rows give output unless it says otherwise."""
    result = Batch()
    for span in spans:
        result.add(**{"outputs": "all"} | span)
    return result


def every_row(description, ids):
    """The logits of a model that has them, and else the hidden states."""
    with running(description) as context:
        result = context.decode(batch({"tokens": ids}), hidden="all")
    return result.hidden if result.logits is None else result.logits


def reference(model, **inputs):
    """transformers' output for one sequence."""
    return model(**{name: torch.tensor(np.array(value))[None] for name, value in inputs.items()})


def embedded(model, ids):
    return model.get_input_embeddings()(torch.tensor(ids)).numpy()
