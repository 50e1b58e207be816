"""All of a context's sequences, changed by drafts that are committed whole or not at all."""

from collections.abc import Mapping, Sequence

import numpy as np

from plait.errors import NoRoomError
from plait.graph.state import PAGE
from plait.memory.history import EMPTY, History, Marks, pages_for
from plait.memory.pool import Pool


def spare_pages(size: int, sequences: int) -> int:
    """The pages, beyond those that `size` rows fill, with which those rows fit however they are spread.

    Each sequence may end in a partial page, and until a commit each pair may also pin a shared page that both left.
    """
    return min(sequences, size) + min(sequences // 2, size)


class Draft:
    """Sequences and their pages, part way through a change. It never hands out a row that is in use outside it."""

    def __init__(self, histories: dict[int, History], pool: Pool, rows: int | None = None) -> None:
        self.histories = histories
        self.pool = pool
        self._rows = rows
        # For each page that a sequence has left, how many of its rows that sequence needs if the draft is dropped.
        self._pinned: dict[int, int] = {}

    @property
    def rows(self) -> int:
        """The rows stored. Those in a shared page count once."""
        if self._rows is None:
            tails: dict[int, list[int]] = {}
            for history in self.histories.values():
                if tail := history.length % PAGE:
                    tails.setdefault(history.pages[-1], []).append(tail)
            # A page is full if any of its holders goes on past it.
            unused = sum(PAGE - max(ends) for page, ends in tails.items() if self.pool.holders[page] == len(ends))
            self._rows = self.pool.held * PAGE - unused
        return self._rows

    def branch(self) -> "Draft":
        return Draft(self.histories.copy(), self.pool, self._rows)

    def extend(self, seqs: Sequence[int], rows: int, marks: Marks | None) -> tuple[History, tuple[int, int] | None]:
        """Append rows to sequences that have one history.

        Returns their new history and, if they had to leave a shared page, the (source, target) pages to copy before
        the rows are written.
        """
        before = self.histories.get(seqs[0], EMPTY)
        length, pages, copy = before.length, before.pages, None
        if tail := length % PAGE:
            last = pages[-1]
            if self.pool.holders.item(last) > len(seqs) or self._pinned.get(last, 0) > tail:
                self._pinned[last] = max(tail, self._pinned.get(last, 0))
                self.pool.release(pages[-1:], len(seqs))
                pages = pages[:-1] + self.pool.allocate(1, len(seqs))
                copy, self._rows = (last, pages[-1]), None
        length += rows
        if length > len(pages) * PAGE:
            pages = pages + self.pool.allocate(pages_for(length) - len(pages), len(seqs))
        if self._rows is not None:
            self._rows += rows
        history = History(length, pages, before.marks if marks is None else np.concatenate([before.marks, marks]))
        for seq in seqs:
            self.histories[seq] = history
        return history, copy

    def cut(self, seq: int, rows: int) -> None:
        """Keep at most a sequence's first `rows` rows."""
        before = self.histories.get(seq, EMPTY)
        if rows < before.length:
            after = before.prefix(rows)
            self.pool.release(before.pages[len(after.pages) :])
            self._set(seq, after)

    def assign(self, seq: int, history: History) -> None:
        """Make a sequence share the pages of `history`, in place of its own."""
        self.pool.share(history.pages)
        self.pool.release(self.histories.get(seq, EMPTY).pages)
        self._set(seq, history)

    def _set(self, seq: int, history: History) -> None:
        self.histories[seq], self._rows = history, None
        if not history.length:
            del self.histories[seq]


class Ledger:
    """The committed sequences: at most `size` rows, in `pages` pages. It is not thread-safe, except for `history`.

    The histories are the truth, and the pool follows from them. A draft takes the pool away and a commit brings it
    back; otherwise it is counted afresh. So nothing has to be undone, wherever an error or an interrupt strikes.
    """

    def __init__(self, size: int, pages: int) -> None:
        self.size = size
        self.pages = pages
        self._histories: dict[int, History] = {}
        self._committed: Draft | None = None

    def history(self, seq: int) -> History:
        return self._histories.get(seq, EMPTY)

    @property
    def pool(self) -> Pool:
        return self._settled().pool

    @property
    def room(self) -> int:
        return self.size - self._settled().rows

    def fits(self, new_rows: Mapping[int, int]) -> bool:
        """Whether each sequence can surely take that many more rows, all at once."""
        pool, rows, pages = self.pool, 0, 0
        for seq, count in new_rows.items():
            history = self.history(seq)
            tail = history.length % PAGE
            copies = count > 0 and tail > 0 and pool.holders.item(history.pages[-1]) > 1
            rows += count + tail * copies
            pages += pages_for(history.length + count) - len(history.pages) + copies
        return rows <= self.room and pages <= pool.free

    def draft(self) -> Draft:
        """Start a change. Any other use of the ledger before `commit`, except `history`, abandons it."""
        draft = self._settled().branch()
        self._committed = None
        return draft

    def check(self, draft: Draft) -> None:
        if draft.rows > self.size:
            raise NoRoomError(f"no room in memory: {draft.rows} rows are more than the context's {self.size}")

    def commit(self, draft: Draft) -> None:
        draft.pool.recycle()
        self._histories = draft.histories
        self._committed = draft

    def _settled(self) -> Draft:
        if self._committed is None:
            tables = (history.pages for history in self._histories.values())
            self._committed = Draft(self._histories, Pool(self.pages, tables))
        return self._committed
