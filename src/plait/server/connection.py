"""Dropping a client that has stopped reading, which would otherwise hold its place, and a stopping server, for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class Connection(HttpToolsProtocol):
    """Is reset once the client has taken none of its response for `patience` seconds."""

    def __init__(self, *args: Any, patience: float, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._patience = patience
        self._next_look: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        # Writing then pauses for any unsent byte, even the last few of a response.
        transport.set_write_buffer_limits(0)
        super().connection_made(transport)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._look_later()

    def resume_writing(self) -> None:
        self._stop_looking()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_looking()
        super().connection_lost(exc)

    def _look_later(self) -> None:
        self._next_look = self.loop.call_later(self._patience, self._look, self.transport.get_write_buffer_size())

    def _look(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() == unsent_before:
            self.transport.abort()
        else:
            self._look_later()

    def _stop_looking(self) -> None:
        if self._next_look:
            self._next_look.cancel()
