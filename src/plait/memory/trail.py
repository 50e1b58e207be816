"""The state that a sequence loses as it grows, pages outside a window and recurrent state, and its snapshots."""

from array import array
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from plait.graph.state import PAGE

# The most lasting snapshots that a sequence keeps.
MAX_SNAPSHOTS = 8

# The starts and stops of runs of rows.
Ranges = list[tuple[int, int]]


def pages_for(rows: int) -> int:
    return -(-rows // PAGE)


class Trail(NamedTuple):
    """A value, like the history that it is part of. Page 0 and slot 0 stand for none."""

    pages: "array[int]"  # in the window's pool, for each page of the sequence; empty if the model has no window
    slot: int  # the recurrent state at the sequence's end
    snapshots: Mapping[int, int]  # slots, by the number of rows that they sum up, ascending
    lasting: tuple[int, ...]  # the snapshots that outlive the sequence's next decode, ascending

    @property
    def slots(self) -> set[int]:
        return {self.slot, *self.snapshots.values()}

    def ranges(self, length: int) -> Ranges:
        """The rows whose window pages are held."""
        edges = np.flatnonzero(np.diff(np.asarray(self.pages) != 0, prepend=False, append=False)) * PAGE
        return [(start, min(stop, length)) for start, stop in edges.reshape(-1, 2).tolist()]

    def only_lasting(self) -> "Trail":
        if len(self.lasting) == len(self.snapshots):
            return self
        return self._replace(snapshots={row: self.snapshots[row] for row in self.lasting})


NO_TRAIL = Trail(array("i"), 0, {}, ())


@dataclass(frozen=True)
class Reach:
    """What a model needs, besides its ordinary pages, to go on from a row."""

    window: int  # the widest, or 0
    recurrent: bool

    @property
    def pages(self) -> int:
        """The most window pages that a sequence's end holds, or one of its snapshots."""
        return pages_for(self.window + PAGE) + 1 if self.window else 0

    def first_page(self, rows: int) -> int:
        """The first page that is seen by the row after `rows` others."""
        return max(rows - self.window + 1, 0) // PAGE

    def nearest(self, trail: Trail, length: int, rows: int) -> int:
        """The most rows, up to `rows`, after which a sequence can go on."""
        if rows >= length:
            return length
        if self.recurrent:
            return max((row for row in trail.snapshots if row <= rows), default=0)
        return self.nearest_within(trail.ranges(length), rows)

    def nearest_within(self, ranges: Ranges, rows: int) -> int:
        """The same for the window alone, given the rows that are held."""
        cuts = ((start, min(rows, stop)) for start, stop in ranges)
        return max((cut for start, cut in cuts if self.first_page(cut) * PAGE >= start), default=0)

    def prefix(self, trail: Trail, rows: int) -> Trail:
        """The trail of a sequence's first `rows` rows, where `nearest` allows that."""
        snapshots = {row: slot for row, slot in trail.snapshots.items() if row <= rows}
        lasting = tuple(row for row in trail.lasting if row <= rows)
        return self.trimmed(Trail(trail.pages[: pages_for(rows)], snapshots.get(rows, 0), snapshots, lasting), rows)

    def trimmed(self, trail: Trail, length: int) -> Trail:
        """Without the pages that no snapshot needs. The end keeps one more, so that its last rows can be dropped."""
        if not self.window:
            return trail
        kept = array("i", [0]) * len(trail.pages)
        needed = {(self.first_page(row), pages_for(row)) for row in trail.snapshots}
        for start, stop in (*needed, (self.first_page(length - PAGE), len(kept))):
            kept[start:stop] = trail.pages[start:stop]
        return trail._replace(pages=kept)


def with_snapshots(trail: Trail, added: Mapping[int, int], lasting: bool) -> Trail:
    rows = tuple(sorted({*trail.lasting, *added})) if lasting else trail.lasting
    return trail._replace(snapshots={**trail.snapshots, **added}, lasting=rows)


def thinned(trail: Trail, most: int, lasting: Container[int], passing: Container[int]) -> Trail:
    """With at most `most` lasting snapshots, and still those just asked for.

    Those go whose loss adds least to a replay: the ones closest to the snapshot before.
    """
    rows: Sequence[int] = trail.lasting
    while len(rows) > most:
        _, victim = min((row - before, row) for before, row in pairwise((0, *rows)) if row not in lasting)
        rows = [row for row in rows if row != victim]
    gone = {row for row in trail.lasting if row not in rows and row not in passing}
    snapshots = {row: slot for row, slot in trail.snapshots.items() if row not in gone}
    return trail._replace(snapshots=snapshots, lasting=tuple(rows))
