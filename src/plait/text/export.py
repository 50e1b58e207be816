"""A Hugging Face tokenizer as GGUF metadata."""

import base64
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from plait.errors import UnsupportedError
from plait.text.cuts import probe_text
from plait.text.decoding import BYTE_TOKEN
from plait.text.from_folder import read_folder, steps
from plait.text.metadata import END_KEYS, PREFIX, TEMPLATE_KEY, TOKEN_KEYS
from plait.text.pretokenizers import SCHEMES
from plait.text.vocabulary import END_MARKERS, SPACE, Kind, Spelling, Vocabulary


def gguf_metadata(folder: str | os.PathLike[str], rows: int | None = None) -> dict[str, Any]:
    """The tokenizer.* keys: strings, booleans, token ids, lists of strings and NumPy arrays.

    llama.cpp wants a token for each of the model's `rows`, and no more. Gemma 3 has more or fewer, by its size.
    """
    vocabulary = read_folder(Path(folder))
    backend = vocabulary.backend()
    # Only added tokens that nothing else names can be left out.
    needed = max(backend.get_vocab_size(with_added_tokens=False) - 1, *vocabulary.end_tokens, 0) + 1
    pieces = [vocabulary.piece(token) for token in range(max(rows or vocabulary.size, needed))]
    kinds = _kinds(vocabulary, pieces)
    tokens = [f"[PAD{token}]" if piece is None else piece for token, piece in enumerate(pieces)]
    describe = {"BPE": _bpe, "WordPiece": _wordpiece, "Unigram": _unigram}.get(type(backend.model).__name__)
    if describe is None:
        raise UnsupportedError(f"GGUF cannot hold the {type(backend.model).__name__} tokenizer of {folder}")
    fields = {"tokens": tokens, "token_type": np.array(kinds, np.int32), **_special_tokens(vocabulary)}
    fields |= describe(vocabulary, json.loads(backend.model.__getstate__()), tokens, kinds)
    if vocabulary.suppressed:
        fields["suppress_tokens"] = np.array(vocabulary.suppressed, np.int32)

    metadata = {PREFIX + key: value for key, value in fields.items()}
    for name, template in vocabulary.templates.items():
        metadata[TEMPLATE_KEY if name == "default" else f"{TEMPLATE_KEY}.{name}"] = template
    if others := sorted(vocabulary.templates.keys() - {"default"}):
        metadata["tokenizer.chat_templates"] = others
    return metadata


def scheme_name(backend: Tokenizer, *, whole_words: bool) -> str:
    """The name of the scheme that cuts text as this backend does, however its patterns are written."""
    probe = probe_text()
    expected = backend.pre_tokenizer.pre_tokenize_str(probe) if backend.pre_tokenizer else None
    # The sort is stable, so among equals the table's order decides.
    ranked = sorted(SCHEMES.items(), key=lambda item: item[1].whole_words != whole_words)
    tried = set()
    for name, scheme in ranked:
        if scheme.text == "bytes" and scheme.patterns not in tried:
            tried.add(scheme.patterns)
            if scheme.pre_tokenizer().pre_tokenize_str(probe) == expected:
                return name
    raise UnsupportedError("GGUF has no name for the way that this model's tokenizer.json cuts text into words")


def _kinds(vocabulary: Vocabulary, pieces: list[str | None]) -> list[Kind]:
    is_sentencepiece = vocabulary.spelling is Spelling.SENTENCEPIECE

    def kind(token: int, piece: str | None) -> Kind:
        if piece is None:
            return Kind.UNUSED
        if is_sentencepiece and token == vocabulary.named.get("unk_token"):
            return Kind.UNKNOWN
        if piece in vocabulary.markers:
            return Kind.CONTROL
        if is_sentencepiece and BYTE_TOKEN.fullmatch(piece):
            return Kind.BYTE
        # Gemma's added runs of SPACE never occur in text as such: its merges make them.
        if token in vocabulary.literals and not (is_sentencepiece and SPACE in piece):
            return Kind.USER_DEFINED
        return Kind.NORMAL

    return [kind(token, piece) for token, piece in enumerate(pieces)]


