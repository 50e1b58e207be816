"""What is known about one sequence's stored rows."""

from array import array
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plait.errors import RollbackError
from plait.memory.trail import NO_TRAIL, Reach, Trail, pages_for

# Most rows are causal and take the next position, so only the others are listed: as marks, [rows, 4], in row order.
Marks = NDArray[np.int32]
# A mark's columns: the row's number, its time position, the position of a token that would follow it, and the first
# row of its bidirectional span (or else the row itself).
ROW, TIME, NEXT, SPAN_START = range(4)
# The rows at which a sequence's adapters change, each with the `Mix.key` from there on. It starts with none: b"".
Switches = tuple[tuple[int, bytes], ...]


# Not frozen, which would triple the cost of making one for every generated token.
@dataclass(slots=True, eq=False)
class History:
    """A value: a change makes a new one, so undoing a change is keeping the old one."""

    length: int
    pages: "array[int]"
    marks: Marks
    trail: Trail
    switches: Switches = ()

    @property
    def last_adapters(self) -> bytes:
        return self.switches[-1][1] if self.switches else b""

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

    def cut_point(self, rows: int, reach: Reach | None) -> int:
        """The most rows, up to `rows`, that can be kept without the rest."""
        rows = self._outside_spans(rows)
        while reach and (nearest := reach.nearest(self.trail, self.length, rows)) != rows:
            rows = self._outside_spans(nearest)
        return rows

    def prefix(self, rows: int, reach: Reach | None) -> "History":
        """The first `rows` rows, or all if there are no more."""
        if rows >= self.length:
            return self
        if (start := self._outside_spans(rows)) != rows:
            raise RollbackError(f"row {rows} is inside a bidirectional span, which starts at row {start}")
        if reach and (nearest := self.cut_point(rows, reach)) != rows:
            lost = "the recurrent state there has no snapshot" if reach.recurrent else "its window has been freed"
            raise RollbackError(f"cannot go back to row {rows}, as {lost}; the nearest row that works is {nearest}")
        trail = reach.prefix(self.trail, rows) if reach else NO_TRAIL
        switches = tuple(switch for switch in self.switches if switch[0] < rows)
        return History(rows, self.pages[: pages_for(rows)], self.marks[: self._marks_before(rows)], trail, switches)

    def with_trail(self, trail: Trail) -> "History":
        return self if trail is self.trail else History(self.length, self.pages, self.marks, trail, self.switches)

    def marks_for(self, positions: NDArray[np.int32], causal: bool) -> Marks:
        """The marks of a span that continues this history at `positions`, [rows, 4]."""
        rows = np.arange(self.length, self.length + len(positions))
        # Text resumes past every time, y and x so far.
        following = np.maximum(np.maximum.accumulate(positions[:, :3].max(axis=1)) + 1, self.next_position)
        starts = rows if causal else np.full_like(rows, self.length)
        return np.stack([rows, positions[:, 0], following, starts], axis=1).astype(np.int32)

    def _outside_spans(self, rows: int) -> int:
        at = self._marks_before(rows)
        if at < len(self.marks) and self.marks[at, ROW] == rows:
            return int(self.marks[at, SPAN_START])
        return min(rows, self.length)

    def _marks_before(self, row: int) -> int:
        return int(self.marks[:, ROW].searchsorted(row)) if row < self.length else len(self.marks)


EMPTY = History(0, array("i"), np.zeros((0, 4), np.int32), NO_TRAIL)
