"""Encoding pictures between the engine's steps, and keeping their rows for later requests."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from plait.engine.images import Encoded, Sight

CACHE_BYTES = 256 << 20
# Two, so that a small picture need not wait for a large one. Each holds pixels and scratch memory.
AT_ONCE = 2
# How long an engine with nothing else to do waits for pixels before it looks for new requests.
_POLL_SECONDS = 0.01


class _DroppedError(Exception):
    """Unwinds an encoder whose picture nobody wants any more."""


class _Job:
    """An encoder as a coroutine. Its thread decodes and resizes freely, but runs steps only inside `advance`."""

    def __init__(self, sight: Sight) -> None:
        self.outcome: Encoded | BaseException | None = None
        self.resting = threading.Event()  # it has ended, or is waiting for its turn
        self._turn = threading.Semaphore(0)
        self._dropped = False
        threading.Thread(target=self._run, args=[sight], name="plait-encoder", daemon=True).start()

    def advance(self) -> None:
        """Run one graph of the encoder, which is a tile or less."""
        if self.outcome is None:
            self.resting.clear()
            self._turn.release()
            self.resting.wait()

    def drop(self) -> None:
        self._dropped = True
        self._turn.release()

    def _run(self, sight: Sight) -> None:
        try:
            self.outcome = sight.encode(self._pause)
        except _DroppedError:
            pass
        except BaseException as error:
            self.outcome = error
        self.resting.set()

    def _pause(self) -> None:
        self.resting.set()
        self._turn.acquire()
        if self._dropped:
            raise _DroppedError


class Encodings:
    """The pictures being encoded and those that have been, by content. Only the engine's thread uses it."""

    def __init__(self) -> None:
        self.finished = 0
        self._jobs: OrderedDict[bytes, _Job] = OrderedDict()  # in the order of their turns
        self._cache: OrderedDict[bytes, Encoded] = OrderedDict()  # least recently used first
        self._bytes = 0

    def recall(self, sight: Sight) -> bool:
        """Give a picture its rows, if they are cached."""
        if sight.picture.digest in self._cache:
            self._cache.move_to_end(sight.picture.digest)
            sight.rows = self._cache[sight.picture.digest]
        return sight.rows is not None

    def want(self, sights: Iterable[Sight]) -> None:
        """Work on the first of these pictures, and on no others."""
        wanted = {sight.picture.digest: sight for sight in sights}
        for digest in self._jobs.keys() - wanted:
            self._jobs.pop(digest).drop()
        for digest, sight in wanted.items():
            if len(self._jobs) < AT_ONCE and digest not in self._jobs:
                self._jobs[digest] = _Job(sight)

    def advance(self, idle: bool) -> tuple[bytes, Encoded | BaseException] | None:
        """Give one picture a turn. If that ends it, returns its digest and its rows or error."""
        digest = next((digest for digest, job in self._jobs.items() if job.resting.is_set()), None)
        if digest is None:
            if idle and self._jobs:
                next(iter(self._jobs.values())).resting.wait(_POLL_SECONDS)
            return None
        self._jobs.move_to_end(digest)
        job = self._jobs[digest]
        job.advance()
        if job.outcome is None:
            return None
        del self._jobs[digest]
        if not isinstance(job.outcome, BaseException):
            self.finished += 1
            self._keep(digest, job.outcome)
        return digest, job.outcome

    def forget(self) -> None:
        self._cache.clear()
        self._bytes = 0

    def _keep(self, digest: bytes, rows: Encoded) -> None:
        self._cache[digest] = rows
        self._bytes += _size(rows)
        # The newest stays even if it is larger than the whole cache.
        while self._bytes > CACHE_BYTES and len(self._cache) > 1:
            self._bytes -= _size(self._cache.popitem(last=False)[1])


def _size(rows: Encoded) -> int:
    return sum(tile.nbytes for tile in rows)
