"""/embedding and /rerank."""

from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from plait.engine.embedding import Floats
from plait.errors import InputError
from plait.server.openai.embeddings import Inputs, listed
from plait.server.service import Served
from plait.server.wire import Body, json_response, parse

router = APIRouter()

# llama.cpp's norm 0 fills the range of a 16-bit integer.
INT16_PEAK = 32760


class _Embedding(Body):
    content: Inputs = Field(validation_alias=AliasChoices("content", "input"))
    embd_normalize: int = Field(2, ge=-1, le=64)
    encoding_format: Literal["float"] = "float"
    truncate: bool = False
    model: Any = None


class _Text(Body):
    text: str


class _Rerank(Body):
    query: str | _Text
    documents: list[str | _Text] | None = None  # Jina's format
    texts: list[str | _Text] | None = None  # TEI's
    top_n: int | None = Field(None, ge=0)
    return_text: bool = Field(False, validation_alias=AliasChoices("return_text", "return_documents"))
    truncate: bool = False
    model: Any = None


@router.post("/embedding")
@router.post("/embeddings")
async def embedding(request: Request, service: Served) -> Response:
    body = await parse(request, _Embedding)
    vectors, _ = await service.embed(listed(body.content), truncate=body.truncate)

    def respond() -> Response:
        rows = _scaled(vectors, body.embd_normalize).tolist()
        return json_response([{"index": index, "embedding": [row]} for index, row in enumerate(rows)])

    return await service.work(respond)


@router.post("/rerank")
@router.post("/reranking")
@router.post("/v1/rerank")
@router.post("/v1/reranking")
async def rerank(request: Request, service: Served) -> Response:
    body = await parse(request, _Rerank)
    if (body.documents is None) == (body.texts is None):
        raise InputError("give either documents or texts")
    query, *texts = (
        item if isinstance(item, str) else item.text for item in [body.query, *(body.documents or body.texts or ())]
    )
    scores, tokens = await service.rerank(query, texts, truncate=body.truncate)
    results: list[dict[str, Any]] = []
    for index in (-scores).argsort(kind="stable")[: body.top_n].tolist():
        score, text = float(scores[index]), {"text": texts[index]}
        if body.documents is None:
            results.append({"index": index, "score": score, **(text if body.return_text else {})})
        else:
            results.append(
                {"index": index, "relevance_score": score, **({"document": text} if body.return_text else {})}
            )
    if body.documents is None:
        return json_response(results)
    name = body.model if isinstance(body.model, str) else service.name
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"model": name, "object": "list", "usage": usage, "results": results})


def _scaled(vectors: Floats, norm: int) -> Floats:
    """-1 leaves the rows alone, 0 scales by the largest value, and any other is the p-norm."""
    if norm < 0:
        return vectors
    sizes = np.linalg.norm(vectors.astype(np.float64), norm or np.inf, axis=1, keepdims=True).clip(min=1e-12)
    scaled: Floats = (vectors / sizes * (1 if norm else INT16_PEAK)).astype(np.float32)
    return scaled
