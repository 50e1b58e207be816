"""What runs in each replica: the whole server, which takes its requests from Ray Serve instead of a socket."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any
from unittest.mock import patch

import ray
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from starlette.types import Message, Scope

from plait.cluster.machines import own_threads
from plait.server.app import create_app
from plait.server.service import Service
from plait.server.status import metrics_text

# Given its threads, it loads the model.
Opener = Callable[[int], AbstractContextManager[Service]]

# A message costs far more than an event, so the events of a fast stream go together.
GATHER_SECONDS = 0.1


class Replica:
    def __init__(self, opener: Opener, threads: int | None, sharers: int) -> None:
        self._held = ExitStack()
        # Once this returns, Serve opens a port on every interface, whatever address Ray was given.
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        own = f"[{host}]:0" if ":" in host else f"{host}:0"
        self._held.enter_context(
            patch(
                "ray.serve._private.replica.add_port_to_grpc_server",
                lambda server, _: add_port_to_grpc_server(server, own),  # type: ignore[no-untyped-call]
            )
        )
        self._service = self._held.enter_context(opener(own_threads(threads, sharers)))
        self._app = create_app(self._service)

    async def max_body(self) -> int:
        return self._service.settings.max_body

    async def metrics(self) -> tuple[int, str]:
        rank: Any = serve.get_replica_context().rank
        return rank.rank, metrics_text(self._service).decode()

    async def answer(self, scope: Scope, body: bytes, marks: Sequence[bytes]) -> AsyncIterator[list[Message]]:
        """The response, some messages at a time. The first list is empty, and comes at once."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        outbox: list[Message] = []
        ready = asyncio.Event()

        async def send(message: Message) -> None:
            if outbox and "body" in outbox[-1]:
                message = {**message, "body": outbox.pop()["body"] + message.get("body", b"")}
            outbox.append(message)
            ready.set()

        route = asyncio.ensure_future(self._app(scope, inbox.get, send))
        route.add_done_callback(lambda _: ready.set())
        try:
            yield []
            while outbox or not route.done():
                await ready.wait()
                ready.clear()
                messages, outbox[:] = outbox[:], []
                yield messages
                await asyncio.wait([route], timeout=GATHER_SECONDS)
            route.result()
        finally:
            # If the call was cancelled, the work stops as it does when any client leaves.
            inbox.put_nowait({"type": "http.disconnect"})