def _special_tokens(vocabulary: Vocabulary) -> dict[str, Any]:
    frame = vocabulary.frame
    if len(frame.before) > 1 or len(frame.after) > 1:
        raise UnsupportedError("GGUF cannot hold a tokenizer that adds several tokens before or after a text")
    separator = frame.between[len(frame.after) :] if frame.after else ()
    framing = {"bos_token": frame.before, "eos_token": frame.after, "sep_token": separator or frame.after}
    named = {**vocabulary.named, **{role: tokens[0] for role, tokens in framing.items() if tokens}}
    fields: dict[str, Any] = {key: named[role] for role, key in TOKEN_KEYS if role in named}
    # There are two keys for further end tokens, so they go to those that a reader would not know by their text.
    ends = sorted(vocabulary.end_tokens - {named.get("eos_token")})
    fields.update(zip(END_KEYS, (token for token in ends if vocabulary.piece(token) not in END_MARKERS), strict=False))
    return fields | {
        "add_bos_token": bool(frame.before),
        "add_eos_token": bool(frame.after),
        "add_sep_token": bool(separator),
    }


def _normalizers(vocabulary: Vocabulary, *allowed: str) -> dict[str, dict[str, Any]]:
    found = {step["type"]: step for step in steps(vocabulary.backend().normalizer)}
    if others := found.keys() - set(allowed):
        raise UnsupportedError(f"GGUF cannot hold this tokenizer's normalizer: {', '.join(sorted(others))}")
    return found


def _bpe(vocabulary: Vocabulary, model: dict[str, Any], tokens: list[str], kinds: list[Kind]) -> dict[str, Any]:
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if vocabulary.spelling is Spelling.BYTE_LEVEL:
        name = scheme_name(vocabulary.backend(), whole_words=bool(model.get("ignore_merges")))
        nfc = {"normalizer.nfc": True} if _normalizers(vocabulary, "NFC") else {}
        return {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in pairs], **nfc}
    if not model.get("byte_fallback"):
        raise UnsupportedError("GGUF cannot hold a BPE tokenizer that is neither byte-level nor SentencePiece's")
    _normalizers(vocabulary, "Prepend", "Replace")
    # SentencePiece orders merges by the score of their result, so a piece scores by its first merge.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(pairs)))}
    scores = np.array([-ranks.get(token, len(pairs)) for token in tokens], np.float32)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": vocabulary.space_prefix}


def _wordpiece(vocabulary: Vocabulary, model: dict[str, Any], tokens: list[str], kinds: list[Kind]) -> dict[str, Any]:
    normalizer = _normalizers(vocabulary, "BertNormalizer").get("BertNormalizer", {})
    lowercase, strip_accents = bool(normalizer.get("lowercase")), normalizer.get("strip_accents")
    return {
        "model": "bert",
        "pre": "default",
        "tokens": [
            text if kind is not Kind.NORMAL else text[2:] if text.startswith("##") and text != "##" else SPACE + text
            for text, kind in zip(tokens, kinds, strict=True)
        ],
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
        # llama.cpp ends each text of a pair with EOS, and would add a separator to that.
        "add_sep_token": False,
    }


def _unigram(vocabulary: Vocabulary, model: dict[str, Any], tokens: list[str], kinds: list[Kind]) -> dict[str, Any]:
    found = _normalizers(vocabulary, "Precompiled", "Replace", "Strip")
    cuts = {step["type"] for step in steps(vocabulary.backend().pre_tokenizer)}
    scores = np.zeros(len(tokens), np.float32)
    scores[: len(model["vocab"])] = [score for _, score in model["vocab"]]
    fields = {
        "model": "t5",
        "pre": "default",
        "scores": scores,
        "add_space_prefix": vocabulary.space_prefix,
        "remove_extra_whitespaces": "Replace" in found or "WhitespaceSplit" in cuts,
    }
    if "Precompiled" in found:
        charsmap = base64.b64decode(found["Precompiled"]["precompiled_charsmap"])
        fields["precompiled_charsmap"] = np.frombuffer(charsmap, np.uint8)
    return fields
