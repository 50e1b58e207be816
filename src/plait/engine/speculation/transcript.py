"""A base for drafters that need only each sequence's tokens."""

import sys
from collections.abc import Sequence

from plait.engine.speculation.drafter import Draft, Drafter

# Stands for a row that is no token.
BLANK = chr(sys.maxunicode)


class Transcribing(Drafter):
    """A row is one character, whose code is its token, so that searching and comparing run at the speed of `str`."""

    def __init__(self) -> None:
        self._texts: dict[int, str] = {}

    def follow(self, seq: int, tokens: Sequence[int | None]) -> None:
        added = [BLANK if token is None else chr(token) for token in tokens]
        self._texts[seq] = self._texts.get(seq, "") + "".join(added)

    def copy(self, source: int, target: int, end: int) -> None:
        self._texts[target] = self._texts.get(source, "")[:end]

    def remove(self, seq: int) -> None:
        self._texts.pop(seq, None)

    def text(self, draft: Draft) -> str:
        return self._texts.get(draft.seq, "") + chr(draft.token)
