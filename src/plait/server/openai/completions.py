"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from plait.engine.results import LogProb, Piece
from plait.server.generation import Generation
from plait.server.job import Job
from plait.server.openai.choices import CompletionRequest, Json, Writer, finite
from plait.server.service import Served, Service
from plait.server.wire import parse

router = APIRouter()


class TextRequest(CompletionRequest):
    prompt: str | list[str | int | list[str | int]]
    echo: bool = False
    logprobs: int | bool = False

    def prompts(self) -> Sequence[Any]:
        """A list that holds a token id is one prompt; any other list is several."""
        one = isinstance(self.prompt, str) or any(isinstance(item, int) for item in self.prompt)
        return [self.prompt] if one else self.prompt


@router.post("/v1/completions")
async def completions(request: Request, service: Served) -> Response:
    body = await parse(request, TextRequest)
    options = await service.work(lambda: body.options(service.model.tokenizer))
    if body.logprobs is not False:
        options["logprobs"] = int(body.logprobs)
        options["prompt_logprobs"] = options["logprobs"] if body.echo else None
    prompts = body.prompts()
    generation = await service.start(Job(prompts, options))
    return await _TextWriter(service, generation, prompts if body.echo else None).respond(body)


class _TextWriter(Writer):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, generation: Generation, echoed: Sequence[Any] | None) -> None:
        super().__init__(service, generation)
        self._tokenizer = service.model.tokenizer
        self._echoed = echoed
        answers = len(generation.requests) * self._n
        self._offsets = [0] * answers  # the characters of each answer so far
        self._decoders = [self._tokenizer.decoder() for _ in range(answers)]

    def whole(self, answer: Piece) -> Json:
        if self._echoed is None:
            return self._continuation(answer)
        first, rest = self._echo(answer.index, self._echoed), self._continuation(answer)
        logprobs = first["logprobs"] and {name: own + rest["logprobs"][name] for name, own in first["logprobs"].items()}
        return {"text": first["text"] + rest["text"], "logprobs": logprobs}

    async def opening(self, index: int) -> Json | None:
        echoed = self._echoed
        return None if echoed is None else await self._service.work(lambda: self._echo(index, echoed))

    def delta(self, piece: Piece) -> Json | None:
        return self._continuation(piece) if piece.text or piece.logprobs or piece.finish_reason else None

    def _echo(self, index: int, prompts: Sequence[Any]) -> Json:
        prompt, request = prompts[index // self._n], self._generation.requests[index // self._n]
        tokens, tokenizer = request.prompt.tokens, self._tokenizer
        text = prompt if isinstance(prompt, str) else self._service.model.detokenize(tokens)
        self._offsets[index] = len(text)
        if request.prompt_logprobs is None:
            return {"text": text, "logprobs": None}
        decoder, offsets, offset = tokenizer.decoder(continuing=False, special=True), [], 0
        for token in tokens:
            offsets.append(min(offset, len(text)))
            # A BOS that was added to the text takes up none of it.
            unwritten = not offset and token in tokenizer.frame.before and not text.startswith(self._name(token))
            offset += 0 if unwritten else len(decoder.push(token))
        return {"text": text, "logprobs": self._table(tokens, request.prompt_logprobs, offsets)}

    def _continuation(self, piece: Piece) -> Json:
        if piece.logprobs is None:
            return {"text": piece.text, "logprobs": None}
        index, entries, offsets = piece.index, list(piece.logprobs), []
        # Evaluation harnesses drop the last entry as the generated one, so it must be there even for an end token.
        ending = self._generation.requests[index // self._n].end_logprobs.get(index % self._n)
        if self._echoed is not None and piece.finish_reason and ending:
            entries.append(ending)
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(self._decoders[index].push(entry.token))
        return {"text": piece.text, "logprobs": self._table([entry.token for entry in entries], entries, offsets)}

    def _table(self, tokens: Sequence[int], entries: Sequence[LogProb | None], offsets: list[int]) -> Json:
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [entry and finite(entry) for entry in entries],
            "top_logprobs": [
                entry and {self._name(each.token): finite(each) for each in (*entry.top, entry)} for entry in entries
            ],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        """Part of a character is spelled as OpenAI spells it, which keeps such tokens apart as keys."""
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
