"""Long texts are cut into words whose ids are remembered. The library, given the text whole, is the reference."""

import numpy as np
import pytest

from plait.text import encoding
from plait.text.cuts import between_words
from plait.text.pretokenizers import SCHEMES
from plait.text.tokenizer import Tokenizer
from tests.text.sources import SMOLLM, WORDS, byte_metadata, fixture_metadata, hub_folder, needs_fixtures, random_texts

ODD = (*WORDS, *(" ",) * 8, "\u2581", "\u00a0", "\x1c", "e\u0301", "\u0301", "a", ">", "</", "+", "=", "(", "'")
ODD += ("\u0338", "\0", "\u3000", "<sentinel:12>", "camelCase", "'S")


def check(tokenizer, words=ODD):
    vocabulary = tokenizer.vocabulary
    literals = [vocabulary.piece(token) for token in sorted(vocabulary.literals)[:4]]
    marker, whole = max(vocabulary.markers.values(), key=lambda found: found.id).id, vocabulary.backend()
    placeholder = whole.token_to_id(vocabulary.placeholder)
    texts = random_texts(900, (*words, *literals, "|", "|"))
    assert vocabulary.cuts().split("a b")[0] == "a"
    for start in range(0, len(texts), 30):
        runs = "".join(texts[start : start + 30]).split("|")
        expected = whole.encode(vocabulary.placeholder.join(runs), add_special_tokens=False).ids
        parts = [part for run in runs for part in (run, marker)][:-1]
        assert tokenizer.encode_parts(parts) == [marker if token == placeholder else token for token in expected]


@needs_fixtures
@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3"])
def test_words_give_the_ids_of_the_whole_text(name, monkeypatch):
    monkeypatch.setattr(encoding, "_REMEMBERED", 2000)
    check(Tokenizer.from_gguf(fixture_metadata(name)))


def test_words_give_the_ids_of_the_whole_text_from_a_folder():
    check(Tokenizer.from_folder(hub_folder(SMOLLM)))


def test_a_literal_with_a_space_is_not_cut():
    check(Tokenizer.from_gguf(byte_metadata(literals=("the world", "  ", " $"))), (*ODD, "the world"))


@pytest.mark.parametrize("space_prefix", [False, True])
def test_a_piece_that_spans_a_space_is_not_cut(space_prefix):
    pieces = ["\u2581", "\u2581\u2581", "a", "\u2581a", ">", "<", ">\u2581", ">\u2581<"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces, "[x]"]
    kinds = np.array([2, 3, 3, *[6] * 256, *[1] * len(pieces), 4], np.int32)
    keys = {"model": "llama", "tokens": tokens, "token_type": kinds, "add_space_prefix": space_prefix}
    check(Tokenizer.from_gguf(byte_metadata(bos_token_id=1, eos_token_id=2, **keys)), (*ODD, "> <"))


def test_the_probe_passes_only_schemes_whose_words_its_cuts_leave_alone():
    text = "".join(random_texts(400, ODD))
    passed = set()
    for name, scheme in {scheme.patterns: (name, scheme) for name, scheme in reversed(SCHEMES.items())}.values():
        cut = scheme.pre_tokenizer()
        if scheme.text == "bytes" and (cuts := between_words(cut, ())):
            passed.add(scheme.patterns)
            apart = [word for part in cuts.split(text) for word, _ in cut.pre_tokenize_str(part)]
            assert apart == [word for word, _ in cut.pre_tokenize_str(text)], name
    assert {SCHEMES[name].patterns for name in ("llama3", "qwen2", "qwen35", "gpt-4o", "deepseek-v3")} <= passed
    assert not {SCHEMES[name].patterns for name in ("superbpe", "exaone-moe")} & passed


def test_code_is_cut_into_parts_that_repeat():
    cuts = between_words(SCHEMES["qwen2"].pre_tokenizer(), ["<tag>"])
    assert cuts.split("if it's:\n    go(<tag>)") == ["if", " it's", ":\n   ", " go", "(<tag>)"]


@needs_fixtures
def test_without_a_prefix_a_text_is_cut_wherever_no_piece_spans():
    tokenizer = Tokenizer.from_gguf({**fixture_metadata("llama-spm"), "tokenizer.ggml.add_space_prefix": False})
    assert tokenizer.vocabulary.cuts().split("the中文") == ["the", "中", "文"]
    check(tokenizer)
