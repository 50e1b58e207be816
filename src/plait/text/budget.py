"""How much time and memory one rendering of a chat template may use, and what its operations cost."""

import re
import time
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from types import MappingProxyType
from typing import Any, TypeVar

from plait.errors import TemplateError

SECONDS = 5.0
"""Of the rendering thread's own processor time, so that a busy machine refuses nothing."""
_ITEM = 64  # what a value is taken to cost, apart from its characters
_MAX_INTEGER_BITS = 4096
_FORMAT_FIELD = re.compile(r"%(?:\([^()]*[()]?)?[-+ #\d.*]*|\{[^{}]*\}?")
# A field whose width comes from an argument, or lies beyond a bracket that nests.
_HIDDEN_WIDTH = re.compile(r"%.*\*|%\([^)]*\(|\{[^}]*:[^}]*$|\{.*\[[^\]]*$", re.DOTALL)
_CONTAINERS = (list, tuple, set, KeysView, ValuesView, ItemsView)

_Value = TypeVar("_Value")


def size_of(value: object, limit: float = float("inf")) -> int:
    """About how many bytes a value takes with every shared part written out. Counting stops once past `limit`."""
    total, pending = 0, [value]
    while pending and total <= limit:
        item = pending.pop()
        total += _ITEM
        if isinstance(item, str):
            total += len(item)
        elif isinstance(item, dict):
            pending += item.keys()
            pending += item.values()
        elif isinstance(item, int):
            total += item.bit_length() // 3
        elif isinstance(item, range):
            total += len(item)
        elif isinstance(item, _CONTAINERS):
            pending += item
    return total


class Budget:
    """Grows with the size of the template's input, so that no honest conversation is too long for it."""

    def __init__(self, input_size: int) -> None:
        self._largest = 2**21 + 8 * input_size
        self._left = 2**26 + 64 * input_size
        self._deadline = time.thread_time() + SECONDS
        self._steps = 0

    def allow(self, size: float) -> None:
        """Raises unless there is time left, and a value of this size may be built."""
        if size > self._largest or size > self._left:
            raise TemplateError("the chat template builds too much text")
        self._steps += 1
        # Reading the clock is slow beside a small step.
        if (size > 4096 or self._steps % 64 == 0) and time.thread_time() > self._deadline:
            raise TemplateError(f"the chat template ran for more than {SECONDS:g} seconds")

    def spend(self, size: int) -> None:
        self.allow(size)
        self._left -= size

    def charge(self, value: _Value) -> _Value:
        """Pays for a value that the template has built."""
        if isinstance(value, str):
            self.spend(len(value))
        elif isinstance(value, int):
            self.spend(0 if value.bit_length() <= _MAX_INTEGER_BITS else self._largest + 1)
        else:
            self.spend(size_of(value, self._largest) - _ITEM)
        return value

    def charge_each(self, items: Iterator[_Value]) -> Iterator[_Value]:
        return map(self.charge, items)


# Each of the following bounds an operation that can take far more than its operands do, before it runs.


def _repeated(left: Any, right: Any) -> float:
    count, value = (left, right) if isinstance(left, int) else (right, left)
    if not isinstance(count, int) or not isinstance(value, str | list | tuple):
        return 0
    return count * (len(value) if isinstance(value, str) else size_of(value))


def _power(base: Any, exponent: Any) -> float:
    too_large = isinstance(base, int) and isinstance(exponent, int) and exponent > _MAX_INTEGER_BITS
    return float("inf") if too_large else _ITEM * _ITEM * 2


def _formatted(text: Any, /, *args: Any, **kwargs: Any) -> float:
    fields = _FORMAT_FIELD.findall(text) if isinstance(text, str) else []
    if any(map(_HIDDEN_WIDTH.match, fields)):
        return float("inf")
    widths = sum(float(digits) for field in fields for digits in re.findall(r"\d+", field))
    return widths + len(fields) * size_of((args, kwargs)) if fields else 0


def _replaced(s: Any, old: Any, new: Any, count: Any = None) -> float:
    return str(s).count(str(old)) * len(str(new))


def _joined(value: Any, d: Any = "", attribute: Any = None) -> float:
    return len(value) * len(str(d))


def _indented(s: Any, width: Any = 4, first: Any = False, blank: Any = False) -> float:
    return (len(str(s).splitlines()) + 1) * (len(width) if isinstance(width, str) else int(width))


def _searched(text: Any, /, *args: Any, **kwargs: Any) -> float:
    """These take time, at worst, by the product of the two lengths."""
    return len(str(text)) * max((len(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, str)), default=0) / 64


def _padded(text: Any, width: Any = 80, *_: Any) -> float:
    return int(width)


def _rounded(value: Any, precision: Any = 0, method: Any = None) -> float:
    return _power(10, abs(precision))


def _summed(iterable: Any, attribute: Any = None, start: Any = 0) -> float:
    return 0 if isinstance(start, int | float) else len(iterable) * size_of(iterable)


def _formatted_by_filter(value: Any, /, *args: Any, **kwargs: Any) -> float:
    return _formatted(str(value), *args, **kwargs)


Estimate = Callable[..., float]
OPERATOR_COSTS: MappingProxyType[str, Estimate] = MappingProxyType({"*": _repeated, "**": _power, "%": _formatted})
FILTER_COSTS: MappingProxyType[str, Estimate] = MappingProxyType(
    {
        "center": _padded,
        "format": _formatted_by_filter,
        "indent": _indented,
        "join": _joined,
        "replace": _replaced,
        "round": _rounded,
        "sum": _summed,
        "trim": _searched,
    }
)
METHOD_COSTS: MappingProxyType[str, Estimate] = MappingProxyType(
    {
        "join": lambda text, items: _joined(items, text),
        "replace": _replaced,
        **dict.fromkeys(("format", "format_map"), _formatted),
        **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padded),
        **dict.fromkeys(("strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition"), _searched),
    }
)
