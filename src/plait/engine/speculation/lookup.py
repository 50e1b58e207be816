"""N-gram lookup: guess that the text goes on as it did where its ending last appeared."""

from collections.abc import Generator, Sequence

from plait.engine.speculation.drafter import Draft
from plait.engine.speculation.transcript import BLANK, Transcribing

# A longer match than this says no more.
LONGEST_MATCH = 48
# A match this long shows that a passage is being copied. After an edit the copying resumes within NEAR rows,
COPYING = 8
NEAR = 16
# so a match there counts as this much longer.
NEAR_BONUS = 3


class Lookup(Transcribing):
    longest = 64

    def __init__(self) -> None:
        super().__init__()
        self._cursors: dict[int, int] = {}  # by sequence, the row that it was last copying from

    def remove(self, seq: int) -> None:
        super().remove(seq)
        self._cursors.pop(seq, None)

    def draft(self, drafts: Sequence[Draft]) -> Generator[None, None, None]:
        for draft in drafts:
            text = self.text(draft)
            row, length = self._source(draft.seq, text)
            if not length:
                continue
            count = min(draft.most, 2 * length - 1)
            # A passage that runs into the text's end is a loop.
            passage = text[row : row + count]
            for matched, guess in enumerate((passage * count)[:count].partition(BLANK)[0], length):
                draft.add(ord(guess), matched / (matched + 3))
        yield

    def _source(self, seq: int, text: str) -> tuple[int, int]:
        """The row to copy from, and the length of the match that vouches for it."""
        row, length = longest_match(text, 0, len(text) - 1)
        cursor = self._cursors.get(seq)
        if cursor is not None and length < LONGEST_MATCH:
            near, matched = longest_match(text, max(cursor - COPYING, 0), min(cursor + NEAR, len(text) - 1))
            if near > cursor and matched + NEAR_BONUS >= length:
                row = text.find(text[-matched:], max(cursor + 1 - matched, 0)) + matched
                length = matched + NEAR_BONUS
        if length >= COPYING:
            self._cursors[seq] = row
        return row, length


def longest_match(text: str, start: int, stop: int) -> tuple[int, int]:
    """The end and the length of the longest ending of `text` that is in `text[start:stop]`; of equals, the last."""
    end = length = 0
    while length < min(LONGEST_MATCH, stop) and (found := text.rfind(text[-length - 1 :], start, stop)) >= 0:
        end = stop = found + length + 1
        length += 1
        while length < min(LONGEST_MATCH, end) and text[end - length - 1] == text[-length - 1]:
            length += 1
    return end, length
