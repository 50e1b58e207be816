"""OpenAI's Responses API. Nothing is stored, so each request carries its whole conversation."""

from fastapi import APIRouter, Request, Response

from plait.server.responses.answer import ResponseWriter
from plait.server.responses.body import ResponsesBody
from plait.server.service import Served
from plait.server.wire import json_response, parse

router = APIRouter()


@router.post("/v1/responses")
@router.post("/responses")
async def responses(request: Request, service: Served) -> Response:
    body = await parse(request, ResponsesBody)
    job = await service.work(lambda: body.job(service.model.tokenizer))
    writer = ResponseWriter(await service.start(job), service.name, body.echo())
    return await writer.response(body.stream)


@router.post("/v1/responses/input_tokens")
async def input_tokens(request: Request, service: Served) -> Response:
    body = await parse(request, ResponsesBody)
    count = await service.count(await service.work(body.chat))
    return json_response({"object": "response.input_tokens", "input_tokens": count})
