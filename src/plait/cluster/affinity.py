"""Which replica gets a request: the one that has its conversation, or else the least busy. It needs no Ray."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

R = TypeVar("R", bound=Hashable)

# A plain prompt is marked every so many characters or token ids.
_BLOCK = 64
_MOST_MARKS = 4096
_CONVERSATIONS_A_REPLICA = 1024


def marks(body: object) -> list[bytes]:
    """A digest of each prefix at which an earlier request of this conversation may have ended, the shortest first."""
    if not isinstance(body, dict):
        return []
    # A system prompt that many share must not draw them all to one replica, so it is in each mark but ends none.
    digest, found = hashlib.sha256(), []
    digest.update(json.dumps([body.get(name) for name in ("system", "instructions", "tools")]).encode())
    for part, ends in _parts(body):
        digest.update(json.dumps(part, sort_keys=True).encode())
        if ends:
            found.append(digest.digest()[:16])
        if len(found) == _MOST_MARKS:
            break
    return found


def _parts(body: Mapping[str, Any]) -> Iterator[tuple[object, bool]]:
    turns, prompt = body.get("messages") or body.get("input"), body.get("prompt") or body.get("input_prefix")
    if isinstance(turns, list):
        for turn in turns[:_MOST_MARKS]:
            if isinstance(turn, dict):
                role = turn.get("role")
                yield (role, _content(turn.get("content"))), role not in ("system", "developer")
    elif isinstance(turns, str):
        yield ("user", turns), True
    elif isinstance(prompt, str | list):
        for start in range(0, len(prompt) - _BLOCK + 1, _BLOCK):
            yield prompt[start : start + _BLOCK], True


def _content(content: object) -> object:
    """Clients wrap the same text differently from turn to turn, and move `cache_control` along."""
    if not isinstance(content, list):
        return content
    parts = [part.get("text") or part.get("type") if isinstance(part, dict) else part for part in content]
    return parts[0] if len(parts) == 1 else parts


class Affinity(Generic[R]):
    """A conversation leaves its replica only if that has over `slack` more requests than the least busy one."""

    def __init__(self, slack: int) -> None:
        self._slack = slack
        self._homes: OrderedDict[bytes, R] = OrderedDict()
        self._last_given: dict[R, int] = {}
        self._given = 0

    def choose(self, own: Sequence[bytes], loads: Mapping[R, int]) -> R:
        """`own` are a request's marks, and `loads` the requests in progress on each living replica."""
        # Among equals they take turns, so that every replica's cache is used.
        chosen = min(loads, key=lambda replica: (loads[replica], self._last_given.get(replica, 0)))
        home = next((self._homes[mark] for mark in reversed(own) if mark in self._homes), None)
        if home is not None and home in loads and loads[home] <= loads[chosen] + self._slack:
            chosen = home
        self._given += 1
        self._last_given = {one: at for one, at in self._last_given.items() if one in loads} | {chosen: self._given}
        if own:
            self._homes[own[-1]] = chosen
            self._homes.move_to_end(own[-1])
            while len(self._homes) > _CONVERSATIONS_A_REPLICA * len(loads):
                self._homes.popitem(last=False)
        return chosen
