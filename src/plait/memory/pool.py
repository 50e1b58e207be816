"""One pool of reference-counted pages."""

from array import array
from collections.abc import Iterable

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
        return pages

    def share(self, pages: "array[int]") -> None:
        """Add a holder to pages that have one."""
        self.holders[np.asarray(pages)] += 1

    def release(self, pages: "array[int]", holders: int = 1) -> None:
        numbers = np.asarray(pages)
        self.holders[numbers] -= holders
        self._released += numbers[self.holders[numbers] == 0].tolist()

    def recycle(self) -> None:
        """Let the pages that have no holder be allocated again."""
        for page in self._released:
            self._taken[page] = 0
        self.free += len(self._released)
        self._released.clear()
