"""Listening, and stopping without dropping what is running."""

import asyncio
import signal
import socket
from functools import partial
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from plait.errors import InputError
from plait.server.connection import Connection
from plait.server.settings import Settings


def listen(host: str, port: int) -> socket.socket:
    """Done before the model loads: a port that is taken fails at once, and early clients wait instead of failing."""
    try:
        # IPv4 first, since "localhost" is often both and most clients try that.
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda a: a[0])
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}") from None
    # Connections inherit this; without it a token can wait 40 ms for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(app: ASGIApp, settings: Settings, listener: socket.socket) -> None:
    """Returns after SIGTERM or Ctrl-C, once running requests have finished. A second Ctrl-C does not wait."""
    config = uvicorn.Config(
        app,
        http=partial(Connection, patience=settings.timeout),  # type: ignore[arg-type]
        loop="asyncio",  # not uvloop, which comes with Ray: what else is installed must change nothing
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=75,  # longer than clients keep theirs, so that none reuses a connection as it closes
    )
    # uvicorn raises the signal again once it has drained, which would otherwise kill the process.
    signal.signal(signal.SIGTERM, lambda *_: None)
    _Server(config, settings).run([listener])


class _Server(uvicorn.Server):
    """Sleeps until a signal comes, where uvicorn's own wakes ten times a second to look."""

    def __init__(self, config: uvicorn.Config, settings: Settings) -> None:
        super().__init__(config)
        self._log = settings.log
        self._stop = asyncio.Event()

    async def main_loop(self) -> None:
        host, port, *_ = self.servers[0].sockets[0].getsockname()
        print(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
        await self._stop.wait()
        self._log("Stopping once running requests have finished; Ctrl-C stops now.")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        asyncio.get_running_loop().call_soon_threadsafe(self._stop.set)
