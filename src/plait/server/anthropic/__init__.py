"""Anthropic's Messages API."""

from types import MappingProxyType
from typing import Any

from fastapi import APIRouter, Request, Response

from plait.server.anthropic.answer import MessageWriter
from plait.server.anthropic.body import MessagesBody
from plait.server.failures import Failure
from plait.server.service import Served
from plait.server.wire import json_response, parse

_ERROR_TYPES = MappingProxyType(
    {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        500: "api_error",
        503: "overloaded_error",
    }
)

router = APIRouter()


@router.post("/v1/messages")
async def messages(request: Request, service: Served) -> Response:
    body = await parse(request, MessagesBody)
    job = await service.work(lambda: body.job(service.model.tokenizer))
    writer = MessageWriter(await service.start(job), service.name, body.shows_thinking)
    return await writer.response(body.stream)


@router.post("/v1/messages/count_tokens")
async def count_tokens(request: Request, service: Served) -> Response:
    body = await parse(request, MessagesBody)
    count = await service.count(await service.work(body.chat))
    return json_response({"input_tokens": count})


def error_shape(failure: Failure) -> dict[str, Any]:
    # This dialect has no error codes, so its clients know a full context by these words.
    prefix = "prompt is too long: " if failure.code == "context_length_exceeded" else ""
    kind = _ERROR_TYPES.get(failure.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": prefix + failure.message}}
