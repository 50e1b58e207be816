"""Which resident sequence shares the most leading rows with a prompt.

A row is keyed by one int64, and equal runs of keys from row 0 mean equal stored rows. A plain token's key is its id
and tag. Any other row's is a hash of all that describes it. A bidirectional span is hashed whole into its first key,
so a match takes all of it or none.
"""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from heapq import merge
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from plait.batch import Span

Keys = NDArray[np.int64]

# The key of every row of a bidirectional span but its first. No other key is negative.
_INSIDE_SPAN = -1


def token_keys(tokens: ArrayLike, adapter: bytes = b"") -> Keys:
    """The keys of causal, untagged tokens at default positions. `adapter` names the adapters and their scales."""
    keys = np.array(tokens, np.int64)
    return keys ^ _hash(b"adapter", adapter) if adapter else keys


def row_keys(spans: Iterable[Span]) -> Keys:
    """The keys of one sequence's spans, which do not depend on where causal spans are cut."""
    return np.concatenate([token_keys([]), *(_span_keys(span) for span in spans)])


def named_keys(name: bytes, rows: int, causal: bool) -> Keys:
    """The keys of rows that need not be computed yet, as `name` and the rows before them settle what they are."""
    if causal:
        return _hash(b"named", name) ^ np.arange(rows, dtype=np.int64)
    keys = np.full(rows, _INSIDE_SPAN, np.int64)
    keys[0] = _hash(b"named and bidirectional", name)
    return keys


def _span_keys(span: Span) -> Keys:
    adapter = span.adapters.key if span.adapters else b""
    tags = np.zeros(span.rows, np.int32) if span.tags is None else span.tags
    causal = span.causal is not False
    if span.tokens is not None and span.positions is None and causal:
        return token_keys(np.asarray(span.tokens) | tags.astype(np.int64) << 31, adapter)
    kind, content = (b"tokens", np.asarray(span.tokens)) if span.embeddings is None else (b"rows", span.embeddings)
    positions = np.zeros((span.rows, 0), np.int32) if span.positions is None else span.positions
    if causal:
        rows = zip(content, positions, tags, strict=True)
        return np.array([_hash(kind, adapter, *(part.tobytes() for part in row)) for row in rows], np.int64)
    keys = np.full(span.rows, _INSIDE_SPAN, np.int64)
    keys[0] = _hash(b"bidirectional", kind, adapter, content.tobytes(), positions.tobytes(), tags.tobytes())
    return keys


def _hash(*parts: bytes) -> int:
    """62 bits of hash, under a set bit that no plain token's key has."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], "little") >> 2 | 1 << 62


class Match(NamedTuple):
    seq: int
    rows: int


class PrefixIndex:
    """Sequences by the keys of their rows. Iterating gives the least recently used first."""

    def __init__(self) -> None:
        self._keys: dict[int, bytes] = {}
        # In sorted order the longest common prefix is with a neighbour, so a look-up is a few memcmp calls.
        self._sorted: list[tuple[bytes, int]] = []

    def add(self, seq: int, keys: Keys) -> None:
        """Record what a sequence holds now, as the most recently used. It must not end inside a bidirectional span."""
        self.discard(seq)
        self._keys[seq] = keys.tobytes()
        insort(self._sorted, (self._keys[seq], seq))

    def discard(self, seq: int) -> None:
        if seq in self._keys:
            del self._sorted[bisect_left(self._sorted, (self._keys.pop(seq), seq))]

    def touch(self, seq: int) -> None:
        """Make a sequence the most recently used."""
        self._keys[seq] = self._keys.pop(seq)

    def length(self, seq: int) -> int:
        return len(np.frombuffer(self._keys[seq], np.int64))

    def matches(self, keys: Keys, limit: int | None = None) -> Iterator[Match]:
        """The sequences that start with some of `keys`, counting at most `limit`. The longest matches come first."""
        wanted = keys[:limit]

        def outwards(places: range) -> Iterator[Match]:
            for place in places:
                stored, seq = self._sorted[place]
                rows = common_length(np.frombuffer(stored, np.int64), wanted)
                while 0 < rows < len(keys) and keys[rows] == _INSIDE_SPAN:
                    rows -= 1
                if not rows:
                    return
                yield Match(seq, rows)

        at = bisect_left(self._sorted, (wanted.tobytes(), -1))
        sides = outwards(range(at - 1, -1, -1)), outwards(range(at, len(self._sorted)))
        return merge(*sides, key=lambda match: -match.rows)

    def __iter__(self) -> Iterator[int]:
        # A copy, so that the caller can evict as it goes.
        return iter(list(self._keys))

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, seq: int) -> bool:
        return seq in self._keys


def common_length(one: Keys, other: Keys) -> int:
    shorter = min(len(one), len(other))
    differs = one[:shorter] != other[:shorter]
    return int(differs.argmax()) if differs.any() else shorter
