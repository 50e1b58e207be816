from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.generation import logits_process as reference

from plait.engine.options import SamplingOptions
from plait.engine.sampling import filters
from plait.engine.sampling.adjusters import Dry, Penalties, adjusters
from plait.engine.sampling.infill import Infill
from plait.engine.sampling.sampler import Sampler, draw, log_probabilities
from plait.errors import PlaitError

PLAIN = SamplingOptions(temperature=1, top_k=0, top_p=1, min_p=0, seed=0)


def random_logits(seed, size, spread=3.0):
    return np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)


def through(processors, logits, history=(0,)):
    scores = torch.tensor(logits)[None]
    return reference.LogitsProcessorList(processors)(torch.tensor([history]), scores)[0]


def sampler(history=(), **given):
    options = PLAIN.updated(given)
    return Sampler(options, adjusters(options, history, [], lambda token: b"x"))


@pytest.mark.parametrize("size", [7, 1000, 5003])
@pytest.mark.parametrize("banned", [False, True])
@pytest.mark.parametrize(
    ("rule", "warper", "values"),
    [
        (filters.top_k, reference.TopKLogitsWarper, [1, 5, 40, 600, 9000]),
        (filters.top_p, reference.TopPLogitsWarper, [0.0, 0.3, 0.9, 0.99]),
        (filters.min_p, reference.MinPLogitsWarper, [0.001, 0.05, 1.0]),
        (filters.typical, reference.TypicalLogitsWarper, [0.2, 0.9, 0.99]),
    ],
)
def test_rules_keep_what_transformers_keeps(rule, warper, values, size, banned):
    for seed, value in enumerate(values):
        logits = random_logits(seed, size)
        if banned:
            logits[1::2] = -np.inf
        expected = through([warper(value)], logits).isfinite().nonzero()[:, 0].tolist()
        assert sorted(rule(logits, value).tolist()) == expected


def test_top_k_breaks_ties_by_id():
    assert filters.top_k(np.zeros(3000, np.float32), 3).tolist() == [0, 1, 2]


def test_xtc_leaves_the_least_likely_of_the_likely():
    logits = np.log(np.array([0.05, 0.5, 0.15, 0.3], np.float32))
    assert filters.xtc(logits, 0.1).tolist() == [0, 2]
    assert filters.xtc(logits, 0.6).tolist() == [0, 1, 2, 3]
    assert sampler(temperature=0, xtc_probability=1).pick(logits) == 2


def test_top_n_sigma_ignores_banned_tokens():
    logits = np.array([2, -np.inf, 4, 4, 4, 5, 5, 7, 9], np.float32)  # the deviation is 2
    assert filters.top_n_sigma(logits, 1.5).tolist() == [7, 8]


