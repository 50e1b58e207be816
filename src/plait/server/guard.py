"""What every request passes through: access, limits, disconnects and errors."""

import asyncio
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

from fastapi import APIRouter
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plait.server.access import check_key, check_source
from plait.server.failures import ErrorShape, Failure, as_failure, openai_error
from plait.server.settings import Settings
from plait.server.wire import event, json_response


@dataclass(frozen=True)
class Dialect:
    """Some routes and the shape of their errors. `public` routes need no key."""

    router: APIRouter
    error_shape: ErrorShape = openai_error
    public: bool = False


class _Outlet:
    """Sends a response, and remembers how far it has got."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.status: int | None = None
        self.complete = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
        else:
            self.complete = not message.get("more_body")
        await self._send(message)


class Guard:
    """ASGI middleware. A route runs in a task of its own, which is cancelled if the client leaves."""

    def __init__(self, app: ASGIApp, settings: Settings, dialects: Sequence[Dialect]) -> None:
        self._app = app
        self._settings = settings
        self._dialects = dialects
        self._admitted = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, outlet, dialect = perf_counter(), _Outlet(send), self._dialect(scope)
        note = ""
        try:
            headers = Headers(scope=scope)
            check_source(headers, self._settings)
            if dialect is None or not dialect.public:
                check_key(headers, self._settings)
            await self._admit(scope, receive, outlet)
        except ClientDisconnect:
            note = " (the client left)"
        except Exception as error:
            failure = as_failure(error)
            if failure.status == 500:
                # Without the message, which might quote a prompt.
                self._settings.log("".join(traceback.format_tb(error.__traceback__)) + type(error).__name__)
            body = (dialect.error_shape if dialect else openai_error)(failure)
            if outlet.status is None:
                response = json_response(body, failure.status)
                if failure.status == 429:
                    response.headers["retry-after"] = "1"
                await response(scope, receive, outlet)
            elif not outlet.complete:
                note = f" (ended by error {failure.status})"
                await outlet({"type": "http.response.body", "body": event(body, "error").encode()})
        if scope["method"] == "POST" and self._settings.logs_requests:
            # Only a route's own path is logged, as any other is the client's text.
            path = getattr(scope.get("route"), "path", "-")
            self._settings.log(f"POST {path} {outlet.status or '-'} {perf_counter() - start:.2f} s{note}")

    def _dialect(self, scope: Scope) -> Dialect | None:
        for dialect in self._dialects:
            if any(route.matches(scope)[0] is not Match.NONE for route in dialect.router.routes):
                return dialect
        return None

    async def _admit(self, scope: Scope, receive: Receive, outlet: _Outlet) -> None:
        """Only POSTs do work, so /health and /metrics answer even when the queue is full."""
        settings, weight = self._settings, int(scope["method"] == "POST")
        if weight and self._admitted >= settings.parallel + settings.max_queue:
            raise Failure(429, f"the queue is full: {self._admitted} requests are running or waiting", "queue_full")
        self._admitted += weight
        try:
            body = await self._read(Request(scope, receive)) if weight else b""
            await self._run(scope, body, receive, outlet)
        finally:
            self._admitted -= weight

    async def _read(self, request: Request) -> bytes:
        limit, seconds = self._settings.max_body, self._settings.timeout
        too_large = f"the body is larger than the limit of {limit} bytes (--max-body-mib)"
        if int(request.headers.get("content-length", 0)) > limit:
            raise Failure(413, too_large, "request_too_large")
        body = bytearray()
        try:
            async with asyncio.timeout(seconds):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise Failure(413, too_large, "request_too_large")
        except TimeoutError:
            raise Failure(408, f"the body did not arrive within {seconds} seconds (--timeout)") from None
        return bytes(body)

    async def _run(self, scope: Scope, body: bytes, receive: Receive, outlet: _Outlet) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, inbox.get, outlet))

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            # A finished response reads as a disconnect too.
            if not outlet.complete:
                route.cancel()

        watcher = asyncio.create_task(watch())
        try:
            await route
        except asyncio.CancelledError:
            if watcher.done() and not watcher.cancelled():
                raise ClientDisconnect from None
            raise Failure(503, "the server is stopping") from None
        finally:
            watcher.cancel()
