import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait.errors import PlaitError
from plait.measure import chunks, perplexity
from plait.measure.scores import Prediction, Tally
from plait.runtime.context import Context
from tests.measure.conftest import TEXT
from tests.models.running import tokens
from tests.tiny import VOCAB

IDS, SIZE = tokens(3 * 33 + 7), 33


@pytest.fixture(scope="module")
def model(tiny):
    with plait.load(tiny("llama").gguf, quiet=True) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def rounded(tiny):
    with plait.load(tiny("llama").gguf, quant="Q4_0", quiet=True) as loaded:
        yield loaded


def scored(original):
    """transformers' log-probabilities for the second half of each chunk, and those of the tokens that follow."""
    ids = torch.tensor(IDS[: 3 * SIZE]).view(3, SIZE)
    logs = original(ids).logits.double().log_softmax(-1)[:, SIZE // 2 : -1].flatten(0, 1)
    return logs, logs.gather(1, ids[:, SIZE // 2 + 1 :].reshape(-1, 1))[:, 0]


def estimate(samples):
    return pytest.approx((samples.mean().item(), samples.std().item() / len(samples) ** 0.5), rel=3e-3)


def test_figures_match_transformers(tiny, model):
    with plait.load(tiny("llama", seed=1).folder) as base:
        scores = perplexity(model, IDS, base=base, chunk_size=SIZE)
    (logs, own), (base_logs, base_own) = scored(tiny("llama").model), scored(tiny("llama", seed=1).model)
    divergences = torch.nn.functional.kl_div(logs, base_logs, log_target=True, reduction="none").sum(-1)
    assert scores.tokens == len(own) == 48 and scores.kl == estimate(divergences)
    assert scores.kl_percentiles[100] == pytest.approx(divergences.max().item(), rel=3e-3)
    assert scores.probability_change == estimate(own.exp() - base_own.exp())
    pairs = ((scores.perplexity, -own), (scores.base_perplexity, -base_own), (scores.perplexity_ratio, base_own - own))
    for found, losses in pairs:
        assert (np.log(found.value), found.error / found.value) == estimate(losses)


def test_each_chunk_starts_with_bos(tiny, model, tmp_path):
    from tokenizers import Tokenizer, processors

    folder = shutil.copytree(tiny("llama").folder, tmp_path / "m")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    opened = [token if index % SIZE else 0 for index, token in enumerate(IDS)]
    with plait.load(folder) as with_bos:
        found = perplexity(with_bos, IDS, chunk_size=SIZE)
    assert found == perplexity(model, opened, chunk_size=SIZE) != perplexity(model, IDS, chunk_size=SIZE)


def test_a_model_is_no_distance_from_itself(model):
    scores = perplexity(model, TEXT, base=model, chunk_size=SIZE, chunks=2)
    assert (scores.tokens, scores.kl, scores.same_top, scores.perplexity_ratio) == (32, (0, 0), (1, 0), (1, 0))


def test_an_adapter_is_measured_against_the_model_without_it(model):
    from tests.adapters import random_adapter

    adapter = random_adapter(model.description, 0)
    scores = perplexity(model, IDS, base=model, adapters={adapter: 1}, chunk_size=SIZE)
    assert scores.kl.value > 0 and scores.base_perplexity == perplexity(model, IDS, chunk_size=SIZE).perplexity


def test_few_logits_are_held_at_once_and_the_figures_stay(model, monkeypatch):
    whole, sizes, decode = perplexity(model, IDS, chunk_size=SIZE), [], Context.decode

    def counted(*arguments, **keywords):
        result = decode(*arguments, **keywords)
        sizes.append(0 if result.logits is None else result.logits.nbytes)
        return result

    monkeypatch.setattr(chunks, "_LOGIT_BYTES", 5 * 4 * VOCAB)
    monkeypatch.setattr(Context, "decode", counted)
    assert perplexity(model, IDS, chunk_size=SIZE) == whole and max(sizes) == 5 * 4 * VOCAB


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(0, 99), st.sampled_from([1e-2, 1, 30]), st.sampled_from([2, 301, 50_000]))
def test_divergence_and_agreement_match_float64(seed, noise, vocabulary):
    rng, tally = np.random.default_rng(seed), Tally()
    base = rng.normal(20, 3, (6, vocabulary)).astype(np.float32)
    logits = base + rng.normal(0, noise, base.shape).astype(np.float32)
    for row, base_row in zip(logits, base, strict=True):
        tally.add(0, Prediction.of(row), Prediction.of(base_row))
    q, p = (torch.from_numpy(x).double().log_softmax(-1) for x in (logits, base))
    scores = tally.scores()
    assert scores.kl.value == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-5, abs=1e-7)
    assert scores.same_top.value == (p.argmax(-1) == q.argmax(-1)).double().mean()


def test_logits_that_are_not_finite_are_refused():
    with pytest.raises(PlaitError, match="not finite"):
        Prediction.of(np.array([1, np.nan], np.float32))


@pytest.fixture
def saved(model, tmp_path):
    perplexity(model, TEXT, chunk_size=SIZE, save_logits=tmp_path / "base.kld")
    return tmp_path / "base.kld"


def test_saved_logits_stand_in_for_the_base(model, rounded, saved):
    direct = perplexity(rounded, TEXT, base=model, chunk_size=SIZE, chunks=4)
    found = perplexity(rounded, base_logits=saved, chunks=4)
    assert found.kl == pytest.approx(direct.kl, rel=2e-3) and direct.kl.value > 1e-3
    assert (found.perplexity, found.same_top) == (direct.perplexity, direct.same_top)
    assert found == perplexity(rounded, TEXT, base_logits=saved, chunks=4)


def test_saved_logits_that_do_not_fit_are_refused(model, saved):
    with pytest.raises(PlaitError, match="other tokens"):
        perplexity(model, TEXT.upper(), base_logits=saved)
    with pytest.raises(PlaitError, match="chunks of 33 tokens, not 32"):
        perplexity(model, base_logits=saved, chunk_size=32)
    data = saved.read_bytes()
    for damaged, cause in (
        (data[:-1], "cut short"),
        (b"text", "not a file of saved"),
        (data[:20] + b"\xff" * 4 + data[24:], "vocabulary"),
    ):
        saved.write_bytes(damaged)
        with pytest.raises(PlaitError, match=cause):
            perplexity(model, base_logits=saved)


def test_an_interrupted_run_leaves_no_file(model, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        perplexity(model, IDS, chunk_size=SIZE, save_logits=tmp_path / "base.kld", progress=interrupt)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("", {}, "0 tokens, too few for one chunk of 512"),
        (None, {}, "give a text"),
        (b"bytes", {}, "not bytes"),
        ([VOCAB] * 600, {}, "a token must be"),
        (IDS, {"chunk_size": 2}, "chunk size"),
        (IDS, {"chunk_size": SIZE, "chunks": 0}, "number of chunks"),
        (IDS, {"chunk_size": SIZE, "base": "model.gguf"}, "plait.load"),
    ],
)
def test_bad_arguments_are_refused(model, text, options, cause):
    with pytest.raises(PlaitError, match=cause):
        perplexity(model, text, **options)


