"""An answer as a response object, and as its events."""

import itertools
import time
from collections.abc import Iterable, Iterator
from types import MappingProxyType

from plait.engine.results import LogProb, Reply
from plait.server.blocks import Block, BlockWriter, is_cut_short
from plait.server.failures import Failure
from plait.server.generation import Generation, timings
from plait.server.openai.chat import logprob_entry
from plait.server.openai.choices import Json
from plait.server.wire import new_id

_ID_PREFIXES = MappingProxyType({"reasoning": "rs_", "text": "msg_", "call": "fc_"})
_EVENT_NAMES = MappingProxyType(
    {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
)


class ResponseWriter(BlockWriter):
    def __init__(self, generation: Generation, model: str, echo: Json) -> None:
        super().__init__(generation)
        options = generation.requests[0].options
        self._output: list[Json] = []
        self._response = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "temperature": options.temperature,
            "top_p": options.top_p,
            **echo,
        }
        self._item_id = ""
        self._numbers = itertools.count()

    def encode(self, events: Iterable[Json]) -> str:
        return super().encode({**data, "sequence_number": next(self._numbers)} for data in events)

    def began(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self._response}
        yield {"type": "response.in_progress", "response": self._response}

    def opened(self, block: Block) -> Iterator[Json]:
        self._item_id = new_id(_ID_PREFIXES[block.kind])
        item = self._item(block, "in_progress", [])
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if not block.call:
            yield self._event("content_part.added", block, part=_part(block))

    def grew(self, block: Block, text: str, logprobs: list[LogProb]) -> Iterator[Json]:
        yield self._event(f"{_EVENT_NAMES[block.kind]}.delta", block, delta=text, **_scores(block, logprobs))

    def closed(self, block: Block, cut_short: bool) -> Iterator[Json]:
        done, part = f"{_EVENT_NAMES[block.kind]}.done", _part(block)
        if block.call:
            yield self._event(done, block, name=block.call.name, arguments=block.text)
        else:
            yield self._event(done, block, text=block.text, **_scores(block, block.logprobs))
            yield self._event("content_part.done", block, part=part)
        item = self._item(block, "incomplete" if cut_short else "completed", [part])
        self._output.append(item)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def ended(self, reply: Reply) -> Iterator[Json]:
        response = self.whole(reply)
        yield {"type": f"response.{response['status']}", "response": response}

    def failed(self, failure: Failure) -> Iterator[Json]:
        error = {"code": "server_error", "message": failure.message}
        yield {"type": "response.failed", "response": {**self._response, "status": "failed", "error": error}}

    def whole(self, reply: Reply) -> Json:
        counts = reply.usage
        usage = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {"cached_tokens": counts.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": counts.output_tokens,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
            "total_tokens": counts.prompt_tokens + counts.output_tokens,
        }
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if is_cut_short(reply.choices[0]):
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {**self._response, **ending, "usage": usage, "timings": timings(reply)}

    def _event(self, kind: str, block: Block, **fields: object) -> Json:
        place = {} if block.call else {"content_index": 0}
        return {"type": f"response.{kind}", "item_id": self._item_id, "output_index": block.index, **place, **fields}

    def _item(self, block: Block, status: str, content: list[Json]) -> Json:
        item = {"id": self._item_id, "status": status}
        if call := block.call:
            return {**item, "type": "function_call", "call_id": call.id, "name": call.name, "arguments": block.text}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], **_scores(block, block.logprobs)}


def _scores(block: Block, logprobs: list[LogProb]) -> Json:
    return {"logprobs": [logprob_entry(entry) for entry in logprobs]} if block.kind == "text" else {}
