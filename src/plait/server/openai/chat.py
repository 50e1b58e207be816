"""/v1/chat/completions."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from plait.engine.results import LogProb, Piece, ToolCall
from plait.errors import InputError
from plait.server.job import Chat, Job, effort_variables
from plait.server.openai.choices import CompletionRequest, Json, Writer, finite
from plait.server.service import Served
from plait.server.wire import parse

router = APIRouter()


class ChatRequest(CompletionRequest):
    messages: list[Json]
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    thinking_budget_tokens: int = Field(
        -1, validation_alias=AliasChoices("thinking_budget_tokens", "reasoning_budget_tokens")
    )
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat(self) -> Chat:
        variables = effort_variables(self.reasoning_effort) | (self.chat_template_kwargs or {})
        closed = not (self.add_generation_prompt or self.continue_final_message)
        if closed:
            variables["add_generation_prompt"] = False
        return Chat(
            self.messages,
            self.tools or None,
            self.tool_choice,
            self.parallel_tool_calls,
            prefill=False if closed else None,
            template_kwargs=variables,
            unparsed=self.reasoning_format == "none",
            reasoning_budget=None if self.thinking_budget_tokens == -1 else self.thinking_budget_tokens,
        )


@router.post("/v1/chat/completions")
@router.post("/chat/completions")
async def chat_completions(request: Request, service: Served) -> Response:
    body = await parse(request, ChatRequest)
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs to be true")
    options = await service.work(lambda: body.options(service.model.tokenizer))
    options["logprobs"] = body.top_logprobs if body.logprobs else None
    generation = await service.start(Job([body.chat()], options))
    return await _ChatWriter(service, generation).respond(body)


class _ChatWriter(Writer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, answer: Piece) -> Json:
        message: Json = {"role": "assistant", "content": answer.text or (None if answer.tool_calls else "")}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.tool_calls:
            message["tool_calls"] = [_call(call) for call in answer.tool_calls]
        return {"message": message, "logprobs": _logprobs(answer)}

    async def opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def delta(self, piece: Piece) -> Json | None:
        delta: Json = {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.text:
            delta["content"] = piece.text
        if piece.tool_calls:
            delta["tool_calls"] = [{"index": call.index, **_call(call)} for call in piece.tool_calls]
        if delta or piece.logprobs or piece.finish_reason:
            return {"delta": delta, "logprobs": _logprobs(piece)}
        return None


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _logprobs(piece: Piece) -> Json | None:
    if piece.logprobs is None:
        return None
    return {"content": [logprob_entry(entry) for entry in piece.logprobs]}


def logprob_entry(entry: LogProb) -> Json:
    return _token(entry) | {"top_logprobs": list(map(_token, entry.top))}


def _token(entry: LogProb) -> Json:
    text = entry.bytes.decode(errors="replace")
    return {"id": entry.token, "token": text, "logprob": finite(entry), "bytes": list(entry.bytes)}
