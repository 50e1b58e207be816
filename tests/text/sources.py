"""Vocabularies for the tests: public fixtures, real models' tokenizers, and small made-up ones."""

import random
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from tokenizers.pre_tokenizers import ByteLevel

from plait.formats import open_checkpoint
from plait.text.export import gguf_metadata

FIXTURES = Path(__file__).resolve().parents[3] / "shared" / "fixtures"
needs_fixtures = pytest.mark.skipif(not FIXTURES.is_dir(), reason="the public test files in ../shared are absent")

VOCABULARIES = ("bert-bge", "deepseek-coder", "gpt-2", "llama-spm", "phi-3", "starcoder")
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "cross-encoder/ms-marco-MiniLM-L6-v2"
XLM_R = "FacebookAI/xlm-roberta-base"

WORDS = (
    *("the", "Hello", "world", "WORLD", "it's", "we'll", "tokenization", "naïve", "Привет", "中文", "かな", "한글"),
    *("1", "42", "31415", "1000000", " ", " ", " ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t"),
    *(".", ",", "!?", "...", "://", "();", "`", "$", "_", "-", "。", "🙂"),
)


def random_texts(count, words=WORDS):
    rng = random.Random(count)
    return ["".join(rng.choices(words, k=rng.randint(1, 24))) for _ in range(count)]


def vocabulary_path(name):
    return FIXTURES / "vocab" / f"ggml-vocab-{name}.gguf"


@cache
def fixture_metadata(name):
    return open_checkpoint(vocabulary_path(name)).metadata


def fixture_cases(name):
    texts = Path(f"{vocabulary_path(name)}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{vocabulary_path(name)}.out").read_text().splitlines()
    return [(text, [int(token) for token in line.split()]) for text, line in zip(texts, lines, strict=True)]


@cache
def hub_folder(name):
    return Path(snapshot_download(name, allow_patterns=["tokenizer*.json", "special_tokens_map.json", "*config.json"]))


def byte_metadata(controls=("<s>", "</s>"), literals=(), **keys):
    """A byte-level vocabulary without merges. The controls start at id 256; the first two are BOS and EOS."""
    fields = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*sorted(ByteLevel.alphabet()), *controls, *literals],
        "token_type": np.array([1] * 256 + [3] * len(controls) + [4] * len(literals), np.int32),
        "merges": [],
        "bos_token_id": 256,
        "eos_token_id": 257,
        **keys,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value is not None}


@cache
def converted(folder):
    return gguf_metadata(folder)


def write_sentencepiece_folder(folder, *, gemma=False):
    """The fixture's Llama 2 vocabulary as transformers writes it, in Llama's style or in Gemma's."""
    from transformers import GemmaTokenizer, LlamaTokenizer
    from transformers.tokenization_utils_base import generate_merges

    metadata = fixture_metadata("llama-spm")
    tokens = metadata["tokenizer.ggml.tokens"]
    vocab = {token: number for number, token in enumerate(tokens)}
    merges = generate_merges(vocab, dict(zip(tokens, metadata["tokenizer.ggml.scores"].tolist(), strict=True)))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    if gemma:
        tokenizer = GemmaTokenizer(vocab=vocab, merges=merges, **names)
        tokenizer.add_tokens(["\n\n", "<table>"])
    else:
        tokenizer = LlamaTokenizer(vocab=vocab, merges=merges, **names)
    tokenizer.save_pretrained(folder)
    return tokenizer
