import random

import numpy as np
import pytest

from plait.errors import FileError, PlaitError, UnsupportedError
from plait.text.tokenizer import Tokenizer
from tests.text.sources import (
    VOCABULARIES,
    WORDS,
    XLM_R,
    byte_metadata,
    converted,
    fixture_cases,
    fixture_metadata,
    hub_folder,
    needs_fixtures,
    random_texts,
)


@needs_fixtures
@pytest.mark.parametrize("name", VOCABULARIES)
def test_every_fixture_case(name):
    tokenizer = Tokenizer.from_gguf(fixture_metadata(name))
    cases = fixture_cases(name)
    assert len(cases) > 40
    for text, ids in cases:
        assert tokenizer.encode(text, add_special=False, parse_special=False) == ids, text
        if name != "bert-bge":
            assert tokenizer.decode(ids) == text


@needs_fixtures
@pytest.mark.parametrize("name", ["deepseek-coder", "phi-3"])
def test_a_backend_for_one_text_agrees_with_the_whole_one(name):
    vocabulary = Tokenizer.from_gguf(fixture_metadata(name)).vocabulary
    whole = vocabulary.backend()
    literals = [vocabulary.placeholder, *(vocabulary.piece(token) for token in sorted(vocabulary.literals)[:3])]
    for text in [*random_texts(25, (*WORDS, *literals * 2)), "".join(text for text, _ in fixture_cases(name))]:
        assert vocabulary.backend_for(text).encode(text).ids == whole.encode(text).ids, text


@needs_fixtures
def test_phi3_markers_swallow_the_space_after_them():
    tokenizer = Tokenizer.from_gguf(fixture_metadata("phi-3"))
    assert tokenizer.encode("<|user|>\n hi") == tokenizer.encode("<|user|>hi") == [1, 32010, 7251]
    assert {tokenizer.token_bytes(token) for token in tokenizer.end_tokens} >= {b"<|end|>", b"<|endoftext|>"}


@pytest.mark.parametrize(
    ("controls", "literals", "ends"),
    [
        (["<|im_start|>", "<|im_end|>"], [], {"<|im_end|>"}),
        ([], ["<end_of_turn>", "</s>"], {"<end_of_turn>"}),
        (["<|end|>", "<|return|>", "<|call|>"], [], {"<|return|>", "<|call|>"}),
    ],
)
def test_end_tokens(controls, literals, ends):
    tokenizer = Tokenizer.from_gguf(byte_metadata(["<a>", "<b>", "<c>", *controls], literals, eot_token_id=258))
    assert {tokenizer.token_bytes(token).decode() for token in tokenizer.end_tokens} == {"<b>", "<c>", *ends}
    for end in ends:
        assert len(tokenizer.encode(end, parse_special=False)) == len(end)


@pytest.mark.parametrize(
    "keys",
    [
        {"tokens": None},
        {"tokens": []},
        {"tokens": ["a", 1]},
        {"tokens": np.arange(3)},
        {"token_type": np.ones(5, np.int32)},
        {"token_type": np.ones(258, np.float32)},
        {"merges": None},
        {"merges": ["ab"]},
        {"merges": "a b"},
        {"bos_token_id": 258},
        {"eos_token_id": "2"},
        {"eot_token_id": -5},
        {"pre": 3},
        {"add_bos_token": "yes"},
        {"model": "llama", "scores": np.zeros(3, np.float32)},
        {"model": "llama", "scores": np.full(258, np.nan, np.float32)},
        {"model": "t5", "precompiled_charsmap": np.full(64, 255, np.uint8)},
    ],
)
def test_damaged_metadata_names_the_file_and_the_key(keys):
    with pytest.raises(FileError, match=rf"^x\.gguf .*tokenizer\.ggml\.{list(keys)[-1]} "):
        Tokenizer.from_gguf(byte_metadata(**keys), "x.gguf")


@pytest.mark.parametrize("keys", [{"pre": "brand-new"}, {"model": "brand-new"}])
def test_unknown_names_are_refused(keys):
    with pytest.raises(UnsupportedError, match="brand-new"):
        Tokenizer.from_gguf(byte_metadata(**keys))


def test_a_merge_into_no_token_is_never_made():
    tokenizer = Tokenizer.from_gguf(byte_metadata(merges=["<s> </s>", "a b"]))
    assert tokenizer.decode(tokenizer.encode("ab" * 6000)) == "ab" * 6000


def test_shuffled_metadata_tokenizes_or_is_refused():
    rng = random.Random(0)
    values = [None, 0, 5, 10**12, True, 1.5, "", "bert", "llama", "t5", [], [""] * 258, np.zeros(258, np.uint8)]
    keys = ["model", "pre", "tokens", "token_type", "merges", "scores", "unknown_token_id", "precompiled_charsmap"]
    refused = 0
    for _ in range(400):
        changes = {"model": rng.choice(["gpt2", "gemma4", "llama", "t5", "bert"]), rng.choice(keys): rng.choice(values)}
        try:
            tokenizer = Tokenizer.from_gguf(byte_metadata(**changes))
            tokenizer.decode(tokenizer.encode("a <s> 中"))
        except PlaitError:
            refused += 1
    assert 0 < refused < 400


def test_a_damaged_charsmap_never_reaches_the_library():
    charsmap = converted(hub_folder(XLM_R))["tokenizer.ggml.precompiled_charsmap"]
    rng = np.random.default_rng(0)
    for _ in range(5):
        damaged = charsmap.copy()
        damaged[rng.integers(4, 4000, 500)] = rng.integers(0, 256, 500)
        with pytest.raises(FileError, match="charsmap"):
            Tokenizer.from_gguf(byte_metadata(model="t5", precompiled_charsmap=damaged))
