"""Choosing among a row's largest logits gives the token that the whole row gives."""

import math

import numpy as np
import pytest

from plait.engine.options import SamplingOptions
from plait.engine.sampling.adjusters import adjusters
from plait.engine.sampling.sampler import Sampler, Shortlist

VOCAB = 2000


def sampler(**given):
    options = SamplingOptions().updated({"seed": 1, **given})
    return Sampler(options, adjusters(options, [3, 4, 3], [], lambda token: b"a"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0},
        {"temperature": 0, "logit_bias": {0: -math.inf, 1: -5}},
        {"top_k": 5, "temperature": 2, "repeat_penalty": 3, "frequency_penalty": 1, "repeat_last_n": 8},
        {"top_k": 3, "dry_multiplier": 9, "dry_allowed_length": 1, "dry_penalty_last_n": 16},
        {"typical_p": 0.5, "xtc_probability": 0.5},
    ],
)
def test_depth_logits_are_enough(options):
    whole, short, rng = sampler(**options), sampler(**options), np.random.default_rng(0)
    for _ in range(100):
        # The same few tokens stay likely, so the adjusters keep pushing them out of the top.
        logits = (rng.normal(size=VOCAB) - np.arange(VOCAB) / 8).astype(np.float32)
        tokens = np.sort(np.argsort(-logits)[: short.depth])
        assert short.pick(logits[tokens], Shortlist(tokens, VOCAB)) == whole.pick(logits)


@pytest.mark.parametrize(
    "options",
    [{"top_k": 0}, {"mirostat": 2}, {"top_n_sigma": 1}, {"logit_bias": {7: 1}}, {"presence_penalty": -1}],
)
def test_rules_that_can_reach_any_token_take_all_logits(options):
    assert sampler(**options).depth == math.inf
