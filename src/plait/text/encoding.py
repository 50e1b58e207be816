"""Running the `tokenizers` library so that only the caller, never the text, makes control tokens."""

import threading
from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import tokenizers

from plait.errors import InputError
from plait.text.cuts import Cuts
from plait.text.vocabulary import Vocabulary

# From this many characters on, a text is cut into words, and only those that have not been seen are encoded.
_CUT_TEXT = 256
# The most characters of words whose ids are kept.
_REMEMBERED = 2**20
# From this many characters on, the library works on all cores, and lets other threads run.
_LONG_TEXT = 10_000
# A backend for one text takes time for each character, and as much again as this share of the vocabulary's size
# in characters. Once they have cost about what the whole one does, that is built.
_SCAN_SHARE, _WHOLE_SHARE = 1 / 8, 2
# Takes the space that some vocabularies put before a text, so that the word after it gets no second one.
_LEAD = "a"


class Encoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        unknown = vocabulary.named.get("unk_token")
        self._controls = {marker.id: text for text, marker in vocabulary.markers.items() if marker.id != unknown}
        self._lock = threading.Lock()
        self._spent = 0.0
        self._whole: tokenizers.Tokenizer | None = None
        self._words: dict[str, tuple[int, ...]] = {}  # the ids of each, when it follows a cut
        self._remembered = 0

    def encode(self, parts: Sequence[str | int]) -> list[int]:
        """The ids of runs of plain text and the control tokens between them."""
        # The library gets the text in one piece, as some tokenizers put a space before its first run only.
        text = "".join(part if isinstance(part, str) else self._vocabulary.placeholder for part in parts)
        if not text.isascii():
            # Joins surrogate pairs and turns lone halves, which UTF-8 cannot hold, into U+FFFD.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        first, *words = self._cuts.split(text) if len(text) >= _CUT_TEXT and self._cuts else [text]
        known = self._words
        found = {word: known.get(word, ()) for word in set(words)}
        new = [word for word, ids in found.items() if not ids]
        lead = _LEAD if new and self._vocabulary.space_prefix else ""
        texts = [first, lead, *(lead + word for word in new)]
        backend = self._backend(texts)
        ids, lead_ids, *new_ids = self._without_controls(backend, _run(backend, texts))
        learned = {word: tuple(ids[len(lead_ids) :]) for word, ids in zip(new, new_ids, strict=True)}
        self._remember(learned)
        ids += chain.from_iterable(map((found | learned).__getitem__, words))
        if controls := [part for part in parts if not isinstance(part, str)]:
            placeholder, pending = backend.token_to_id(self._vocabulary.placeholder), iter(controls)
            ids = [next(pending) if token == placeholder else token for token in ids]
        return ids

    @cached_property
    def _cuts(self) -> Cuts | None:
        cuts = self._vocabulary.cuts() if self._vocabulary.cuts else None
        lead_joins = cuts and self._vocabulary.space_prefix and len(cuts.split(_LEAD + " ")) == 1
        return None if lead_joins else cuts

    def _remember(self, words: dict[str, tuple[int, ...]]) -> None:
        if (size := sum(map(len, words))) > _REMEMBERED:
            return
        with self._lock:
            if self._remembered + size > _REMEMBERED:
                self._words, self._remembered = {}, 0
            self._words.update(words)
            self._remembered += size

    def _backend(self, texts: Sequence[str]) -> tokenizers.Tokenizer:
        with self._lock:
            if self._whole is None:
                self._spent += _SCAN_SHARE + sum(map(len, texts)) / self._vocabulary.size
                if self._vocabulary.backend_for and self._spent < _WHOLE_SHARE:
                    return self._vocabulary.backend_for(self._vocabulary.placeholder.join(texts))
                self._whole = self._vocabulary.backend()
            return self._whole

    def _without_controls(self, backend: tokenizers.Tokenizer, texts: list[list[int]]) -> list[list[int]]:
        if self._controls.keys().isdisjoint(chain.from_iterable(texts)):
            return texts
        return [[plain for token in ids for plain in self._as_text(backend, token)] for ids in texts]

    def _as_text(self, backend: tokenizers.Tokenizer, token: int) -> list[int]:
        """Spells out a control token that the model matched like any other piece, as Unigram does."""
        if token not in self._controls:
            return [token]
        return [piece.id for character in self._controls[token] for piece in backend.model.tokenize(character)]


def _run(backend: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    try:
        if sum(map(len, texts)) < _LONG_TEXT:
            return [backend.encode(text, add_special_tokens=False).ids if text else [] for text in texts]
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"the model's vocabulary cannot spell this text: {error}") from None
