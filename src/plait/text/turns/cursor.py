"""Reading text that arrives in pieces as if it were all there. Each read is a generator that yields to wait."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from plait.text.turns.formats import KEY, NAME

T = TypeVar("T")
Reading = Generator[None, None, T]

SPACE = re.compile(r"\s*")
_HOLES = {"NAME": re.compile(f"{NAME}*"), "ID": re.compile(f"{NAME}*"), "KEY": re.compile(f"{KEY}*")}
_PATTERN_PARTS = re.compile(r"(NAME|ID|KEY|\s)")


class Cursor:
    """No read depends on where the text was cut, and none looks at a character more than a few times."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._taken: list[str] = []

    def feed(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def taken(self) -> str:
        """What has been read since the last call."""
        text = "".join(self._taken)
        self._taken.clear()
        return text

    def take(self, count: int) -> Reading[str]:
        while len(self._text) - self._at < count and not self._ended:
            yield
        return self._advance(self._at + count)

    def sees(self, literal: str) -> Reading[bool]:
        """Whether the literal comes next."""
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self._ended or not literal.startswith(ahead):
                return False
            yield
        return True

    def skip(self, literal: str) -> Reading[bool]:
        if found := (yield from self.sees(literal)):
            self._advance(self._at + len(literal))
        return found

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        """The longest run of the characters that the expression repeats."""
        parts = []
        while True:
            found = run.match(self._text, self._at)
            parts.append(self._advance(found.end() if found else self._at))
            if self._at < len(self._text) or self._ended:
                return "".join(parts)
            yield

    def until(self, marks: tuple[str, ...], sink: Callable[[str], object]) -> Reading[str]:
        """Pass text to `sink` up to the first of the marks, which is returned but not read; "" at the end."""
        starts = re.compile("|".join(sorted({re.escape(mark[0]) for mark in marks})) or "(?!)")
        longest = max(map(len, marks), default=0)
        while True:
            stop, found = len(self._text), ""
            for start in starts.finditer(self._text, self._at):
                ahead = self._text[start.start() : start.start() + longest]
                found = next(filter(ahead.startswith, marks), "")
                if found or (not self._ended and any(mark.startswith(ahead) for mark in marks)):
                    stop = start.start()
                    break
            sink(self._advance(stop))
            if found or self._ended:
                return found
            yield

    def match(self, pattern: str) -> Reading[dict[str, str] | None]:
        """What fills a format's pattern, or None with nothing read."""
        before, holes = len(self._taken), {}
        for part in filter(None, _PATTERN_PARTS.split(pattern)):
            if part.isspace():
                yield from self.span(SPACE)
            elif part in _HOLES:
                holes[part] = yield from self.span(_HOLES[part])
            elif not (yield from self.skip(part)):
                self._unread("".join(self._taken[before:]))
                del self._taken[before:]
                return None
        return holes

    def _advance(self, stop: int) -> str:
        text = self._text[self._at : stop]
        self._at += len(text)
        self._taken.append(text)
        return text

    def _unread(self, text: str) -> None:
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0