@pytest.mark.parametrize(
    ("given", "size"),
    [({"temperature": 0.7}, 1500), ({"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.1}, 50)],
)
def test_draws_follow_the_distribution(given, size):
    logits, options = random_logits(1, size), PLAIN.updated(given)
    processors = [
        reference.TopKLogitsWarper(options.top_k or size),
        reference.TopPLogitsWarper(options.top_p),
        reference.MinPLogitsWarper(options.min_p),
        reference.TemperatureLogitsWarper(options.temperature),
    ]
    expected = through(processors, logits).softmax(0).numpy() * 4000
    picker = Sampler(options)
    counts = np.bincount([picker.pick(logits) for _ in range(4000)], minlength=size)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize("size", [3, 2000])
def test_a_draw_never_lands_on_a_zero_weight(size):
    weights = np.zeros(size, np.float32)
    weights[size // 2] = 0.3
    assert {draw(weights, uniform) for uniform in (0, 0.5, 1 - 2**-52)} == {size // 2}


def test_random_numbers_depend_only_on_seed_choice_and_index():
    flat = np.zeros(1000, np.float32)
    one, other = sampler(top_k=900), sampler(top_k=900)
    one.pick(flat)
    other.pick(np.array([0, -np.inf], np.float32))  # needs no random number
    assert one.pick(flat) == other.pick(flat)
    assert len({Sampler(PLAIN, choice=choice).pick(flat) for choice in range(4)}) == 4
    assert len({Sampler(SamplingOptions(top_k=0)).pick(flat) for _ in range(8)}) > 1


def test_repeat_penalty_matches_transformers():
    logits, history = random_logits(2, 50), [3, 9, 3, 20, 41, 7]
    expected = through([reference.RepetitionPenaltyLogitsProcessor(1.3)], logits, history[-4:])
    penalties = Penalties(PLAIN.updated({"repeat_penalty": 1.3, "repeat_last_n": 4}), history[:3])
    for token in history[3:]:
        penalties.accept(token)
    penalties.apply(logits)
    np.testing.assert_allclose(logits, expected, rtol=1e-6)


def test_presence_and_frequency_penalties():
    logits = np.zeros(3, np.float32)
    options = PLAIN.updated({"presence_penalty": 1, "frequency_penalty": 0.25, "repeat_last_n": -1})
    Penalties(options, [1] * 100 + [2]).apply(logits)
    assert logits.tolist() == [0, -26, -1.25]


def test_dry_penalises_by_the_length_of_the_repeat_and_stops_at_breakers():
    def penalties(text, *breakers):
        options = PLAIN.updated({"dry_multiplier": 1, "dry_base": 2, "dry_sequence_breakers": breakers})
        logits = np.zeros(128, np.float32)
        Dry(options, list(text), lambda token: bytes([token])).apply(logits)
        return {chr(token): -logits[token] for token in logits.nonzero()[0]}

    assert penalties(b"abcdX cdY dZ abcd") == {"X": 4, "Y": 1}
    assert penalties(b"abcdX cdY dZ abcd", "ab") == {"X": 1, "Y": 1}
    assert penalties(b"abcdX cdY dZ abcd", "X") == {"Y": 1}
    assert penalties(b"abcdX cdY dZ abcd", "c") == {}


@pytest.mark.parametrize("tau", [2, 5])
def test_mirostat_holds_the_surprise_at_its_target(tau):
    logits = (-1.1 * np.log(np.arange(1, 3001))).astype(np.float32)
    picker = sampler(mirostat=2, mirostat_tau=tau)
    counts = np.array(list(Counter(picker.pick(logits) for _ in range(2000)).values())) / 2000
    assert -(counts * np.log2(counts)).sum() == pytest.approx(tau, abs=0.3)


def test_log_probabilities_match_torch():
    logits = random_logits(3, 5000)
    expected = torch.tensor(logits).log_softmax(0)
    tokens, values = zip(*log_probabilities(logits, 17, 3), strict=True)
    assert list(tokens) == [17, *expected.topk(3).indices.tolist()]
    np.testing.assert_allclose(values, expected[list(tokens)], atol=1e-5)


@pytest.mark.parametrize(("bad", "cause"), [([1, np.nan], "finite"), ([np.inf, 0], "finite"), ([-np.inf], "banned")])
def test_logits_that_allow_no_choice_are_an_error(bad, cause):
    with pytest.raises(PlaitError, match=cause):
        sampler().pick(np.array(bad, np.float32))


EXTREMES = {
    "temperature": [0, 1e-30, 1e-5, 1e6],
    "top_k": [-1, 1, 10**9],
    "top_p": [0, 1 - 1e-12],
    "min_p": [1e-300, 1],
    "typical_p": [0, 1 - 1e-12],
    "top_n_sigma": [1e-9, 1e6],
    "xtc_probability": [1],
    "xtc_threshold": [0, 1],
    "mirostat": [2],
    "mirostat_tau": [0, 1e6],
    "mirostat_eta": [0, 1e6],
    "repeat_penalty": [1e-6, 1e6],
    "frequency_penalty": [-1e6, 1e6],
    "dry_multiplier": [1e6],
    "dry_base": [1, 1000],
}


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in EXTREMES.items()}))
def test_extreme_settings_pick_an_allowed_token_and_leave_the_logits_alone(given):
    logits = random_logits(4, 1500)
    best = int(logits.argmax())
    picker = sampler([5] * 90, logit_bias={best: -np.inf}, **given)
    assert best not in {picker.pick(logits) for _ in range(4)}
    assert (logits == random_logits(4, 1500)).all()


@pytest.mark.parametrize("order", [("temperature", "top_p"), ("top_p", "temperature")])
def test_steps_run_in_the_order_given(order):
    logits = np.log(np.array([0.7, 0.2, 0.06, 0.04], np.float32))
    warpers = {"temperature": reference.TemperatureLogitsWarper(5.0), "top_p": reference.TopPLogitsWarper(0.75)}
    expected = through([warpers[step] for step in order], logits).isfinite().nonzero()[:, 0].tolist()
    picker = sampler(samplers=order, temperature=5, top_p=0.75, top_k=1)
    assert {picker.pick(logits) for _ in range(100)} == set(expected)


@pytest.mark.parametrize(
    ("shares", "kept"),
    [
        ({b"a": 0.5, b"b": 0.35, b"": 0.15}, [b""]),
        ({b"a": 0.55, b"b": 0.4, b"": 0.05}, [b"a", b"b", b""]),
        ({b"a": 0.7, b"b": 0.3}, [b"a"]),
        ({b"a": 0.15, b"ab": 0.19, b"c": 0.18, b"d": 0.16, b"e": 0.16, b"f": 0.16}, [b"ab"]),
        (dict.fromkeys([b"a", b"b", b"c", b"d", b"e", b"f"], 1 / 6), []),
    ],
)
def test_infill_would_rather_end_than_guess(shares, kept):
    texts = list(shares)
    rule = Infill(texts.__getitem__, [token for token, text in enumerate(texts) if not text], None)
    found = rule.keep(np.log(np.array(list(shares.values()), np.float32)), range(len(texts)))
    assert [texts[at] for at in found] == kept
