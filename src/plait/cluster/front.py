"""The one address of many replicas. Keys, limits and disconnects are handled here, by the server's own guard."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from plait.cluster.affinity import marks
from plait.errors import UnavailableError
from plait.server.app import DIALECTS
from plait.server.failures import Failure
from plait.server.llama.lora import set_scales
from plait.server.status import METRICS_TYPE, health, metrics
from plait.server.wire import json_response

# How long a request waits for some replica to take it.
PATIENCE_SECONDS = 20
_POLL_SECONDS = 3
_TRIES = 3
_SCOPE = ("type", "http_version", "method", "scheme", "path", "raw_path", "root_path", "query_string")
# Keys stay here, and the rest has been checked.
_HEADERS = (b"content-type", b"content-length")


class Front:
    """An ASGI application. `handle` is the deployment's."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._answer = handle.options(method_name="answer", stream=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        routes = (route for dialect in DIALECTS for route in dialect.router.routes)
        # The guard logs this route's path.
        scope["route"] = route = next((one for one in routes if one.matches(scope)[0] is Match.FULL), None)
        endpoint = getattr(route, "endpoint", None)
        if endpoint is set_scales:
            raise Failure(400, "with --replicas, scales cannot be set for later requests; send `lora` in each one")
        if endpoint is health:
            await self._poll("max_body", first=True)
            await json_response({"status": "ok"})(scope, receive, send)
        elif endpoint is metrics:
            registry = CollectorRegistry()
            registry.register(_Labelled(await self._poll("metrics")))
            await Response(generate_latest(registry), media_type=METRICS_TYPE)(scope, receive, send)
        else:
            await self._forward(scope, await Request(scope, receive).body(), send)

    async def _poll(self, method: str, first: bool = False) -> list[Any]:
        """The answers of the replicas that live, or of the `first` that Serve finds."""
        with suppress(TimeoutError, RayError, RayServeException):
            async with asyncio.timeout(_POLL_SECONDS):
                if first:
                    return [await self._handle.options(method_name=method).remote()]
                answers = await self._handle.broadcast(method).results_async(return_exceptions=True)
                return [answer for answer in answers if not isinstance(answer, BaseException)]
        raise UnavailableError("no replica is running; they are being started again")

    async def _forward(self, scope: Scope, body: bytes, send: Send) -> None:
        """A request whose replica dies goes to another, unless its response has begun."""
        own = {name: scope[name] for name in _SCOPE if name in scope}
        own["headers"] = [header for header in scope["headers"] if header[0] in _HEADERS]
        found, begun = await asyncio.to_thread(_marks, body) if body else [], False
        for _ in range(_TRIES):
            response = self._answer.remote(own, body, marks=found)
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await anext(response)
                async for messages in response:
                    for message in messages:
                        begun = True
                        await send(message)
                return
            except TimeoutError:
                response.cancel()
                raise UnavailableError("no replica is running; they are being started again") from None
            except (RayError, RayServeException):
                response.cancel()
                if begun:
                    break
            except BaseException:
                response.cancel()
                raise
        raise UnavailableError("the replica that had this request has died; send it again")


def _marks(body: bytes) -> list[bytes]:
    try:
        return marks(json.loads(body))
    except (ValueError, RecursionError):
        return []  # the replica says what is wrong with it


class _Labelled(Collector):
    """Each replica's metrics, with its number as a label. Sums would go down whenever one started again."""

    def __init__(self, texts: Iterable[tuple[int, str]]) -> None:
        self._texts = sorted(dict(texts).items())

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for replica, text in self._texts:
            for family in text_string_to_metric_families(text):
                own = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    own.add_sample(sample.name, {**sample.labels, "replica": str(replica)}, sample.value)
        return iter(merged.values())
