"""One answer as a run of blocks that open, grow and close, as Anthropic and the Responses API both send it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from fastapi import Response

from plait.engine.results import LogProb, Piece, Reply, ToolCall
from plait.server.failures import Failure, as_failure
from plait.server.generation import Generation
from plait.server.openai.choices import Json
from plait.server.sampling import Sampled
from plait.server.wire import EventStream, event, json_response

Kind = Literal["reasoning", "text", "call"]


class OneAnswer(Sampled):
    """What the two dialects' bodies share. Neither has a place for a second answer or for the prompt's scores."""

    stream: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    n: Literal[1] = 1
    n_cmpl: Literal[1] = 1
    logprobs: Literal[False] = False
    prompt_logprobs: None = None


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCall | None
    parts: list[str] = field(default_factory=list)
    logprobs: list[LogProb] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The reasoning, the text or the call's arguments, so far."""
        return "".join(self.parts)


class BlockWriter(ABC):
    """A dialect says which events go with each step. An answer that is not streamed takes the same steps unheard."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self._block: Block | None = None
        self._unsent: list[LogProb] = []

    @abstractmethod
    def began(self) -> Iterable[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str, logprobs: list[LogProb]) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, block: Block, cut_short: bool) -> Iterable[Json]: ...

    @abstractmethod
    def ended(self, reply: Reply) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self, reply: Reply) -> Json:
        """The answer as one object, once every block has closed."""

    def failed(self, failure: Failure) -> Iterable[Json]:
        """What comes before the error event that ends a broken stream."""
        return ()

    def encode(self, events: Iterable[Json]) -> str:
        return "".join(event(data, data["type"]) for data in events)

    async def response(self, stream: bool) -> Response:
        if stream:
            return EventStream(self._stream())
        reply = await self.generation.reply()
        for _ in self._write(reply.choices[0]):
            pass
        return json_response(self.whole(reply))

    async def _stream(self) -> AsyncIterator[str]:
        has_begun = False
        try:
            async for piece in self.generation:
                # Only with the first piece is it known how much of the prompt was cached.
                if not has_begun:
                    has_begun = True
                    yield self.encode(self.began())
                if text := self.encode(self._write(piece)):
                    yield text
        except Exception as error:
            if has_begun:
                yield self.encode(self.failed(as_failure(error)))
            raise
        yield self.encode(self.ended(await self.generation.reply()))

    def _write(self, piece: Piece) -> Iterator[Json]:
        # Text can be held back for some tokens, whose scores then wait for it.
        self._unsent += piece.logprobs or ()
        if piece.reasoning:
            yield from self._extend("reasoning", piece.reasoning)
        # An answer that says nothing still gets a block, since clients read the first one without looking.
        if piece.text or (piece.finish_reason and not self._block and not piece.tool_calls):
            yield from self._extend("text", piece.text)
        for call in piece.tool_calls:
            yield from self._extend("call", call.arguments, call)
        if piece.finish_reason and self._block:
            yield from self.closed(self._block, is_cut_short(piece) and not self._block.call)

    def _extend(self, kind: Kind, text: str, call: ToolCall | None = None) -> Iterator[Json]:
        block = self._block
        if block is None or block.kind != kind or call:
            if block:
                yield from self.closed(block, False)
            block = self._block = Block(block.index + 1 if block else 0, kind, call)
            yield from self.opened(block)
        logprobs: list[LogProb] = []
        if kind == "text":
            logprobs, self._unsent = self._unsent, []
        block.parts.append(text)
        block.logprobs += logprobs
        yield from self.grew(block, text, logprobs)


def is_cut_short(piece: Piece) -> bool:
    return piece.finish_reason not in ("stop", "tool_calls")
