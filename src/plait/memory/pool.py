"""One pool of reference-counted pages."""

from array import array
from collections.abc import Iterable, Set

import numpy as np

from plait.errors import NoRoomError


class Pool:
    """Pages numbered from 0. A page that loses its last holder keeps its rows until `recycle`."""

    def __init__(self, pages: int, tables: "Iterable[array[int]]" = ()) -> None:
        """Each of `tables` holds its pages."""
        self.holders = np.zeros(pages, np.int32)
        for table in tables:
            self.share(table)
        self._taken = bytearray((self.holders > 0).tobytes())
        self._released: list[int] = []
        self._new: set[int] = set()  # allocated since the last `recycle`
        self.free = self._taken.count(0)

    @property
    def held(self) -> int:
        return len(self._taken) - self.free - len(self._released)

    def allocate(self, count: int, holders: int = 1) -> "array[int]":
        """The lowest free pages, so that a backend which commits memory as it is touched uses no more than it must."""
        if count > self.free:
            raise NoRoomError(f"no room in memory: {count} pages are needed and {self.free} are free")
        pages, page = array("i"), 0
        for _ in range(count):
            page = self._taken.index(0, page)
            self._taken[page] = 1
            self.holders[page] = holders
            pages.append(page)
        self.free -= count
        self._new.update(pages)
        return pages

    def share(self, pages: "array[int]") -> None:
        """Add a holder to pages that have one."""
        self.holders[np.asarray(pages)] += 1

    def release(self, pages: "array[int]", holders: int = 1) -> None:
        numbers = np.asarray(pages)
        self.holders[numbers] -= holders
        self._released += numbers[self.holders[numbers] == 0].tolist()

    def exchange(self, old: Set[int], new: Set[int]) -> None:
        """Move a holder from some pages to others, which are nearly the same."""
        for page in new - old:
            self.holders[page] += 1
        for page in old - new:
            self.holders[page] -= 1
            if not self.holders[page]:
                self._released.append(page)

    def reuse(self) -> None:
        """Recycle only the pages that were allocated since the last `recycle`."""
        if self._released:
            self._free([page for page in self._released if page in self._new])
            self._released = [page for page in self._released if page not in self._new]

    def recycle(self) -> None:
        """Let the pages that have no holder be allocated again."""
        if self._released:
            self._free(self._released)
            self._released.clear()
        self._new.clear()

    def _free(self, pages: list[int]) -> None:
        for page in pages:
            self._taken[page] = 0
        self.free += len(pages)
