"""What no small model does on demand: reasoning, text and parallel calls in one answer, and a failure midway."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from plait.engine.options import SamplingOptions
from plait.engine.results import Piece, Reply, Timings, ToolCall, Usage
from plait.errors import NoRoomError
from plait.server.anthropic.answer import MessageWriter
from plait.server.responses.answer import ResponseWriter
from tests.server.process import Answer

CALLS = (ToolCall(0, "a", "f", '{"x": 1}'), ToolCall(1, "b", "f", "{}"))
WHOLE = Piece("Let me see.", [], None, 0, "tool_calls", "Hmm.", CALLS)
PIECES = [
    Piece("", [], None, 0, None, "Hm"),
    Piece("Let me", [], None, 0, None, "m."),
    Piece("", [], None, 0, None),
    Piece(" see.", [], None, 0, None, "", CALLS[:1]),
    Piece("", [], None, 0, "tool_calls", "", CALLS[1:]),
]


class Scripted:
    def __init__(self, steps):
        self.prompt_tokens = 5
        self.requests = [SimpleNamespace(cached_tokens=0, options=SamplingOptions())]
        self._steps = steps

    async def __aiter__(self):
        for step in self._steps:
            if isinstance(step, Exception):
                raise step
            yield step

    async def reply(self):
        return Reply([WHOLE], Usage(5, 0, 9), Timings(0, 1, 1))


def respond(writer, stream, sent):
    async def send(message):
        sent.append(message.get("body", b"").decode())

    async def run():
        await (await writer.response(stream))({"type": "http"}, None, send)

    asyncio.run(run())
    return Answer(200, {}, "".join(sent))


def test_a_message_keeps_its_blocks_apart():
    assert respond(MessageWriter(Scripted(PIECES), "m", True), False, []).json["content"] == [
        {"type": "thinking", "thinking": "Hmm.", "signature": ""},
        {"type": "text", "text": "Let me see."},
        {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}},
        {"type": "tool_use", "id": "b", "name": "f", "input": {}},
    ]
    texts = [""] * 4
    for event in respond(MessageWriter(Scripted(PIECES), "m", True), True, []).events:
        if event["type"] == "content_block_delta":
            _, text = event["delta"].values()
            texts[event["index"]] += text
    assert texts == ["Hmm.", "Let me see.", '{"x": 1}', "{}"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_keeps_its_items_apart(stream):
    answer = respond(ResponseWriter(Scripted(PIECES), "m", {}), stream, [])
    output = (answer.events[-1]["response"] if stream else answer.json)["output"]
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call", "function_call"]
    assert [item["content"][0]["text"] for item in output[:2]] == ["Hmm.", "Let me see."]
    assert [(item["call_id"], json.loads(item["arguments"])) for item in output[2:]] == [("a", {"x": 1}), ("b", {})]
    assert len({item["id"] for item in output}) == 4


def test_a_broken_stream_says_that_the_response_failed():
    sent = []
    with pytest.raises(NoRoomError):
        respond(ResponseWriter(Scripted([*PIECES[:2], NoRoomError("no room")]), "m", {}), True, sent)
    last = Answer(200, {}, "".join(sent)).events[-1]
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "no room")
