"""Carrying the places of a picture's rows through text and its tokenizing."""

import re
from collections.abc import Iterable, Sequence

from plait.text.masking import new_stamp
from plait.text.tokenizer import Tokenizer

# In a list of token ids, a row of a picture.
IMAGE_ROW = -1

# What a picture becomes: text, which may hold control markers, and runs of so many rows.
Layout = Sequence[str | int]


class Rows:
    """Writes runs of rows as digits that no user can know."""

    def __init__(self) -> None:
        self._stamp = new_stamp()
        self._run = re.compile(self._stamp + r"(\d{9})")

    def write(self, layout: Layout) -> str:
        return "".join(piece if isinstance(piece, str) else f"{self._stamp}{piece:09d}" for piece in layout)

    def show(self, text: str, placeholder: str) -> str:
        """The text as transformers' processors write it, with the placeholder for each row."""
        return self._run.sub(lambda run: placeholder * int(run[1]), text)

    def encode(self, tokenizer: Tokenizer, parts: Iterable[str | int]) -> list[int]:
        """As `Tokenizer.encode_parts`. Rows part the text round them as a control token would."""
        cut: list[str | int] = []
        for part in parts:
            if isinstance(part, str):
                for number, piece in enumerate(self._run.split(part)):
                    cut += [IMAGE_ROW] * int(piece) if number % 2 else [piece]
            else:
                cut.append(part)
        return tokenizer.encode_parts(cut)
