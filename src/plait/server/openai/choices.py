"""What chat and text completions share: their parameters, and the objects that carry their choices."""

import time
from collections.abc import AsyncIterator
from typing import Any, ClassVar, Literal

from fastapi import Response
from pydantic import Field

from plait.engine.results import LogProb, Piece, Reply
from plait.errors import InputError
from plait.server.generation import Generation, timings
from plait.server.sampling import Sampled
from plait.server.service import Service
from plait.server.wire import Body, EventStream, event, json_response, new_id
from plait.text.tokenizer import Tokenizer

Json = dict[str, Any]


class StreamOptions(Body):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: Json | bool | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: Json | bool | None = Field(None, alias="schema")  # llama-server's short form


class CompletionRequest(Sampled):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text", schema=None)

    def options(self, tokenizer: Tokenizer) -> Json:
        options, wanted = super().options(tokenizer), self.response_format
        if "prompt_logprobs" in options:
            raise InputError("prompt_logprobs is not a supported parameter; use /v1/completions with echo and logprobs")
        if wanted.type == "text":
            return options
        schema = (wanted.json_schema or wanted).definition
        if "json_schema" in options:
            raise InputError("give response_format or json_schema, not both")
        if schema is None and wanted.type == "json_schema":
            raise InputError("response_format.json_schema.schema is missing")
        return options | ({"json_mode": True} if schema is None else {"json_schema": schema})


class Writer:
    """Writes a generation as one JSON object, or as a stream of chunks. A subclass shapes the choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, generation: Generation) -> None:
        self._service = service
        self._generation = generation
        self._n = generation.requests[0].options.n
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": service.name}

    def whole(self, answer: Piece) -> Json:
        raise NotImplementedError

    def delta(self, piece: Piece) -> Json | None:
        """None if the piece has nothing to show."""
        raise NotImplementedError

    async def opening(self, index: int) -> Json | None:
        """What an answer's stream begins with, ahead of its first piece."""
        raise NotImplementedError

    async def respond(self, body: CompletionRequest) -> Response:
        if body.stream:
            return EventStream(self._events(bool(body.stream_options.include_usage)))
        reply = await self._generation.reply()
        return await self._service.work(lambda: json_response(self._object(reply)))

    def _object(self, reply: Reply) -> Json:
        choices = [self.whole(answer) | _place(answer.index, answer) for answer in reply.choices]
        return {**self._head, "object": self.whole_object, "choices": choices, **_totals(reply)}

    async def _events(self, include_usage: bool) -> AsyncIterator[str]:
        head: Json = {**self._head, "object": self.chunk_object, **({"usage": None} if include_usage else {})}
        unfinished = len(self._generation.requests) * self._n
        opened: set[int] = set()
        async for piece in self._generation:
            chunks = []
            if piece.index not in opened:
                opened.add(piece.index)
                if opening := await self.opening(piece.index):
                    chunks.append({**head, "choices": [opening | _place(piece.index)]})
            if delta := self.delta(piece):
                chunks.append({**head, "choices": [delta | _place(piece.index, piece)]})
            unfinished -= piece.finish_reason is not None
            if not unfinished:
                totals = _totals(await self._generation.reply())
                if include_usage:
                    chunks.append({**head, "choices": [], **totals})
                else:
                    chunks[-1]["timings"] = totals["timings"]
            if chunks:
                yield "".join(map(event, chunks))
        yield "data: [DONE]\n\n"


def _place(index: int, piece: Piece | None = None) -> Json:
    reason = piece and piece.finish_reason
    return {"index": index, "finish_reason": "length" if reason == "context" else reason}


def _totals(reply: Reply) -> Json:
    usage = reply.usage
    images = {"image_tokens": usage.image_tokens} if usage.image_tokens else {}
    counts = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens, **images},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
    return {"usage": counts, "timings": timings(reply)}


def finite(entry: LogProb) -> float:
    """JSON has no -Infinity; this floor is OpenAI's."""
    return max(entry.logprob, -9999.0)
