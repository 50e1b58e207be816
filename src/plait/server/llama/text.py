"""/tokenize, /detokenize and /apply-template."""

from typing import Any

from fastapi import APIRouter, Request, Response

from plait.server.job import opened
from plait.server.openai.chat import ChatRequest
from plait.server.service import Served
from plait.server.wire import Body, json_response, parse

router = APIRouter()


class _Tokenize(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    model: Any = None


class _Detokenize(Body):
    tokens: list[int]
    model: Any = None


@router.post("/tokenize")
async def tokenize(request: Request, service: Served) -> Response:
    body, tokenizer = await parse(request, _Tokenize), service.model.tokenizer

    def respond() -> Response:
        ids = tokenizer.encode(body.content, add_special=body.add_special, parse_special=body.parse_special)
        if not body.with_pieces:
            return json_response({"tokens": ids})
        described = {token: {"id": token, "piece": _piece(tokenizer.token_bytes(token))} for token in set(ids)}
        return json_response({"tokens": [described[token] for token in ids]})

    return await service.work(respond)


@router.post("/detokenize")
async def detokenize(request: Request, service: Served) -> Response:
    body = await parse(request, _Detokenize)
    return json_response({"content": await service.work(lambda: service.model.detokenize(body.tokens))})


@router.post("/apply-template")
async def apply_template(request: Request, service: Served) -> Response:
    body = await parse(request, ChatRequest)

    def render() -> str:
        body.options(service.model.tokenizer)  # refuses what a chat would
        chat = opened(body.chat())
        text: str = service.model.chat_prompt(chat.messages, **service.chat_keywords(chat)).text
        return text

    return json_response({"prompt": await service.work(render)})


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)
