"""Gathers a history that arrives as a run of blocks, as Anthropic's and the Responses API's do, into chat messages."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from pydantic import ConfigDict

from plait.server.wire import Body

# Text, or an image part in any shape that `Model.chat` takes.
Said = str | dict[str, Any]


class Recorded(Body):
    """A part of the history. Clients send it back with ids, statuses and annotations, which no prompt shows."""

    model_config = ConfigDict(extra="ignore")


@dataclass
class _Turn:
    role: str
    said: list[Said] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    result_of: str | None = None

    def message(self) -> dict[str, Any]:
        optional = {
            "reasoning_content": _joined(self.reasoning),
            "tool_calls": self.calls,
            "tool_call_id": self.result_of,
        }
        given = {name: value for name, value in optional.items() if value}
        return {"role": self.role, "content": self._content(), **given}

    def _content(self) -> str | list[Said]:
        parts: list[Said] = []
        for is_text, run in groupby(self.said, lambda part: isinstance(part, str)):
            said = list(run)
            parts += [_joined(list(map(str, said)))] if is_text else said
        return parts if any(isinstance(part, dict) for part in parts) else _joined(list(map(str, parts)))


class Conversation:
    """Neighbouring blocks of one role make one message, as many templates insist that the roles alternate."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def say(self, role: str, said: Said) -> None:
        self._turn(role).said.append(said)

    def think(self, text: str) -> None:
        self._turn("assistant").reasoning.append(text)

    def call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        function = {"name": name, "arguments": arguments}
        self._turn("assistant").calls.append({"id": call_id, "type": "function", "function": function})

    def result(self, call_id: str, said: list[Said]) -> None:
        self._turns.append(_Turn("tool", said, result_of=call_id))

    def messages(self) -> list[dict[str, Any]]:
        return [turn.message() for turn in self._turns]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def function_tool(name: str, description: str | None, parameters: object, strict: bool | None) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def _joined(texts: list[str]) -> str:
    return "\n\n".join(text for text in texts if text)
