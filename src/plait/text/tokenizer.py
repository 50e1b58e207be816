"""Text to token ids and back."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Self

import numpy as np

from plait.errors import InputError
from plait.text.decoding import Speller, StreamDecoder, id_array, piece_bytes
from plait.text.encoding import Encoder
from plait.text.from_folder import read_folder
from plait.text.from_gguf import read_metadata
from plait.text.markers import MarkerFinder
from plait.text.vocabulary import Spelling, Vocabulary


class Tokenizer:
    """A model's tokenizer. It is safe to use from many threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.size = vocabulary.size
        self.bos = vocabulary.named.get("bos_token")
        self.eos = vocabulary.named.get("eos_token")
        self.end_tokens = vocabulary.end_tokens
        self.frame = vocabulary.frame
        self.template = vocabulary.templates.get("default")
        self._controls = {marker.id: text for text, marker in vocabulary.markers.items()}
        self._finder = MarkerFinder(vocabulary.markers)
        self._encoder = Encoder(vocabulary)
        # A token's raw bytes, which need not be whole characters. An id that only pads the model has none.
        self.spell: Callable[[int], bytes] = partial(_spell, vocabulary, self._controls)
        self.token_bytes: Callable[[int], bytes] = cache(self.spell)

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, object], name: str = "the GGUF file") -> Self:
        """From a GGUF file's metadata. Errors call the file `name`."""
        return cls(read_metadata(metadata, name))

    @classmethod
    def from_folder(cls, path: str | os.PathLike[str]) -> Self:
        """From a Hugging Face folder's tokenizer.json and the settings beside it."""
        return cls(read_folder(Path(path)))

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """`add_special` adds the model's frame, such as BOS; `parse_special` reads control markers as tokens."""
        ids = self.encode_parts(self.split(text) if parse_special else [_checked(text)])
        return [*self.opened(ids), *self.frame.after] if add_special else ids

    def opened(self, ids: list[int]) -> list[int]:
        """With the model's BOS or the like in front. A text that spells out its own does not get a second."""
        before = list(self.frame.before)
        return ids if ids[: len(before)] == before else before + ids

    def encode_pair(self, first: str, second: str, *, parse_special: bool = False) -> tuple[list[int], list[int]]:
        """The ids of two texts framed as one input, such as a reranker's query and document, and their token types."""
        left, right = (self.encode(text, add_special=False, parse_special=parse_special) for text in (first, second))
        head = [*self.frame.before, *left, *self.frame.between]
        tail = [*right, *self.frame.after]
        return head + tail, [0] * len(head) + [self.frame.second_type] * len(tail)

    def split(self, text: str) -> list[str | int]:
        """Runs of plain text, with the id of a control marker between each two."""
        return self._finder.split(_checked(text))

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        """The ids of what `split` gives. Nothing in the runs of text becomes a control token."""
        return self._encoder.encode(parts)

    def decoder(self, *, continuing: bool = True, special: bool = False, shown: Collection[int] = ()) -> StreamDecoder:
        """A streaming decoder. `continuing` keeps the first word's space. `special` shows all markers, `shown` some."""
        drop_space = self.vocabulary.space_prefix and not continuing
        hidden = self._controls.keys() - shown if shown else self._controls
        return StreamDecoder(self.token_bytes, () if special else hidden, drop_space=drop_space)

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """The text that `encode` would turn into these ids: the frame is left out, other markers only on request."""
        given = ids if isinstance(ids, list) else list(ids)
        if (tokens := id_array(given, self.size)) is None:
            tokens = np.array([self._checked_id(token) for token in given], np.intp)
        before, after = list(self.frame.before), list(self.frame.after)
        if tokens[: len(before)].tolist() == before:
            tokens = tokens[len(before) :]
        if after and tokens[-len(after) :].tolist() == after:
            tokens = tokens[: -len(after)]
        if not special:
            tokens = tokens[~np.isin(tokens, list(self._controls))]
        data = self._speller(tokens)
        if self.vocabulary.space_prefix and self._speller(tokens[:1]).startswith(b" "):
            data = data[1:]
        return data.decode(errors="replace")

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self.spell, self.size)

    def _checked_id(self, token: object) -> int:
        if not isinstance(token, Integral) or not 0 <= int(token) < self.size:
            raise InputError(f"{token!r} is not a token: the vocabulary has ids 0 to {self.size - 1}")
        return int(token)


def _spell(vocabulary: Vocabulary, controls: Mapping[int, str], token: int) -> bytes:
    if token in controls:
        return controls[token].encode()
    piece = vocabulary.piece(token) if 0 <= token < vocabulary.size else None
    if piece is None:
        return b""
    if token in vocabulary.literals and vocabulary.spelling is Spelling.BYTE_LEVEL:
        return piece.encode()
    return piece_bytes(piece, vocabulary.spelling)


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"the text to tokenize must be a string, not {type(text).__name__}")
    return text
