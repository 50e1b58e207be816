"""The samplers that transformers lacks, against llama.cpp's."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

from plait.engine.sampling import filters
from plait.engine.sampling.adjusters import Dry, Penalties
from plait.engine.sampling.infill import Infill
from plait.formats.gguf_reader import read_gguf
from plait.text.tokenizer import Tokenizer
from tests.engine.test_sampling import PLAIN, random_logits

pytestmark = pytest.mark.peer

VOCABULARY = Path(__file__).parents[3] / "shared/fixtures/vocab/ggml-vocab-gpt-2.gguf"


@pytest.fixture(scope="module")
def llama():
    return pytest.importorskip("llama_cpp")


def applied(llama, sampler, logits, history=(), tokens=None):
    """The logits after one of llama.cpp's samplers, with minus infinity for the tokens that it dropped."""
    for token in history:
        llama.llama_sampler_accept(sampler, token)
    tokens = tokens or range(len(logits))
    data = (llama.llama_token_data * len(logits))(*zip(tokens, logits, [0] * len(logits), strict=True))
    candidates = llama.llama_token_data_array(data, len(logits), -1, False)
    llama.llama_sampler_apply(sampler, ctypes.byref(candidates))
    result = np.full(max(tokens) + 1, -np.inf, np.float32)
    for candidate in candidates.data[: candidates.size]:
        result[candidate.id] = candidate.logit
    llama.llama_sampler_free(sampler)
    return result


@pytest.mark.parametrize("seed", range(5))
def test_rules(llama, seed):
    logits = random_logits(seed, 2000)
    for kept, sampler in [
        (filters.top_n_sigma(logits, 1.5), llama.llama_sampler_init_top_n_sigma(1.5)),
        (filters.xtc(logits, 0.02), llama.llama_sampler_init_xtc(1.0, 0.02, 1, 0)),
        (filters.typical(logits, 0.8), llama.llama_sampler_init_typical(0.8, 1)),
        (filters.top_p(logits, 0.9), llama.llama_sampler_init_top_p(0.9, 1)),
        (filters.surprise_at_most(logits, 10), llama.llama_sampler_init_mirostat_v2(0, 5.0, 0.1)),
    ]:
        assert sorted(kept) == np.isfinite(applied(llama, sampler, logits)).nonzero()[0].tolist()


def test_penalties(llama):
    logits, history = random_logits(0, 40), np.random.default_rng(0).integers(40, size=100).tolist()
    expected = applied(llama, llama.llama_sampler_init_penalties(40, 64, 1.2, 0.3, 0.7), logits, history)
    options = PLAIN.updated({"repeat_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.7})
    Penalties(options, history).apply(logits)
    np.testing.assert_allclose(logits, expected, atol=1e-5)


@pytest.mark.skipif(not VOCABULARY.exists(), reason="needs the vocabulary fixtures")
def test_dry(llama):
    settings = llama.llama_model_default_params()
    settings.vocab_only = True
    model = llama.llama_model_load_from_file(bytes(VOCABULARY), settings)
    options = PLAIN.updated({"dry_multiplier": 0.8, "dry_penalty_last_n": 50, "dry_sequence_breakers": ['"']})
    breakers, penalised = (ctypes.c_char_p * 1)(b'"'), 0
    for seed in range(40):
        # GPT-2's first tokens are the characters from "!" on, so token 1 is the breaker.
        history = np.random.default_rng(seed).choice(4, 120, p=[0.45, 0.05, 0.4, 0.1]).tolist()
        sampler = llama.llama_sampler_init_dry(llama.llama_model_get_vocab(model), 0.8, 1.75, 2, 50, breakers, 1)
        logits = np.zeros(4, np.float32)
        expected = applied(llama, sampler, logits, history)
        Dry(options, history, lambda token: bytes([33 + token])).apply(logits)
        np.testing.assert_allclose(logits, expected, rtol=1e-5)
        penalised += logits.any()
    llama.llama_model_free(model)
    assert penalised > 20


@pytest.mark.skipif(not VOCABULARY.exists(), reason="needs the vocabulary fixtures")
def test_infill(llama):
    settings = llama.llama_model_default_params()
    settings.vocab_only = True
    model = llama.llama_model_load_from_file(bytes(VOCABULARY), settings)
    tokenizer = Tokenizer.from_gguf(read_gguf(VOCABULARY).metadata)
    rule, outcomes = Infill(tokenizer.token_bytes, tokenizer.end_tokens, tokenizer.eos), set()
    # Many of these begin one another.
    tokens = [token for token in range(700) if tokenizer.token_bytes(token).startswith((b" t", b"i"))]
    tokens += [*range(8), tokenizer.eos]
    for seed in range(200):
        logits = random_logits(seed, len(tokens), spread=seed % 4 + 0.5)
        logits[-1] -= 3
        sampler = llama.llama_sampler_init_infill(llama.llama_model_get_vocab(model))
        expected = np.isfinite(applied(llama, sampler, logits, tokens=tokens)).nonzero()[0].tolist()
        assert (sorted(tokens[at] for at in rule.keep(logits, tokens)) or [rule.give_up]) == expected
        outcomes.add(len(expected))
    llama.llama_model_free(model)
    assert len(outcomes) > 2
