"""Tokens back to bytes, and bytes to whole characters."""

import codecs
import re
from collections.abc import Callable, Container, Iterable
from itertools import filterfalse, islice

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

    def push_all(self, tokens: Iterable[int]) -> str:
        """What `push` gives for each, joined."""
        shown = filterfalse(self._hidden.__contains__, tokens)
        first = "".join(map(self.push, islice(shown, 1)))
        return first + self._utf8.decode(b"".join(map(self._token_bytes, shown)))

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)
