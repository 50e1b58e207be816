"""/v1/systemone."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from plait.errors import InputError
from plait.media.picture import Picture
from plait.server.failures import Failure
from plait.server.service import Served
from plait.server.settings import MAX_IMAGES
from plait.server.wire import Body, json_response, parse

router = APIRouter()


class _SystemOne(Body):
    state: Any = None
    questions: dict[str, Any]
    files: list[str] = Field([], max_length=MAX_IMAGES)
    images: list[str] = Field([], max_length=MAX_IMAGES)
    model: Any = None


@router.post("/v1/systemone")
async def systemone(request: Request, service: Served) -> Response:
    body = await parse(request, _SystemOne)
    if not service.model.description.decision:
        raise Failure(501, f"{service.name} is not a decision model")
    sources = [*body.files, *body.images]
    state = await service.work(lambda: _without_images(body.state, sources))
    if len(sources) > MAX_IMAGES:
        raise InputError(f"a request may have at most {MAX_IMAGES} images")
    pictures = await service.work(lambda: [Picture.inline(text, f"image {n}") for n, text in enumerate(sources, 1)])
    answers, tokens = await service.decide(state, body.questions, pictures)
    name = body.model if isinstance(body.model, str) else service.name
    return json_response({"model": name, "answers": answers, "usage": {"input_tokens": tokens, "output_tokens": 0}})


def _without_images(state: Any, sources: list[Any]) -> Any:
    """A state may be chat messages, bare or under "messages". Their `image_url` parts move to `sources`."""
    messages = state.get("messages") if isinstance(state, dict) else state
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and isinstance(parts := message.get("content"), list):
            message["content"] = []
            for part in parts:
                if isinstance(part, dict) and part.get("type") == "image_url":
                    image = part.get("image_url")
                    sources.append(image.get("url") if isinstance(image, dict) else image)
                else:
                    message["content"].append(part)
    return state