def test_models_that_cannot_be_scored_or_compared_are_refused(tiny, model):
    with plait.load(tiny("bert").folder) as encoder, pytest.raises(PlaitError, match="predicts no tokens"):
        perplexity(encoder, IDS)
    with plait.load(tiny("llama", vocab_size=VOCAB + 8).folder) as other, pytest.raises(PlaitError, match="vocabulary"):
        perplexity(model, IDS, base=other, chunk_size=SIZE)


@pytest.mark.peer
def test_llama_cpp_agrees_and_each_reads_the_others_logits(tiny, peer_tool, model, text_file, tmp_path):
    def figure(label, output):
        return tuple(map(float, re.search(rf"{label} *([\d.]+) (?:\+/-|±) +([\d.]+)", output).groups()))

    common, other = ("-c", 64, "-b", 64, "-t", 1, "--kl-divergence-base"), tiny("llama", seed=1).gguf
    output = peer_tool("llama-perplexity", "-m", other, "-f", text_file, *common, tmp_path / "theirs")
    with plait.load(other) as base:
        own = perplexity(base, TEXT[:-1], chunk_size=64, save_logits=tmp_path / "ours")
    assert own.perplexity == pytest.approx(figure("PPL =", output), rel=2e-3)
    output = peer_tool("llama-perplexity", "-m", tiny("llama").gguf, *common, tmp_path / "ours", "--kl-divergence")
    found = perplexity(model, TEXT[:-1], base_logits=tmp_path / "theirs")
    assert found.kl == pytest.approx(figure("Mean +KLD:", output), rel=2e-3)
