"""What is known about one sequence's stored rows."""

from array import array
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plait.errors import RollbackError
from plait.graph.state import PAGE

# Most rows are causal and take the next position, so only the others are listed: as marks, [rows, 4], in row order.
Marks = NDArray[np.int32]
# A mark's columns: the row's number, its time position, the position of a token that would follow it, and the first
# row of its bidirectional span (or else the row itself).
ROW, TIME, NEXT, SPAN_START = range(4)


def pages_for(rows: int) -> int:
    return -(-rows // PAGE)


# Not frozen, which would triple the cost of making one for every generated token.
@dataclass(slots=True, eq=False)
class History:
    """A value: a change makes a new one, so undoing a change is keeping the old one."""

    length: int
    pages: "array[int]"
    marks: Marks

    @property
    def next_position(self) -> int:
        if not len(self.marks):
            return self.length
        last = self.marks[-1]
        return int(last[NEXT]) + self.length - 1 - int(last[ROW])

    @property
    def last_time(self) -> int:
        """The last row's time position, or -1."""
        if len(self.marks) and self.marks[-1, ROW] == self.length - 1:
            return int(self.marks[-1, TIME])
        return self.next_position - 1

    def cut_point(self, rows: int) -> int:
        """The most rows, up to `rows`, that can be kept without the rest."""
        at = self._marks_before(rows)
        if at < len(self.marks) and self.marks[at, ROW] == rows:
            return int(self.marks[at, SPAN_START])
        return min(rows, self.length)

    def prefix(self, rows: int) -> "History":
        """The first `rows` rows, or all if there are no more."""
        if rows >= self.length:
            return self
        if (nearest := self.cut_point(rows)) != rows:
            raise RollbackError(f"row {rows} is inside a bidirectional span, which starts at row {nearest}")
        return History(rows, self.pages[: pages_for(rows)], self.marks[: self._marks_before(rows)])

    def marks_for(self, positions: NDArray[np.int32], causal: bool) -> Marks:
        """The marks of a span that continues this history at `positions`, [rows, 4]."""
        rows = np.arange(self.length, self.length + len(positions))
        # Text resumes past every time, y and x so far.
        following = np.maximum(np.maximum.accumulate(positions[:, :3].max(axis=1)) + 1, self.next_position)
        starts = rows if causal else np.full_like(rows, self.length)
        return np.stack([rows, positions[:, 0], following, starts], axis=1).astype(np.int32)

    def _marks_before(self, row: int) -> int:
        return int(self.marks[:, ROW].searchsorted(row)) if row < self.length else len(self.marks)


EMPTY = History(0, array("i"), np.zeros((0, 4), np.int32))
