"""Ways for a thread to wait on the engine. Whoever stops waiting, for any reason, cancels the work."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Self, TypeVar

from plait.engine.engine import Engine
from plait.engine.request import Request
from plait.engine.results import Piece, Reply

# Ctrl-C does not interrupt a wait on Windows, so no wait is longer than this.
POLL_SECONDS = 0.2

T = TypeVar("T")


def complete(engine: Engine, requests: Sequence[Request], window: int, advance: Callable[[int], None]) -> list[Reply]:
    """The replies, in order. At most `window` requests are queued at once, so that other callers get their turn."""
    finished: SimpleQueue[Request] = SimpleQueue()
    for request in requests:
        request.on_done = finished.put
    try:
        engine.submit(*requests[:window])
        for following in range(window, window + len(requests)):
            if (error := _take(finished).error) is not None:
                raise error
            if following < len(requests):
                engine.submit(requests[following])
            advance(1)
    except BaseException:
        for request in requests:
            engine.cancel(request)
        raise
    return [request.reply() for request in requests]


class Stream:
    """The pieces of a reply as they are made. Closing it, dropping it or interrupting its wait cancels the rest."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine = engine
        self._request = request
        self._queue: SimpleQueue[Piece | Request] = SimpleQueue()
        self._taken = 0
        self._closed = False
        request.on_piece = request.on_done = self._queue.put
        engine.submit(request)

    @property
    def reply(self) -> Reply:
        """The pieces that have been read, joined."""
        return self._request.reply(self._taken, "cancelled" if self._closed else None)

    def close(self) -> None:
        self._closed = True
        self._engine.cancel(self._request)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Piece:
        if self._closed:
            raise StopIteration
        try:
            piece = _take(self._queue)
        except BaseException:
            self.close()
            raise
        if isinstance(piece, Request):
            self.close()
            raise piece.error or StopIteration
        self._taken += 1
        return piece

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


def _take(queue: "SimpleQueue[T]") -> T:
    while True:
        with suppress(Empty):
            return queue.get(timeout=POLL_SECONDS)
