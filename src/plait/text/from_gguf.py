"""A vocabulary from GGUF metadata, with llama.cpp's defaults for the keys that a file leaves out."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from operator import contains

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from plait.errors import UnsupportedError
from plait.text.bpe import Bpe, assemble, listed_merges, scored_merges
from plait.text.cuts import Cuts, between_tokens, between_words
from plait.text.metadata import END_KEYS, TOKEN_KEYS, Fields
from plait.text.pretokenizers import SCHEMES
from plait.text.vocabulary import (
    END_MARKERS,
    SPACE,
    Frame,
    Kind,
    Marker,
    Spelling,
    Vocabulary,
    end_markers,
    new_placeholder,
)


@dataclass(frozen=True)
class _Parts:
    """What every kind of model is built from."""

    fields: Fields
    tokens: list[str]
    literals: Mapping[str, int]
    added: Mapping[str, int]
    unknown: int | None

    def scores(self) -> list[float]:
        return [*self.fields.per_token("scores", "if", 0).astype(float).tolist(), 0.0]

    def unknown_text(self) -> str | None:
        return None if self.unknown is None else self.tokens[self.unknown] or None


@dataclass(frozen=True)
class _Model:
    backend: Callable[[], Tokenizer]
    backend_for: Callable[[str], Tokenizer] | None
    spelling: Spelling
    tokens: list[str]
    space_prefix: bool = False
    add_bos: bool = False
    add_eos: bool = False
    cuts: Callable[[], Cuts | None] | None = None


def read_metadata(metadata: Mapping[str, object], name: str) -> Vocabulary:
    fields = Fields(metadata, name)
    kind = fields.get("model", "")
    build, defaults = _reader(kind, name)
    named = {role: token for role, key in TOKEN_KEYS if (token := fields.token(key, defaults.get(role))) is not None}
    kinds = fields.per_token("token_type", "iu", Kind.NORMAL)
    markers, literals = _added_tokens(fields, kinds)
    added = literals | {text: marker.id for text, marker in markers.items()}
    ends = end_markers(
        added | {text: fields.tokens.index(text) for text in END_MARKERS.intersection(fields.tokens)}, markers
    )
    markers = {text: Marker(token) for text, token in ends.items()} | markers
    literals = {text: token for text, token in literals.items() if text not in markers}

    size, placeholder = len(fields.tokens), new_placeholder()
    tokens = [*fields.tokens, placeholder]
    model = build(_Parts(fields, tokens, literals | {placeholder: size}, added, named.get("unk_token")))
    declared_ends = (named.get("eos_token"), *map(fields.token, END_KEYS))
    suppressed = fields.numbers("suppress_tokens", "iu").tolist() if fields.has("suppress_tokens") else []
    unused = frozenset(np.flatnonzero(kinds == Kind.UNUSED).tolist())
    return Vocabulary(
        size=size,
        piece=lambda token: None if token in unused else model.tokens[token],
        backend=model.backend,
        backend_for=model.backend_for,
        placeholder=placeholder,
        spelling=model.spelling,
        space_prefix=model.space_prefix,
        markers=markers,
        literals=frozenset(literals.values()),
        named=named,
        end_tokens=frozenset(token for token in (*declared_ends, *ends.values()) if token is not None),
        frame=_frame(fields, model, named),
        templates=fields.templates(),
        suppressed=tuple(token for token in suppressed if 0 <= token < size),
        cuts=model.cuts,
    )


def _reader(kind: str, name: str) -> tuple[Callable[[_Parts], _Model], dict[str, int]]:
    """How to build a kind of model, and the ids that it has by default."""
    readers: dict[str, tuple[Callable[[_Parts], _Model], dict[str, int]]] = {
        "gpt2": (_bpe, {}),
        "whitespace": (_bpe, {}),
        "gemma4": (partial(_bpe, scheme_name="gemma4"), {}),
        "llama": (_sentencepiece, {"unk_token": 0, "bos_token": 1, "eos_token": 2}),
        "t5": (_unigram, {"pad_token": 0, "eos_token": 1, "unk_token": 2}),
        "bert": (_wordpiece, {"pad_token": 0, "unk_token": 100, "bos_token": 101, "sep_token": 102}),
    }
    if kind not in readers:
        raise UnsupportedError(f"{name} has a tokenizer of kind {kind!r}; plait knows {', '.join(readers)}")
    return readers[kind]


def _added_tokens(fields: Fields, kinds: NDArray[np.integer]) -> tuple[dict[str, Marker], dict[str, int]]:
    """The control markers, and the tokens that are matched whole but are ordinary text."""

    def of_kind(*wanted: Kind) -> dict[str, int]:
        ids = np.flatnonzero(np.logical_or.reduce([kinds == kind for kind in wanted])).tolist()
        return {fields.tokens[token]: token for token in ids if fields.tokens[token]}

    controls, literals = of_kind(Kind.CONTROL, Kind.UNKNOWN), of_kind(Kind.USER_DEFINED)
    # GGUF has no key for this: Phi-3's added tokens swallow the white space after them. Its name is the only sign.
    if re.search("phi-?3", str(fields.metadata.get("general.name")), re.IGNORECASE):
        plain = ("<unk>", "<s>", "<|endoftext|>")
        return {text: Marker(token, rstrip=text not in plain) for text, token in (controls | literals).items()}, {}
    return {text: Marker(token) for text, token in controls.items()}, literals


def _frame(fields: Fields, model: _Model, named: Mapping[str, int]) -> Frame:
    def wanted(role: str, key: str, default: bool) -> tuple[int, ...]:
        return (named[role],) if role in named and fields.get(key, default) else ()

    if model.spelling is Spelling.WORDPIECE:
        first, last = named.get("cls_token", named.get("bos_token")), named.get("sep_token")
        if first is None or last is None:
            raise fields.damaged("bos_token_id", "or seperator_token_id is missing")
        return Frame((first,), (last,), (last,), second_type=1)
    before = wanted("bos_token", "add_bos_token", model.add_bos)
    after = wanted("eos_token", "add_eos_token", model.add_eos)
    # ModernBERT's files ask for both, but its EOS is its separator, and a pair has it once.
    once = bool(after) and fields.get("pre", "") == "modern-bert"
    return Frame(before, after if once else after + wanted("sep_token", "add_sep_token", bool(after)), after)


def _bpe(parts: _Parts, scheme_name: str | None = None) -> _Model:
    fields = parts.fields
    scheme_name = scheme_name or fields.get("pre", "") or "default"
    if scheme_name not in SCHEMES:
        raise UnsupportedError(f"{fields.name} uses the pre-tokenizer {scheme_name!r}, which plait does not know")
    scheme = SCHEMES[scheme_name]
    merges = fields.strings("merges")
    if not all(map(contains, merges, repeat(" "))):
        raise fields.damaged("merges", "has an entry that is not a pair")

    steps: list[normalizers.Normalizer] = [normalizers.NFC()] if fields.get("normalizer.nfc", False) else []
    if scheme.lowercase or (scheme.drops_blanks and fields.get("normalizer.lowercase", False)):
        steps.append(normalizers.Lowercase())
    steps += [normalizers.Replace(Regex(pattern), content) for pattern, content in scheme.replacements]
    if scheme.text in ("spaces", "words"):
        steps.append(normalizers.Replace(" ", SPACE))
    space_prefix = fields.get("metaspace.prepend_scheme", "never") == "first"
    prefix = [pre_tokenizers.Metaspace(SPACE, "first", split=False)] if space_prefix else []
    pre_tokenizer = pre_tokenizers.Sequence([*prefix, scheme.pre_tokenizer()])
    is_bytes = scheme.text == "bytes"
    bpe = Bpe(
        parts.tokens,
        listed_merges(merges),
        parts.literals,
        normalizers.Sequence(steps),
        pre_tokenizer,
        pre_tokenizers.Sequence([*prefix, replace(scheme, patterns=()).pre_tokenizer()]),
        byte_fallback=not is_bytes,
        whole_words=scheme.whole_words,
        unknown=None if is_bytes else parts.unknown_text(),
    )
    spelling = Spelling.BYTE_LEVEL if is_bytes else Spelling.SENTENCEPIECE
    cuts: Callable[[], Cuts | None] | None = None
    if is_bytes and not (space_prefix or scheme.replacements):
        cuts = partial(between_words, pre_tokenizer, parts.literals)
    elif scheme.text == "spaces" and len(steps) == 1:
        cuts = partial(between_tokens, parts.tokens, parts.literals, space_prefix=space_prefix)
    return _Model(bpe.whole, bpe.for_text, spelling, parts.tokens, space_prefix, scheme.add_bos, cuts=cuts)


def _sentencepiece(parts: _Parts) -> _Model:
    space_prefix = parts.fields.get("add_space_prefix", True)
    prepend = [normalizers.Prepend(SPACE)] if space_prefix else []
    bpe = Bpe(
        parts.tokens,
        scored_merges(parts.scores()),
        parts.literals,
        normalizers.Sequence([*prepend, normalizers.Replace(" ", SPACE)]),
        pre_tokenizer=pre_tokenizers.Sequence([]),
        speller=pre_tokenizers.Sequence([]),
        byte_fallback=True,
        unknown=parts.unknown_text(),
    )
    cuts = partial(between_tokens, parts.tokens, parts.literals, space_prefix=space_prefix)
    return _Model(bpe.whole, bpe.for_text, Spelling.SENTENCEPIECE, parts.tokens, space_prefix, add_bos=True, cuts=cuts)


def _unigram(parts: _Parts) -> _Model:
    fields, scores = parts.fields, parts.scores()
    steps: list[normalizers.Normalizer] = []
    if charsmap := fields.charsmap():
        steps.append(normalizers.Precompiled(charsmap))
    if fields.get("remove_extra_whitespaces", False):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    space_prefix = fields.get("add_space_prefix", False)
    pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "always" if space_prefix else "never")

    def backend() -> Tokenizer:
        model = models.Unigram(list(zip(parts.tokens, scores, strict=True)), parts.unknown, False)
        return assemble(model, normalizers.Sequence(steps), pre_tokenizer, list(parts.literals))

    return _Model(backend, None, Spelling.SENTENCEPIECE, parts.tokens, space_prefix, add_eos=True)


def _wordpiece(parts: _Parts) -> _Model:
    # GGUF marks the pieces that start a word, where WordPiece marks those that continue one.
    whole = parts.added.keys() | parts.literals.keys()
    tokens = [
        text if text in whole or (text[:1], text[-1:]) == ("[", "]") else text[1:] if text[:1] == SPACE else "##" + text
        for text in parts.tokens
    ]
    if parts.unknown is None:
        raise parts.fields.damaged("unknown_token_id", "is missing")
    unknown = tokens[parts.unknown]
    lowercase = parts.fields.get("normalizer.lowercase", True)
    strip_accents = parts.fields.get("normalizer.strip_accents", lowercase)

    def backend() -> Tokenizer:
        model = models.WordPiece({text: token for token, text in enumerate(tokens)}, unk_token=unknown)
        normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
        return assemble(model, normalizer, pre_tokenizers.BertPreTokenizer(), list(parts.literals))

    return _Model(backend, None, Spelling.WORDPIECE, tokens, space_prefix=True)
