"""Tokenizers against llama.cpp reading the same GGUF file."""

import ctypes

import numpy as np
import pytest

from plait.formats.gguf_writer import write_gguf
from plait.text.export import gguf_metadata
from plait.text.pretokenizers import SCHEMES
from plait.text.tokenizer import Tokenizer
from tests.text.sources import (
    BERT,
    SMOLLM,
    WORDS,
    XLM_R,
    fixture_cases,
    fixture_metadata,
    hub_folder,
    needs_fixtures,
    random_texts,
    write_sentencepiece_folder,
)

pytestmark = pytest.mark.peer


def peer_ids(folder, metadata, texts):
    import llama_cpp

    path = folder / "vocabulary.gguf"
    kept = {key: value for key, value in metadata.items() if key.startswith("tokenizer.") or key == "general.name"}
    write_gguf(path, {"general.architecture": "llama", **kept}, {})
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), options)
    assert model
    vocab, ids = llama_cpp.llama_model_get_vocab(model), (ctypes.c_int32 * 8192)()
    try:
        return [
            ids[: llama_cpp.llama_tokenize(vocab, data, len(data), ids, len(ids), True, True)]
            for data in map(str.encode, texts)
        ]
    finally:
        llama_cpp.llama_model_free(model)


def assert_alike(folder, metadata, texts):
    tokenizer = Tokenizer.from_gguf(metadata)
    for text, ids in zip(texts, peer_ids(folder, metadata, texts), strict=True):
        assert tokenizer.encode(text) == ids, text


def telling_vocabulary(name):
    """The fixture's first tokens, and merges for the characters in WORDS, so that a wrong cut anywhere shows."""
    metadata = dict(fixture_metadata("gpt-2"))
    if SCHEMES[name].text == "bytes":
        tokens = metadata["tokenizer.ggml.tokens"][:256]
        letters = sorted({*"".join(w for w, _ in SCHEMES["gpt-2"].pre_tokenizer().pre_tokenize_str("".join(WORDS)))})
    else:
        letters = sorted({*"".join(WORDS), *"".join(WORDS).lower(), "\u2581"} - {" ", "\n"})
        tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *letters, " ", "\n"]
    merges = [f"{left} {right}" for left in letters for right in letters]
    np.random.default_rng(0).shuffle(merges)
    # No merge makes the last one, so it tells whether whole words come first.
    tokens = [*tokens, *(merge.replace(" ", "") for merge in merges), "<s>", "<mask>", "world"]
    return metadata | {
        "tokenizer.ggml.model": "whitespace" if name == "whitespace" else "gpt2",
        "tokenizer.ggml.pre": name,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.token_type": np.ones(len(tokens), np.int32),
        "tokenizer.ggml.bos_token_id": len(tokens) - 3,
        "tokenizer.ggml.eos_token_id": len(tokens) - 3,
    }


# For these llama.cpp's patterns know no letter case, or none outside ASCII; the publishers' do.
CASELESS = ("flint", "kimi-k2", "tiny_aya", "cohere2moe", "youtu")
# For these it joins a number's first digits to the text before them.
JOINING = ("afmoe", "tiny_aya", "cohere2moe")
# Its WordPiece keeps only the first letter of a Korean syllable.
NO_KOREAN = [word for word in WORDS if word != "한글"]


@needs_fixtures
@pytest.mark.parametrize("name", SCHEMES)
def test_every_pre_tokenizer(tmp_path, name):
    words = [word.lower() if name in CASELESS or not word.isascii() else word for word in WORDS]
    words = [word for word in words if not (name in JOINING and word.isdigit())]
    assert_alike(tmp_path, telling_vocabulary(name), random_texts(60, words))


@needs_fixtures
@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "bert-bge", "starcoder"])
def test_markers_and_frames(tmp_path, name):
    texts = random_texts(300, (*(NO_KOREAN if "bert" in name else WORDS), "</s>", "<|user|>", "<|endoftext|>", "[SEP]"))
    assert_alike(tmp_path, fixture_metadata(name), texts)


@needs_fixtures
@pytest.mark.parametrize("name", [SMOLLM, BERT, XLM_R, "llama", "gemma"])
def test_converted_tokenizers(tmp_path, name):
    if "/" not in name:
        write_sentencepiece_folder(tmp_path, gemma=name == "gemma")
    metadata = gguf_metadata(hub_folder(name) if "/" in name else tmp_path)
    assert_alike(tmp_path, metadata, [*random_texts(200, NO_KOREAN), *(text for text, _ in fixture_cases("gpt-2"))])
