"""Stop strings and the end of an indented block, in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Passes text on up to the first stop string, holding back whatever may yet turn out to begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return text
        if self.found is not None:
            return ""
        text, self._held = self._held + text, ""
        if hits := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            start, self.found = min(hits)
            return text[:start]
        start = min(_partial_match(text, stop) for stop in self._stops)
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        """What was held back, once no more text will come."""
        held, self._held = self._held, ""
        return held


class IndentScanner:
    """Passes text on until a line, after the first, turns out to have fewer than `least` leading spaces and tabs."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._owed = 0  # by the current line
        self.ended = False

    def push(self, text: str) -> str:
        for at, character in enumerate(text):
            if self.ended or (self._owed and character not in " \t"):
                self.ended = True
                return text[:at]
            self._owed = self._least if character == "\n" else max(self._owed - 1, 0)
        return text


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
