"""Typed access to metadata that came from a file and may hold anything."""

import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np

from plait.errors import FileError, UnsupportedError

T = TypeVar("T")

_MAX_INTEGER = 2**31 - 1
_MAX_NUMBER = 1e30
_MAX_LISTED = 12


def _offer(given: str, choices: Mapping[Any, object]) -> str:
    from difflib import get_close_matches

    names = [str(choice) for choice in choices]
    if len(names) <= _MAX_LISTED:
        return f"only {', '.join(names)}"
    return f"of the {len(names)} that are, the nearest are {', '.join(get_close_matches(given, names, cutoff=0))}"


class Settings:
    """A key whose value is None counts as absent. A getter with no default requires its key.

    Errors name a key as `label + key`.
    """

    def __init__(self, values: Mapping[str, Any], label: str = "") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.label = label
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def unread(self) -> list[str]:
        return [key for key in self.values if key not in self._read]

    def get(self, key: str, default: object = None) -> Any:
        self._read.add(key)
        value = self.values.get(key, default)
        if value is None:
            raise FileError(f"{self.label}{key} is missing")
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int = _MAX_INTEGER) -> int:
        value = self.get(key, default)
        if type(value) is not int or not low <= value <= high:
            self.malformed(key, f"a whole number from {low} to {high}", value)
        return value

    def number(self, key: str, default: float | None = None, *, low: float = 0.0) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not low <= value <= _MAX_NUMBER:
            self.malformed(key, f"a finite number of at least {low:g}", value)
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        return self.number(key, default, low=1 / _MAX_NUMBER)

    def flag(self, key: str, default: bool) -> bool:
        if type(value := self.get(key, default)) is not bool:
            self.malformed(key, "true or false", value)
        return value

    def text(self, key: str, default: str | None = None) -> str:
        if type(value := self.get(key, default)) is not str:
            self.malformed(key, "a string", value)
        return value

    def items(self, key: str, kind: type[T], default: list[T] | None = None, *, count: int | None = None) -> list[T]:
        value = self.get(key, default)
        if type(value) is not list or not all(isinstance(item, kind) for item in value):
            self.malformed(key, f"a list of {kind.__name__}", value)
        if count is not None and len(value) != count:
            self.malformed(key, f"a list of {count} items", value)
        return value

    def section(self, key: str) -> "Settings":
        if type(value := self.get(key, {})) is not dict:
            self.malformed(key, "an object", value)
        return Settings(value, f"{self.label}{key}.")

    def choice(self, key: str, choices: Mapping[Any, T], default: object = None) -> T:
        """What the value stands for. A value that is not among `choices` is refused as not implemented."""
        value = self.get(key, default)
        if not isinstance(value, str | int | float) or value not in choices:
            shown = reprlib.repr(value)
            raise UnsupportedError(f"{self.label}{key} = {shown} is not supported ({_offer(shown, choices)})")
        return choices[value]

    def expect(self, key: str, *allowed: object) -> None:
        """Refuse a setting that is present with any value but the ones that we implement."""
        self.choice(key, dict.fromkeys(allowed), allowed[0])

    def malformed(self, key: str, wanted: str, value: object) -> NoReturn:
        raise FileError(f"{self.label}{key} must be {wanted}, not {reprlib.repr(value)}")
