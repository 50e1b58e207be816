"""Folders with no tokenizer.json, against transformers, SentencePiece and the tokenizer.json that was taken away."""

import json
import shutil

import pytest
import sentencepiece
import transformers

from plait.errors import FileError, UnsupportedError
from plait.text.tokenizer import Tokenizer
from tests.text.sources import BERT, SMOLLM, WORDS, converted, hub_folder, random_texts
from tests.text.test_folder import both_ways


def older(name, folder, **changes):
    source = hub_folder(name)
    reference = transformers.AutoTokenizer.from_pretrained(source)
    settings = json.loads((source / "tokenizer_config.json").read_text()) | changes
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    reference.backend_tokenizer.model.save(str(folder))


@pytest.mark.parametrize(
    ("name", "kind"), [(BERT, "BertTokenizer"), (SMOLLM, "GPT2Tokenizer"), (SMOLLM, "Qwen2Tokenizer")]
)
def test_vocabulary_lists_however_they_were_saved(tmp_path, name, kind):
    older(name, tmp_path, tokenizer_class=kind)
    reference = getattr(transformers, kind).from_pretrained(tmp_path)
    for path in tmp_path.glob("*.txt"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    for tokenizer in both_ways(tmp_path):
        for text in random_texts(50, (*WORDS, "[MASK]", "<|im_end|>", "e\u0301")):
            assert tokenizer.encode(text) == reference.encode(text), text
        if name == BERT:
            pair = reference("Who is it?", "It is me.")
            assert tokenizer.encode_pair("Who is it?", "It is me.") == (pair.input_ids, pair.token_type_ids)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(random_texts(300, WORDS)),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=500,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    return folder


def test_a_sentencepiece_model(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "m")
    reference = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    (folder / "added_tokens.json").write_text(json.dumps({"<|x|>": len(reference)}))
    (folder / "special_tokens_map.json").write_text('{"additional_special_tokens": ["<|x|>"]}')
    for tokenizer in Tokenizer.from_folder(folder), Tokenizer.from_gguf(converted(folder)):
        for text in ("a" + text + "🙂" for text in random_texts(100, WORDS)):
            ids = reference.encode(text, add_bos=True)
            assert tokenizer.encode(text) == ids, text
            assert tokenizer.decode(ids) == reference.decode(ids)
        assert tokenizer.encode("<|x|></s>") == [1, len(reference), 2]
        assert len(reference) not in tokenizer.encode("<|x|>", parse_special=False)


@pytest.mark.parametrize(
    ("name", "content", "error", "cause"),
    [
        ("tokenizer.model", "version https://git-lfs.github.com/spec/v1", FileError, "tokenizer.model is a Git LFS"),
        ("tokenizer_config.json", '{"tokenizer_class": "T5Tokenizer"}', UnsupportedError, "T5Tokenizer"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"x": 1}}', FileError, "not a valid tokenizer"),
        ("tokenizer_config.json", '{"tokenizer_class": "BertTokenizer"}', FileError, "vocab.txt"),
        ("added_tokens.json", '{"<|x|>": 9999}', FileError, "cannot have id 9999"),
    ],
)
def test_what_cannot_be_read_is_named(trained, tmp_path, name, content, error, cause):
    folder = shutil.copytree(trained, tmp_path / "m")
    (folder / name).write_text(content)
    with pytest.raises(error, match=cause):
        Tokenizer.from_folder(folder)
