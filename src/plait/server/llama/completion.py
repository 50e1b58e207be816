"""/completion and /infill."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from plait.engine.prompt import PromptLike
from plait.engine.results import Piece
from plait.errors import InputError
from plait.media.picture import Picture
from plait.runtime.checks import whole
from plait.server.generation import Generation, timings
from plait.server.job import Job
from plait.server.llama.props import MEDIA_MARKER, generation_settings
from plait.server.openai.chat import logprob_entry
from plait.server.openai.choices import CompletionRequest, Json
from plait.server.service import Served, Service
from plait.server.settings import MAX_IMAGES
from plait.server.wire import Body, EventStream, event, json_response, parse
from plait.text.infill import infill_prompt

router = APIRouter()


class _Common(CompletionRequest):
    n_probs: int = 0
    return_tokens: bool = False
    timings_per_token: bool = False
    response_fields: list[str] = Field([], max_length=256)


class _Completion(_Common):
    prompt: Any

    def prompts(self) -> list[PromptLike]:
        """A list that holds a token id or embedding rows is one prompt; any other list is several."""
        given = self.prompt
        several = isinstance(given, list) and not any(isinstance(item, int) or _is_rows(item) for item in given)
        return [_parts(prompt) for prompt in (given if several else [given])]


class _File(Body):
    text: str
    filename: str = "tmp"
    time: Any = None  # when llama.vim gathered it


class _Infill(_Common):
    input_prefix: str
    input_suffix: str
    input_extra: list[_File] = Field([])
    prompt: str = ""


@router.post("/completion")
@router.post("/completions")
async def completion(request: Request, service: Served) -> Response:
    body = await parse(request, _Completion)
    return await _respond(service, body, await service.work(body.prompts))


@router.post("/infill")
async def infill(request: Request, service: Served) -> Response:
    body = await parse(request, _Infill)
    files = [(file.filename, file.text) for file in body.input_extra]
    tokenizer = service.model.tokenizer
    tokens = await service.work(
        lambda: infill_prompt(tokenizer, body.input_prefix, body.prompt, body.input_suffix, files)
    )
    return await _respond(service, body, [tokens])


def _is_rows(item: object) -> bool:
    return isinstance(item, dict) and item.keys() == {"embeddings"}


def _parts(prompt: object) -> list[Any]:
    return [part for item in (prompt if isinstance(prompt, list) else [prompt]) for part in _spelled_out(item)]


def _spelled_out(item: Any) -> list[Any]:
    if isinstance(item, str | int):
        return [item]
    if _is_rows(item):
        rows = item["embeddings"]
        if not (rows and isinstance(rows, list) and all(isinstance(row, list) for row in rows)):
            raise InputError("embeddings must be a list of rows, each a list of numbers")
        return [rows]
    known = isinstance(item, dict) and item.keys() <= {"prompt_string", "multimodal_data"}
    if known and isinstance(item.get("prompt_string"), str):
        return _with_media(item["prompt_string"], item.get("multimodal_data") or [])
    raise InputError('a prompt is made of text, token ids and {"embeddings": [[...], ...]}')


def _with_media(text: str, files: object) -> list[Any]:
    if not files:
        return [text]
    first, *rest = text.split(MEDIA_MARKER)
    if not isinstance(files, list) or len(files) != len(rest):
        raise InputError(f"multimodal_data must be a list of base64 images, one for each {MEDIA_MARKER} in the prompt")
    whole("the number of images", len(files), 1, MAX_IMAGES)
    parts: list[Any] = [first]
    for number, (file, after) in enumerate(zip(files, rest, strict=True), 1):
        parts += Picture.inline(file, f"image {number}"), after
    return parts


async def _respond(service: Service, body: _Common, prompts: Sequence[PromptLike]) -> Response:
    options = await service.work(lambda: body.options(service.model.tokenizer))
    if body.n_probs:
        options["logprobs"] = body.n_probs
    generation = await service.start(Job(prompts, options))
    writer = _Writer(service, body, generation)
    if body.stream:
        return EventStream(writer.events())
    answers = (await generation.reply()).choices
    return await service.work(lambda: json_response(writer.whole(answers)))


@dataclass
class _Tally:
    predicted: int = 0
    new_line: bool = False

    def add(self, piece: Piece) -> None:
        ended_by_token = piece.finish_reason == "stop" and not piece.tokens
        self.predicted += len(piece.tokens) + ended_by_token
        self.new_line = self.new_line or "\n" in piece.text


class _Writer:
    def __init__(self, service: Service, body: _Common, generation: Generation) -> None:
        self._service = service
        self._body = body
        self._generation = generation
        self._n = generation.requests[0].options.n
        self._tallies = [_Tally() for _ in range(self._n * len(generation.requests))]

    def whole(self, answers: Sequence[Piece]) -> Json | list[Json]:
        for number, request in enumerate(self._generation.requests):
            for piece in request.pieces:
                self._tallies[number * self._n + piece.index].add(piece)
        results = [self._final(answer, _content(answer, self._body.return_tokens)) for answer in answers]
        return results if len(results) > 1 else results[0]

    async def events(self) -> AsyncIterator[str]:
        async for piece in self._generation:
            self._tallies[piece.index].add(piece)
            if piece.text or piece.tokens:
                extra = {"timings": self._timings(piece.index)} if self._body.timings_per_token else {}
                yield event(self._counts(piece.index) | _content(piece, True) | {"stop": False} | extra)
            if piece.finish_reason:
                yield event(await self._service.work(partial(self._final, piece, {"content": "", "tokens": []})))

    def _counts(self, index: int) -> Json:
        return {
            "index": index,
            "id_slot": -1,
            "tokens_predicted": self._tallies[index].predicted,
            "tokens_evaluated": len(self._generation.requests[index // self._n].prompt),
        }

    def _timings(self, index: int) -> Json:
        return timings(self._generation.requests[index // self._n].reply(0))

    def _final(self, last: Piece, content: Json) -> Json:
        request = self._generation.requests[last.index // self._n]
        lora = (self._body.model_extra or {}).get("lora", [])
        result = self._counts(last.index) | content
        result |= {
            "stop": True,
            "model": self._service.name,
            "generation_settings": generation_settings(request.options) | {"stream": self._body.stream, "lora": lora},
            "prompt": b"".join(map(request.tokenizer.token_bytes, request.prompt.tokens)).decode(errors="replace"),
            "has_new_line": self._tallies[last.index].new_line,
            "truncated": last.finish_reason == "context",
            "stop_type": "word" if last.stop else "eos" if last.finish_reason == "stop" else "limit",
            "stopping_word": last.stop or "",
            "tokens_cached": request.cached_tokens,
            "timings": self._timings(last.index),
        }
        return _selected(result, self._body.response_fields) if self._body.response_fields else result


def _content(piece: Piece, with_tokens: bool) -> Json:
    content: Json = {"content": piece.text, "tokens": piece.tokens if with_tokens else []}
    if piece.logprobs:
        content["completion_probabilities"] = list(map(logprob_entry, piece.logprobs))
    return content


def _selected(result: Json, paths: Sequence[str]) -> Json:
    """The fields at paths such as "timings/prompt_n", named by their paths. One that is missing is left out."""
    found = {}
    for path in paths:
        value: Any = result
        for name in path.split("/"):
            if not isinstance(value, dict) or name not in value:
                break
            value = value[name]
        else:
            found[path] = value
    return found
