"""The one event stream that every dialect translates from."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from plait.engine.engine import Engine
from plait.engine.request import Request
from plait.engine.results import Piece, Reply, Timings, Usage


class Bell:
    """Sets events from the engine's thread. One wake-up of the event loop serves all of a step's streams."""

    def __init__(self) -> None:
        self._due: deque[asyncio.Event] = deque()
        self._rung: asyncio.AbstractEventLoop | None = None

    def ring(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._due.append(event)
        if self._rung is not loop:
            self._rung = loop
            loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        # Cleared first, so an event that this misses rings again.
        self._rung = None
        while self._due:
            self._due.popleft().set()


class Generation:
    """A running job. `async for` gives its pieces as they are made; `await reply()` gives them joined.

    Each answer's last piece has a `finish_reason`. The work is cancelled when the task that started it ends.
    """

    def __init__(self, engine: Engine, requests: Sequence[Request], bell: Bell) -> None:
        self.requests = requests
        self.prompt_tokens = sum(len(request.prompt) for request in requests)
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._events: deque[Piece | Request] = deque()
        self._ready = asyncio.Event()
        self._bell = bell
        self._streaming = False
        self._unfinished = len(requests)
        for number, request in enumerate(requests):
            request.on_piece = partial(self._on_piece, number * request.options.n)
            request.on_done = self._on_done
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(self._release)
        engine.submit(*requests)

    def __aiter__(self) -> Self:
        self._streaming = True
        return self

    async def __anext__(self) -> Piece:
        while self._unfinished:
            if not self._events:
                await self._ready.wait()
                self._ready.clear()
            elif isinstance(event := self._events.popleft(), Piece):
                return event
            elif event.error is not None:
                raise event.error
            else:
                self._unfinished -= 1
        raise StopAsyncIteration

    async def reply(self) -> Reply:
        """Waits for the end, and may follow `async for`. Usage is summed over the prompts."""
        while await anext(self, None) is not None:
            pass
        replies = [request.reply() for request in self.requests]
        if len(replies) == 1:
            return replies[0]
        choices = [choice for reply in replies for choice in reply.choices]
        usage = Usage(
            self.prompt_tokens,
            sum(reply.usage.cached_tokens for reply in replies),
            sum(reply.usage.output_tokens for reply in replies),
            sum(reply.usage.reasoning_tokens for reply in replies),
            sum(reply.usage.image_tokens for reply in replies),
            sum(reply.usage.drafted_tokens for reply in replies),
            sum(reply.usage.accepted_tokens for reply in replies),
        )
        timings = Timings(
            min(reply.timings.queue_seconds for reply in replies),
            max(reply.timings.prompt_seconds for reply in replies),
            max(reply.timings.output_seconds for reply in replies),
        )
        return Reply([replace(choice, index=index) for index, choice in enumerate(choices)], usage, timings)

    def _on_piece(self, offset: int, piece: Piece) -> None:
        self._events.append(replace(piece, index=offset + piece.index) if offset else piece)
        # Waking the event loop takes a core from the kernels, so only a stream does it for each token.
        if self._streaming:
            self._bell.ring(self._loop, self._ready)

    def _on_done(self, request: Request) -> None:
        self._events.append(request)
        # The callbacks hold this object, which holds the request: without this, only a full collection frees them.
        request.on_piece = request.on_done = None
        self._loop.call_soon_threadsafe(self._ready.set)

    def _release(self, _: object) -> None:
        for request in self.requests:
            self._engine.cancel(request)


def timings(reply: Reply) -> dict[str, Any]:
    """llama-server's `timings` object."""
    usage = reply.usage
    found: dict[str, Any] = {"cache_n": usage.cached_tokens}
    for name, count, seconds, rate in (
        ("prompt", usage.prompt_tokens - usage.cached_tokens, reply.timings.prompt_seconds, reply.prompt_rate),
        ("predicted", usage.output_tokens, reply.timings.output_seconds, reply.output_rate),
    ):
        found[f"{name}_n"] = count
        found[f"{name}_ms"] = seconds * 1000
        found[f"{name}_per_token_ms"] = 1000 / rate if rate else 0.0
        found[f"{name}_per_second"] = rate
    if usage.drafted_tokens:
        found |= {"draft_n": usage.drafted_tokens, "draft_n_accepted": usage.accepted_tokens}
    return found
