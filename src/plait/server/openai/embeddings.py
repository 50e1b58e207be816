"""/v1/embeddings."""

from base64 import b64encode
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from plait.engine.embedding import Floats, normalized
from plait.runtime.checks import whole
from plait.server.service import Served
from plait.server.wire import Body, json_response, parse

router = APIRouter()

Inputs = str | list[str] | list[int] | list[list[int]]


class EmbeddingRequest(Body):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False
    embd_normalize: Literal[-1, 2] = 2  # llama-server's: none, or Euclidean
    model: Any = None
    user: Any = None


@router.post("/v1/embeddings")
async def embeddings(request: Request, service: Served) -> Response:
    body = await parse(request, EmbeddingRequest)
    width = service.model.description.hidden_width
    dimensions = width if body.dimensions is None else whole("dimensions", body.dimensions, 1, width)
    vectors, tokens = await service.embed(listed(body.input), truncate=body.truncate)

    def respond() -> Response:
        kept = vectors[:, :dimensions]
        rows = normalized(kept) if body.embd_normalize == 2 else kept
        data = [
            {"object": "embedding", "index": index, "embedding": _encoded(row, body.encoding_format)}
            for index, row in enumerate(rows)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "model": service.name, "data": data, "usage": usage})

    return await service.work(respond)


def listed(given: Inputs) -> list[Any]:
    """A text or a list of token ids is one input."""
    return [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given


def _encoded(row: Floats, encoding: str) -> object:
    return b64encode(row.astype("<f4").tobytes()).decode() if encoding == "base64" else row.tolist()
