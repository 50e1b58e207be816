"""Running the `tokenizers` library so that only the caller, never the text, makes control tokens."""

import threading
from collections.abc import Sequence

import tokenizers

from plait.errors import InputError
from plait.text.vocabulary import Vocabulary

# From this many characters on, a text gets the whole vocabulary, and other threads run while it is encoded.
_LONG_TEXT = 10_000
# A backend for one text costs about a tenth of the whole one, so this many come before the whole one is built.
_FIRST_TEXTS = 8


class Encoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        unknown = vocabulary.named.get("unk_token")
        self._controls = {marker.id: text for text, marker in vocabulary.markers.items() if marker.id != unknown}
        self._lock = threading.Lock()
        self._texts = 0
        self._whole: tokenizers.Tokenizer | None = None

    def encode(self, parts: Sequence[str | int]) -> list[int]:
        """The ids of runs of plain text and the control tokens between them."""
        # The library gets the text in one piece, as some tokenizers put a space before its first run only.
        text = "".join(part if isinstance(part, str) else self._vocabulary.placeholder for part in parts)
        if not text.isascii():
            # Joins surrogate pairs and turns lone halves, which UTF-8 cannot hold, into U+FFFD.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        backend = self._backend(text)
        ids = _run(backend, text)
        if not self._controls.keys().isdisjoint(ids):
            ids = [plain for token in ids for plain in self._as_text(backend, token)]
        if controls := [part for part in parts if not isinstance(part, str)]:
            placeholder, pending = backend.token_to_id(self._vocabulary.placeholder), iter(controls)
            ids = [next(pending) if token == placeholder else token for token in ids]
        return ids

    def _backend(self, text: str) -> tokenizers.Tokenizer:
        with self._lock:
            if self._whole is None:
                self._texts += 1
                if self._vocabulary.backend_for and self._texts <= _FIRST_TEXTS and len(text) < _LONG_TEXT:
                    return self._vocabulary.backend_for(text)
                self._whole = self._vocabulary.backend()
            return self._whole

    def _as_text(self, backend: tokenizers.Tokenizer, token: int) -> list[int]:
        """Spells out a control token that the model matched like any other piece, as Unigram does."""
        if token not in self._controls:
            return [token]
        return [piece.id for character in self._controls[token] for piece in backend.model.tokenize(character)]


def _run(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    try:
        if len(text) < _LONG_TEXT:
            return list(backend.encode(text, add_special_tokens=False).ids)
        return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"the model's vocabulary cannot spell this text: {error}") from None
