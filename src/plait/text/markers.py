"""Finding control markers in text."""

import re
from collections.abc import Iterator, Mapping

from plait.text.vocabulary import Marker


class MarkerFinder:
    """Leftmost, longest matching. Some vocabularies have thousands of markers, too many for one quick regex."""

    def __init__(self, markers: Mapping[str, Marker]) -> None:
        self._markers = markers
        self._lengths = sorted({len(text) for text in markers}, reverse=True)
        self._opening = re.compile("|".join({re.escape(text[:2]) for text in markers}) or "(?!)")

    def split(self, text: str) -> list[str | int]:
        """The text as runs of plain text, which may be empty, with a control token's id between each two."""
        parts: list[str | int] = []
        done = 0
        strip_next = False
        for start, end, marker in self._find(text):
            run = text[done:start].lstrip() if strip_next else text[done:start]
            parts += run.rstrip() if marker.lstrip else run, marker.id
            done, strip_next = end, marker.rstrip
        parts.append(text[done:].lstrip() if strip_next else text[done:])
        return parts

    def _find(self, text: str) -> Iterator[tuple[int, int, Marker]]:
        position = 0
        while opening := self._opening.search(text, position):
            start = opening.start()
            position = start + 1
            for length in self._lengths:
                candidate = text[start : start + length]
                if marker := self._markers.get(candidate):
                    position = start + len(candidate)
                    yield start, position, marker
                    break
