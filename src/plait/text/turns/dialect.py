"""What a template does with tools, found by rendering probes; and conversations rewritten to suit it."""

import hashlib
from dataclasses import dataclass
from typing import Any

from plait.errors import TemplateError
from plait.text.chat import ChatTemplate
from plait.text.turns.formats import CALL_FORMATS, GENERIC, Calls, Shape
from plait.text.turns.messages import Json, conversation, declarations
from plait.text.turns.parser import ReplyParser
from plait.text.turns.schemas import dumps

_INSTRUCTIONS = """You can call these tools:
<tools>
{tools}
</tools>
To call one, write its name and arguments as JSON, exactly like this:
{example}
Call a tool only when the user asks for what it does. Otherwise, and once you have its result, answer in words."""
_EXAMPLE = {"name": "tool_name", "arguments": {"parameter": "value"}}


@dataclass(frozen=True)
class Dialect:
    """The format of a model's calls, and which parts of a conversation its template writes itself."""

    calls: Calls
    writes_tools: bool
    writes_calls: bool
    writes_system: bool

    def adapt(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """The messages and the tools to give the template. What it would leave out goes into the messages' text."""
        if self.writes_calls:
            messages = [self._fitted(message) for message in messages]
            messages = _one_at_a_time(messages) if self.calls.separator is None else messages
        else:
            messages = [self._spelled(message) for message in messages]
            messages = messages if self.writes_tools else _results_as_user(messages)
        if self.writes_tools or not tools:
            return messages, tools
        listed = "\n".join(dumps(tool["function"]) for tool in tools)
        text = _INSTRUCTIONS.format(tools=listed, example=self._written([_EXAMPLE]))
        first, *rest = messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest], []
        if self.writes_system:
            return [{"role": "system", "content": text}, *messages], []
        return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest], []

    def _fitted(self, message: Json) -> Json:
        if message["role"] == "tool":
            return {**message, "tool_call_id": self._id(message["tool_call_id"])}
        if "tool_calls" not in message:
            return message
        message = {**message, "tool_calls": [{**call, "id": self._id(call["id"])} for call in message["tool_calls"]]}
        if not self.calls.prose and message["content"]:
            both = f"{message.get('reasoning_content', '')}\n\n{message['content']}".lstrip()
            message.update(content="", reasoning_content=both, thinking=both)
        return message

    def _id(self, given: str) -> str:
        if self.calls.id_length in (None, len(given)):
            return given
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[: self.calls.id_length]

    def _spelled(self, message: Json) -> Json:
        """The message with its calls written into its content."""
        if "tool_calls" not in message:
            return message
        written = self._written([call["function"] for call in message["tool_calls"]])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**rest, "content": f"{message['content']}\n{written}".lstrip()}

    def _written(self, functions: list[Any]) -> str:
        calls = self.calls
        each = (calls.head.replace("NAME", one["name"]) + dumps(one["arguments"]) + calls.tail for one in functions)
        return calls.open + (calls.separator or "").join(each) + calls.close


def find_dialect(template: ChatTemplate) -> Dialect:
    """A template's format is the one whose parser reads back a call that it rendered."""

    def render(messages: list[Json], **variables: Any) -> str:
        try:
            return template.render(conversation(messages), **variables)
        except TemplateError:
            return ""

    name, arguments = "probe_tool", {"count": 1, "word": "probe"}
    described = {"count": {"type": "integer", "description": ""}, "word": {"type": "string", "description": ""}}
    schema = {"type": "object", "properties": described, "required": [*described]}
    tools = declarations([{"name": name, "parameters": schema}])
    user = {"role": "user", "content": "Hello"}
    calling = {"role": "assistant", "tool_calls": [{"id": "probe0001", "name": name, "arguments": arguments}]}

    prompt = render([user], tools=tools)
    system = "probe_system" in render([{"role": "system", "content": "probe_system"}, user])
    listed = name in prompt
    turn = render([user, calling], tools=tools, add_generation_prompt=False).rpartition("Hello")[2]
    for calls in CALL_FORMATS:
        *_, found = ReplyParser(Shape(calls=calls, tools={name: schema})).push(turn, last=True)
        if found == [(name, dumps(arguments))] and (listed or calls.is_json):
            return Dialect(calls, writes_tools=listed, writes_calls=True, writes_system=system)
    # Some tell the model how to call, but cannot write a call themselves.
    for calls in CALL_FORMATS:
        if listed and name not in turn and calls.is_json and calls.triggers[0] in prompt:
            return Dialect(calls, writes_tools=True, writes_calls=False, writes_system=system)
    return Dialect(GENERIC, writes_tools=False, writes_calls=False, writes_system=system)


def _one_at_a_time(messages: list[Json]) -> list[Json]:
    """Parallel calls as a turn for each, followed by its result."""
    result: list[Json] = []
    pending: dict[str, Json] = {}
    for message in messages:
        if message["role"] != "tool":
            result += pending.values()
            pending = {}
        elif message["tool_call_id"] in pending:
            result.append(pending.pop(message["tool_call_id"]))
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            result.append(message)
            continue
        pending = {call["id"]: {"role": "assistant", "content": "", "tool_calls": [call]} for call in calls}
        pending[calls[0]["id"]] = {**message, "tool_calls": calls[:1]}
    return [*result, *pending.values()]


def _results_as_user(messages: list[Json]) -> list[Json]:
    """Results, and a user's message after them, as one user turn: some templates insist that roles alternate."""
    result: list[Json] = []
    texts: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            texts.append(f"<tool_response>\n{message['content']}\n</tool_response>")
        elif texts and message["role"] == "user":
            texts.append(message["content"])
        else:
            result += [{"role": "user", "content": "\n".join(texts)}, message] if texts else [message]
            texts = []
    return [*result, {"role": "user", "content": "\n".join(texts)}] if texts else result
