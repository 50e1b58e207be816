"""JSON bodies in; JSON and server-sent events out."""

import json
import secrets
from collections.abc import AsyncIterator
from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema
from starlette.types import Receive, Scope, Send

from plait.server.failures import Failure
from plait.server.settings import MAX_FIELDS, MAX_NESTING

EVENT_STREAM = "text/event-stream"
_encode = json.JSONEncoder(separators=(",", ":")).encode


def _stop_at_first_error(schema: object) -> None:
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [part for name, part in schema.items() if name != "default"]
    if isinstance(schema, list | tuple):
        for part in schema:
            _stop_at_first_error(part)


class Body(BaseModel):
    """A field that is not declared is refused by name, as it might have changed the answer."""

    model_config = ConfigDict(extra="forbid", strict=True, protected_namespaces=())

    # Pydantic gathers every error, and a million bad items would cost it gigabytes. These two keep the errors few.
    @model_validator(mode="before")
    @classmethod
    def _few_fields(cls, given: object) -> object:
        if isinstance(given, dict) and len(given) > MAX_FIELDS:
            raise ValueError(f"an object may have at most {MAX_FIELDS} fields")
        return given

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _stop_at_first_error(schema)
        return schema


B = TypeVar("B", bound=BaseModel)


async def parse(request: Request, kind: type[B]) -> B:
    """The request's body, whatever its Content-Type says. A null at the top level is the same as no value."""
    data = await request.body()
    body: B = await request.app.state.service.work(lambda: _validated(_read_object(data), kind))
    return body


def read_json(data: bytes) -> object:
    too_deep = Failure(400, f"the body is nested more than {MAX_NESTING} levels deep")
    try:
        body = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Failure(400, f"the body is not valid JSON: {error}") from None
    level: list[Any] = [body] if isinstance(body, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return body


def _read_object(data: bytes) -> dict[str, Any]:
    if not isinstance(body := read_json(data), dict):
        raise Failure(400, "the body must be a JSON object")
    return {name: value for name, value in body.items() if value is not None}


def _validated(body: dict[str, Any], kind: type[B]) -> B:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        # Of a union's complaints, the deepest is about the alternative that was meant.
        problem = max(error.errors(include_url=False, include_input=False), key=lambda found: len(found["loc"]))
        steps = [str(step) for step in problem["loc"] if "[" not in str(step) and step not in ("str", "int", "bool")]
        place = ".".join(steps)[:200]
        cause = "this parameter is not supported" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise Failure(400, f"{place or 'the body'}: {cause}", param=place or None) from None


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def json_response(value: object, status: int = 200) -> Response:
    return Response(_encode(value), status, media_type="application/json")


def event(data: object, name: str | None = None) -> str:
    """One server-sent event, with its data as JSON."""
    return f"event: {name}\ndata: {_encode(data)}\n\n" if name else f"data: {_encode(data)}\n\n"


class EventStream(Response):
    """Sends each string as it comes. If the iterator raises, the stream ends with the dialect's error event."""

    def __init__(self, events: AsyncIterator[str]) -> None:
        self._events = events
        self.background = None
        self.status_code = 200
        self.media_type = EVENT_STREAM
        # The second header keeps nginx from holding the stream back.
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for text in self._events:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        await send({"type": "http.response.body"})
