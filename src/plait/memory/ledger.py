"""All of a context's sequences, changed by drafts that are committed whole or not at all."""

from collections.abc import Mapping, Sequence

import numpy as np

from plait.errors import NoRoomError
from plait.graph.state import PAGE
from plait.memory.history import EMPTY, History, Marks, Switches
from plait.memory.keeper import Allowance, Keeper, Places, Stride
from plait.memory.pool import Pool
from plait.memory.trail import Ranges, pages_for


def spare_pages(size: int, sequences: int) -> int:
    """The pages, beyond those that `size` rows fill, with which those rows fit however they are spread.

    Each sequence may end in a partial page, and until a commit each pair may also pin a shared page that both left.
    """
    return min(sequences, size) + min(sequences // 2, size)


class Draft:
    """Sequences and their pages, part way through a change. It never hands out a row that is in use outside it."""

    def __init__(
        self, histories: dict[int, History], pool: Pool, keeper: Keeper | None, rows: int | None = None
    ) -> None:
        self.histories = histories
        self.pool = pool
        self.keeper = keeper
        self._rows = self.rows_before = rows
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

    @property
    def forked(self) -> bool:
        """Whether a sequence has left a shared page."""
        return bool(self._pinned)

    def branch(self) -> "Draft":
        return Draft(self.histories.copy(), self.pool, self.keeper, self._rows)

    def extend(
        self, seqs: Sequence[int], rows: int, marks: Marks | None, switches: Switches = ()
    ) -> tuple[History, tuple[int, int] | None]:
        """Append rows to sequences that have one history.

        Returns their new history and, if they had to leave a shared page, the (source, target) pages to copy before
        the rows are written. Their trails stay behind, until `advance` is given the same rows.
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
        marks = before.marks if marks is None else np.concatenate([before.marks, marks])
        switches = before.switches + switches
        for seq in seqs:
            # Sequences with the same rows may have different snapshots.
            trail = self.histories.get(seq, EMPTY).trail
            self.histories[seq] = history = History(length, pages, marks, trail, switches)
        return history, copy

    def advance(self, stride: Stride) -> Places:
        assert self.keeper is not None
        trails, places = self.keeper.advance([self.histories[seq].trail for seq in stride.seqs], stride)
        for seq, trail in zip(stride.seqs, trails, strict=True):
            self.histories[seq] = self.histories[seq].with_trail(trail)
        return places

    def restore(
        self, seq: int, rows: int, marks: Marks, ranges: Ranges, snapshots: Sequence[int], switches: Switches = ()
    ) -> History:
        """Give an empty sequence room for a saved one. If it must, it takes pages that the draft has let go of."""
        if pages_for(rows) > self.pool.free:
            self.pool.recycle()
        history, _ = self.extend((seq,), rows, marks, switches)
        if self.keeper:
            self.histories[seq] = history = history.with_trail(self.keeper.restore(rows, ranges, snapshots))
        return history

    def cut(self, seq: int, rows: int) -> None:
        """Keep at most a sequence's first `rows` rows."""
        before = self.histories.get(seq, EMPTY)
        if rows < before.length:
            after = before.prefix(rows, self.keeper.reach if self.keeper else None)
            self.pool.release(before.pages[len(after.pages) :])
            self._set(seq, after)

    def assign(self, seq: int, history: History) -> None:
        """Make a sequence share the pages of `history`, in place of its own."""
        self.pool.share(history.pages)
        self.pool.release(self.histories.get(seq, EMPTY).pages)
        self._set(seq, history)

    def _set(self, seq: int, history: History) -> None:
        if self.keeper:
            self.keeper.exchange(self.histories.get(seq, EMPTY).trail, history.trail)
        self.histories[seq], self._rows = history, None
        if not history.length:
            del self.histories[seq]


class Ledger:
    """The committed sequences: at most `size` rows, in `pages` pages. It is not thread-safe, except for `history`.

    The histories are the truth, and the pools follow from them. A draft takes the pools away and a commit brings them
    back; otherwise they are counted afresh. So nothing has to be undone, wherever an error or an interrupt strikes.
    """

    def __init__(self, size: int, pages: int, allowance: Allowance | None = None) -> None:
        self.size = size
        self.pages = pages
        self.reach = allowance.reach if allowance else None
        self._allowance = allowance
        self._histories: dict[int, History] = {}
        self._committed: Draft | None = None

    def history(self, seq: int) -> History:
        return self._histories.get(seq, EMPTY)

    @property
    def pool(self) -> Pool:
        return self._settled().pool

    @property
    def keeper(self) -> Keeper | None:
        return self._settled().keeper

    @property
    def room(self) -> int:
        return self.size - self._settled().rows

    def fits(self, new_rows: Mapping[int, int], snapshots: int) -> bool:
        """Whether each sequence can surely take that many more rows, all at once, with that many snapshots in all."""
        pool, keeper, rows, pages = self.pool, self.keeper, 0, []
        for seq, count in new_rows.items():
            history = self.history(seq)
            tail = history.length % PAGE
            copies = count > 0 and tail > 0 and pool.holders.item(history.pages[-1]) > 1
            rows += count + tail * copies
            pages.append(pages_for(history.length + count) - len(history.pages) + copies)
        if keeper and not keeper.fits(new_rows.values(), pages, snapshots):
            return False
        return rows <= self.room and sum(pages) <= pool.free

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
        if draft.keeper:
            draft.keeper.commit()
        self._histories = draft.histories
        self._committed = draft

    def withdraw(self, draft: Draft) -> None:
        """Abandon a draft that has only been extended, and not advanced, without having the pools counted afresh."""
        if draft.forked:
            return
        for seq, history in draft.histories.items():
            if len(history.pages) > (held := len(self.history(seq).pages)):
                draft.pool.release(history.pages[held:])
        draft.pool.recycle()
        self._committed = Draft(self._histories, draft.pool, draft.keeper, draft.rows_before)

    def _settled(self) -> Draft:
        if self._committed is None:
            tables = (history.pages for history in self._histories.values())
            trails = [history.trail for history in self._histories.values()]
            keeper = Keeper(self._allowance, trails) if self._allowance else None
            self._committed = Draft(self._histories, Pool(self.pages, tables), keeper)
        return self._committed
