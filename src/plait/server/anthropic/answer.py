"""An answer as Anthropic's message, and as its events."""

import json
from collections.abc import Iterator
from types import MappingProxyType

from plait.engine.results import LogProb, Piece, Reply, Usage
from plait.server.blocks import Block, BlockWriter
from plait.server.generation import Generation
from plait.server.openai.choices import Json
from plait.server.wire import new_id

_STOP_REASONS = MappingProxyType(
    {"tool_calls": "tool_use", "length": "max_tokens", "context": "model_context_window_exceeded"}
)
# The type of each kind of block's delta, and the field that holds its text.
_DELTAS = MappingProxyType(
    {
        "reasoning": ("thinking_delta", "thinking"),
        "text": ("text_delta", "text"),
        "call": ("input_json_delta", "partial_json"),
    }
)


class MessageWriter(BlockWriter):
    def __init__(self, generation: Generation, model: str, shows_thinking: bool) -> None:
        super().__init__(generation)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._shows_thinking = shows_thinking
        self._content: list[Json] = []

    def began(self) -> Iterator[Json]:
        usage = _usage(Usage(self.generation.prompt_tokens, self.generation.requests[0].cached_tokens, 0))
        message: Json = {**self._head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": message}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._as_content(block)}

    def grew(self, block: Block, text: str, logprobs: list[LogProb]) -> Iterator[Json]:
        if self._shows_thinking or block.kind != "reasoning":
            kind, name = _DELTAS[block.kind]
            yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}

    def closed(self, block: Block, cut_short: bool) -> Iterator[Json]:
        self._content.append(self._as_content(block))
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, reply: Reply) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": _ending(reply.choices[0]), "usage": _usage(reply.usage)}
        yield {"type": "message_stop"}

    def whole(self, reply: Reply) -> Json:
        return {**self._head, "content": self._content, **_ending(reply.choices[0]), "usage": _usage(reply.usage)}

    def _as_content(self, block: Block) -> Json:
        if call := block.call:
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(block.text or "{}")}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text if self._shows_thinking else "", "signature": ""}
        return {"type": "text", "text": block.text}


def _ending(answer: Piece) -> Json:
    if answer.finish_reason == "stop" and answer.stop is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": answer.stop}
    return {"stop_reason": _STOP_REASONS.get(str(answer.finish_reason), "end_turn"), "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """Unlike OpenAI's, this dialect's `input_tokens` leaves out what was cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
    }
