"""Real weights, against transformers."""

import copy

import numpy as np
import pytest
import torch
import transformers

import plait
from plait.convert import convert
from plait.formats import open_checkpoint
from plait.models import describe
from tests.models.running import TOLERANCE, batch, every_row, reference, running
from tests.tiny import nmse

SENTENCES = ["A plait is three strands, crossed in turn.", "Rain is likely on Tuesday", "How do I braid hair?"]


def load(kind, checkpoint):
    model = kind.from_pretrained(checkpoint.path, dtype=torch.float32).requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(checkpoint.path)


def test_smollm2(published, tmp_path):
    checkpoint = published("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, tokenizer = load(transformers.AutoModelForCausalLM, checkpoint)
    ids = tokenizer.encode(" ".join(SENTENCES) + " The capital of France is")
    exact = reference(model, input_ids=ids).logits[0]
    rounded = reference(copy.deepcopy(model).bfloat16(), input_ids=ids).logits[0].float()
    found = every_row(describe(checkpoint), ids)
    assert nmse(found, exact) <= nmse(rounded, exact)
    assert tokenizer.decode(found[-1].argmax()) == " Paris"
    convert(checkpoint.path, tmp_path / "m.gguf", "F16")
    assert nmse(every_row(describe(open_checkpoint(tmp_path / "m.gguf")), ids), exact) <= TOLERANCE


def test_gpt2(published):
    checkpoint = published("openai-community/gpt2")
    model, tokenizer = load(transformers.AutoModelForCausalLM, checkpoint)
    prompt = "Monday, Tuesday, Wednesday,"
    ids = tokenizer.encode(" ".join([*SENTENCES, prompt]))
    found, exact = every_row(describe(checkpoint), ids), reference(model, input_ids=ids).logits[0].numpy()
    # GPT-2's logits share a large offset, which would hide an error.
    assert nmse(found - found.mean(1, keepdims=True), exact - exact.mean(1, keepdims=True)) <= TOLERANCE
    with plait.load(checkpoint.path, quiet=True) as loaded:
        assert loaded.generate(prompt, temperature=0, max_tokens=3).text == " Thursday, Friday"


@pytest.mark.peer
def test_granite_with_experts(published, tmp_path):
    """Its 2.7 GB are too much for every run."""
    checkpoint = published("ibm-granite/granite-3.1-1b-a400m-instruct")
    question = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    convert(checkpoint.path, tmp_path / "m.gguf", "Q8_0")
    for source in (checkpoint.path, tmp_path / "m.gguf"):
        with plait.load(source, context_size=512, quiet=True) as loaded:
            assert "Paris" in loaded.chat(question, temperature=0, max_tokens=8).text
    (tmp_path / "m.gguf").unlink()
    ids = transformers.AutoTokenizer.from_pretrained(checkpoint.path).encode(" ".join(SENTENCES))
    found = every_row(describe(checkpoint), ids)
    model, _ = load(transformers.AutoModelForCausalLM, checkpoint)
    assert nmse(found, reference(model, input_ids=ids).logits[0]) <= TOLERANCE


@pytest.mark.parametrize("kind", [None, "F16"])
def test_minilm_embeddings(published, tmp_path, kind):
    checkpoint = published("sentence-transformers/all-MiniLM-L6-v2")
    model, tokenizer = load(transformers.AutoModel, checkpoint)
    if kind:
        convert(checkpoint.path, tmp_path / "m.gguf", kind)
    description = describe(open_checkpoint(tmp_path / "m.gguf") if kind else checkpoint)
    assert (description.pooling, description.normalize, description.max_length) == ("mean", True, 256)
    for ids in map(tokenizer.encode, SENTENCES):
        found = every_row(description, ids).mean(axis=0)
        expected = reference(model, input_ids=ids).last_hidden_state[0].mean(axis=0).numpy()
        assert found @ expected / np.linalg.norm(found) / np.linalg.norm(expected) >= 0.9999


def test_minilm_reranker(published):
    checkpoint = published("cross-encoder/ms-marco-MiniLM-L6-v2")
    model, tokenizer = load(transformers.AutoModelForSequenceClassification, checkpoint)
    pairs = [tokenizer("What is a plait?", sentence) for sentence in SENTENCES]
    spans = [
        {"tokens": pair["input_ids"], "tags": pair["token_type_ids"], "seq": seq, "outputs": "first"}
        for seq, pair in enumerate(pairs)
    ]
    with running(describe(checkpoint)) as context:
        found = context.decode(batch(*spans)).logits
    assert found == pytest.approx(np.array([reference(model, **pair).logits[0] for pair in pairs]), abs=5e-3)
    assert found.argmax() == 0


@pytest.mark.peer
def test_granite_4(published, tmp_path):
    checkpoint = published("ibm-granite/granite-4.0-350m")
    model, tokenizer = load(transformers.AutoModelForCausalLM, checkpoint)
    ids = tokenizer.encode(" ".join(SENTENCES))
    assert nmse(every_row(describe(checkpoint), ids), reference(model, input_ids=ids).logits[0]) <= TOLERANCE
    convert(checkpoint.path, tmp_path / "m.gguf", "Q8_0")
    with plait.load(tmp_path / "m.gguf", context_size=512, quiet=True) as loaded:
        question = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
        assert "Paris" in loaded.chat(question, temperature=0, max_tokens=8).text
    (tmp_path / "m.gguf").unlink()
