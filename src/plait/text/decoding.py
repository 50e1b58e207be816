"""Tokens back to bytes, and bytes to whole characters."""

import codecs
import re
import struct
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.text.vocabulary import SPACE, Spelling

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies write a printable Latin-1 byte as itself, and number the others from U+0100.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_LATIN_1 = (*range(0x100), *_UNPRINTABLE)


def piece_bytes(piece: str, spelling: Spelling) -> bytes:
    """The bytes that an entry of the vocabulary stands for."""
    if spelling is Spelling.WORDPIECE:
        return (piece[2:] if piece.startswith("##") else " " + piece).encode()
    if spelling is Spelling.SENTENCEPIECE:
        byte = piece[:1] == "<" and BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE, " ").encode()
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # an added token that its file calls normal
        return piece.encode()


def id_array(ids: Sequence[Any], size: int) -> NDArray[np.intp] | None:
    """None unless all are integers, and no bools, from 0 to `size - 1`. This is far quicker than a check of each."""
    try:
        tokens = np.frombuffer(struct.Struct(f"{len(ids)}N").pack(*ids), np.uintp)
    except (struct.error, TypeError, OverflowError):
        return None
    if tokens.max(initial=0) >= size or bool in {type(ids[at]) for at in (tokens < 2).nonzero()[0].tolist()}:
        return None
    return tokens.view(np.intp)


class Speller:
    """Joins the bytes of many tokens. It spells each token once, when first asked for it."""

    def __init__(self, spell: Callable[[int], bytes], size: int) -> None:
        self._spell = spell
        # Held as Latin-1, since strings join several times quicker than bytes.
        self._texts = np.empty(size, object)
        self._missing = np.ones(size, np.bool_)

    def __call__(self, tokens: NDArray[np.intp]) -> bytes:
        if new := list(set(tokens[self._missing[tokens]].tolist())):
            self._texts[new] = np.array([self._spell(token).decode("latin-1") for token in new], object)
            self._missing[new] = False
        return "".join(self._texts.take(tokens).tolist()).encode("latin-1")


class StreamDecoder:
    """Turns tokens into text one at a time, holding back a character until all its bytes have come."""

    def __init__(self, token_bytes: Callable[[int], bytes], hidden: Container[int], *, drop_space: bool) -> None:
        self._token_bytes = token_bytes
        self._hidden = hidden
        self._drop_space = drop_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        """The characters that this token completes. A byte that can be part of none gives U+FFFD."""
        if token in self._hidden:
            return ""
        data = self._token_bytes(token)
        if self._drop_space:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)
