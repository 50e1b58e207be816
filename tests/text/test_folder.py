"""Folders, and their conversion to GGUF, against the `tokenizers` library and transformers reading the same files."""

import json

import pytest
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from plait.errors import FileError, UnsupportedError
from plait.text.export import gguf_metadata, scheme_name
from plait.text.pretokenizers import SCHEMES
from plait.text.tokenizer import Tokenizer
from tests.text.sources import (
    BERT,
    SMOLLM,
    WORDS,
    XLM_R,
    converted,
    hub_folder,
    needs_fixtures,
    random_texts,
    write_sentencepiece_folder,
)

QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_backend(pattern=QWEN2, **options):
    vocab = {piece: number for number, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [], **options))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<a>", "<b>", "<c>"])
    return backend


def write(folder, backend=None, **files):
    (backend or byte_backend()).save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def both_ways(folder):
    return Tokenizer.from_folder(folder), Tokenizer.from_gguf(converted(folder))


@pytest.mark.parametrize(("name", "marker"), [(SMOLLM, "<|im_end|>"), (BERT, "[MASK]"), (XLM_R, "</s>")])
def test_real_tokenizers(name, marker):
    reference = tokenizers.Tokenizer.from_file(str(hub_folder(name) / "tokenizer.json"))
    texts = random_texts(100, (*WORDS, marker, "Ｆｕｌｌ", "ﬁ"))
    for tokenizer in both_ways(hub_folder(name)):
        for text in texts:
            assert tokenizer.encode(text) == reference.encode(text).ids, text
        assert reference.token_to_id(marker) not in tokenizer.encode(marker, add_special=False, parse_special=False)
        assert tokenizer.decode(tokenizer.encode("unbelievably odd words")) == "unbelievably odd words"
        if name != SMOLLM:
            pair = reference.encode("Who is it?", "It is me.")
            assert tokenizer.encode_pair("Who is it?", "It is me.") == (pair.ids, pair.type_ids)


@needs_fixtures
@pytest.mark.parametrize("gemma", [False, True])
def test_sentencepiece_folders(tmp_path, gemma):
    reference = write_sentencepiece_folder(tmp_path, gemma=gemma)
    from_folder, from_gguf = both_ways(tmp_path)
    for text in random_texts(100, (*WORDS, "</s>", "<table>")):
        ids = reference.encode(text)
        assert from_folder.encode(text) == ids, text
        assert from_folder.decode(ids) == reference.decode(ids[1:])
        # With GGUF's SentencePiece, every run of text gets a space, even after a marker or before another space.
        if gemma or not ("</s>" in text or text.startswith(" ")):
            assert from_gguf.encode(text) == ids, text


def test_saved_truncation_and_padding_are_ignored(tmp_path):
    backend = byte_backend()
    backend.enable_truncation(4)
    backend.enable_padding(length=4)
    tokenizer = Tokenizer.from_folder(write(tmp_path, backend))
    assert [len(tokenizer.encode("a" * count)) for count in (1, 9)] == [1, 9]


def test_settings_survive_conversion(tmp_path):
    backend = byte_backend()
    backend.normalizer = normalizers.NFC()
    named = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    write(
        tmp_path,
        backend,
        special_tokens_map={"bos_token": {"content": "<a>"}},
        tokenizer_config={"eos_token": "<b>", "add_bos_token": True, "chat_template": named},
        generation_config={"eos_token_id": [257, 258]},
        config={"vocab_size": 264},
    )
    for tokenizer in both_ways(tmp_path):
        assert (tokenizer.size, tokenizer.bos, tokenizer.eos, tokenizer.end_tokens) == (264, 256, 257, {257, 258})
        assert tokenizer.vocabulary.templates == {"default": "A", "tool_use": "B"}
        assert tokenizer.encode("") == [256]
        assert tokenizer.encode("e\u0301") == tokenizer.encode("é")
        assert tokenizer.decode(range(259, 264)) == ""


def test_template_files_come_first_however_they_were_saved(tmp_path):
    write(tmp_path, tokenizer_config={"chat_template": "A"}, chat_template={"chat_template": "B"})
    assert Tokenizer.from_folder(tmp_path).template == "B"
    (tmp_path / "chat_template.jinja").write_bytes("\ufeffC\r\nD".encode())
    for path in tmp_path.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert Tokenizer.from_folder(tmp_path).template == "C\nD"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", None),
        ("tokenizer.json", b"{"),
        ("tokenizer.json", b"\xff"),
        ("tokenizer_config.json", b"[]"),
        ("generation_config.json", b"{,"),
    ],
)
def test_damaged_files_are_named(tmp_path, name, content):
    path = write(tmp_path) / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(FileError, match=name):
        Tokenizer.from_folder(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "options", "name"),
    [
        (QWEN2, {}, "qwen2"),
        (QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), {}, "dbrx"),
        (QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), {"ignore_merges": True}, "llama-bpe"),
    ],
)
def test_the_pre_tokenizer_is_named_by_what_it_does(tmp_path, pattern, options, name):
    assert gguf_metadata(write(tmp_path, byte_backend(pattern, **options)))["tokenizer.ggml.pre"] == name


def test_no_scheme_is_taken_for_another():
    backend = byte_backend()
    for scheme in {scheme.patterns: scheme for scheme in SCHEMES.values() if scheme.text == "bytes"}.values():
        backend.pre_tokenizer = scheme.pre_tokenizer()
        assert SCHEMES[scheme_name(backend, whole_words=scheme.whole_words)].patterns == scheme.patterns


def test_what_gguf_cannot_hold_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="no name"):
        gguf_metadata(write(tmp_path, byte_backend(r"\w+")))
    backend = byte_backend()
    backend.normalizer = normalizers.Lowercase()
    with pytest.raises(UnsupportedError, match="Lowercase"):
        gguf_metadata(write(tmp_path, backend))
