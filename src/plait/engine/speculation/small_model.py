"""A small model with the same vocabulary, run ahead of the large one."""

from bisect import bisect_left
from collections.abc import Generator, Sequence

from plait.batch import Batch
from plait.engine.speculation.drafter import Draft
from plait.engine.speculation.transcript import BLANK, Transcribing
from plait.errors import NoRoomError
from plait.runtime.context import Context

# A long prompt may have a short answer. So it is read only once the answer has a token for every so many of its rows.
ROWS_PER_TOKEN = 16
FREE_ROWS = 64
# Tokenizers number their tokens from the commonest, so a larger head is cut to this many rows,
HEAD_ROWS = 65536
# unless more than this share of the latest tokens are outside it, as in a language that the tokenizer met late.
MOST_MISSED = 0.02
LATEST = 128


class SmallModel(Transcribing):
    """It reads rows only when it is asked to draft, and passes over those that are not tokens."""

    longest = 64

    def __init__(self, context: Context, vocab_size: int) -> None:
        """`vocab_size` is the large model's."""
        super().__init__()
        self._context = context
        own = context.description.vocab_size
        self._whole_head = min(own, vocab_size)
        self._short_head = min(self._whole_head, HEAD_ROWS)
        self._unknown = dict.fromkeys([ord(BLANK), *range(own, vocab_size)])
        self._limit = min(context.size, context.description.max_position or context.description.context_length)
        self._held: dict[int, str] = {}  # what its memory has for each sequence, the last guesses included
        self._waiting: dict[int, int] = {}  # the row at which each sequence was first declined

    def copy(self, source: int, target: int, end: int) -> None:
        super().copy(source, target, end)
        held = self._held.get(source, "")
        rows = self._context.cut_point(source, min(len(held), end))
        self._context.copy(source, target, rows)
        self._held[target] = held[:rows]

    def remove(self, seq: int) -> None:
        super().remove(seq)
        self._waiting.pop(seq, None)
        self._forget(seq)

    def close(self) -> None:
        self._context.close()

    def draft(self, drafts: Sequence[Draft]) -> Generator[None, None, None]:
        unread = {draft: rows for draft in drafts if (rows := self._unread(draft))}
        head, first = self._head_rows(drafts), True
        while unread:
            batch = Batch()
            for draft, rows in unread.items():
                tokens = list(map(ord, rows))
                # A recurrent model goes back to here, and reads the accepted guesses again.
                batch.add(tokens, seq=draft.seq, snapshots=[len(rows)] if first and self._context.snapshots else None)
            try:
                logits = self._context.decode(batch, head_rows=head).logits
            except NoRoomError:
                for seq in self._held.keys() - {draft.seq for draft in unread}:
                    self._forget(seq)
                return
            assert logits is not None
            for (draft, rows), row in zip(unread.items(), logits, strict=True):
                self._held[draft.seq] += rows
                draft.choose(row)
            yield
            unread, first = {draft: chr(draft.tokens[-1]) for draft in unread if draft.open}, False

    def _unread(self, draft: Draft) -> str:
        """Drop wrong guesses from its memory, and give what it must read to guess again. Nothing declines."""
        seq, text = draft.seq, self.text(draft).replace(BLANK, "")
        if len(self._unknown) > 1:
            text = text.translate(self._unknown)
        held = self._held.get(seq, "")
        rows = _common(held, text[:-1])
        if rows < len(held):
            rows = self._context.cut_point(seq, rows)
            self._context.remove(seq, rows)
        self._held[seq] = held[:rows]
        waited = draft.stored - self._waiting.setdefault(seq, draft.stored)
        if len(text) - rows > FREE_ROWS + waited * ROWS_PER_TOKEN or len(text) + draft.most > self._limit:
            return ""
        return text[rows:]

    def _head_rows(self, drafts: Sequence[Draft]) -> int:
        if self._short_head == self._whole_head:
            return self._whole_head
        latest = "".join(self.text(draft)[-LATEST:] for draft in drafts).replace(BLANK, "")
        missed = sum(map(chr(self._short_head).__le__, latest))
        return self._whole_head if missed > MOST_MISSED * len(latest) else self._short_head

    def _forget(self, seq: int) -> None:
        if self._held.pop(seq, ""):
            self._context.remove(seq)


def _common(one: str, other: str) -> int:
    """The length of the start that they share."""
    return bisect_left(range(1, len(one) + 1), True, key=lambda length: not other.startswith(one[:length]))
