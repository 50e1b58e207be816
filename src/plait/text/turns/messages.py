"""Messages and tools in OpenAI's shape, checked and brought to the one shape that chat templates share."""

import json
import re
from collections.abc import Mapping
from reprlib import repr as short
from typing import Any, NamedTuple

from plait.errors import InputError, UnsupportedError
from plait.text.chat import checked_messages, plain
from plait.text.turns.formats import NAME
from plait.text.turns.schemas import loads

Json = dict[str, Any]

MAX_TOOLS = 512


class Choice(NamedTuple):
    """The tools that may be called, whether one must be, and whether there may be several calls."""

    allowed: list[str]
    required: bool
    parallel: bool


def conversation(messages: object, image: str | None = None) -> list[Json]:
    """Content is one string, arguments are objects, and every call and result has an id and a name.

    `image` is the text that stands for a part of that type.
    """
    result = checked_messages(messages)
    names: dict[str, str] = {}
    unanswered: list[str] = []
    for number, message in enumerate(result):
        message["content"] = _text(message.get("content", ""), number, image)
        if not isinstance(reasoning := message.get("reasoning_content", ""), str):
            raise InputError(f"the reasoning of message {number} must be text")
        if not reasoning:
            for key in ("reasoning_content", "reasoning", "thinking"):
                message.pop(key, None)
        if not isinstance(given := message.pop("tool_calls", []), list):
            raise InputError(f"the tool_calls of message {number} must be a list")
        if given:
            calls = message["tool_calls"] = [_call(call, number, index) for index, call in enumerate(given)]
            names.update((call["id"], call["function"]["name"]) for call in calls)
            unanswered = [call["id"] for call in reversed(calls)]
        if message["role"] == "developer":
            message["role"] = "system"
        elif message["role"] == "tool":
            in_order = unanswered.pop() if unanswered else ""
            answered = message["tool_call_id"] = str(message.get("tool_call_id") or in_order)
            if answered in names:
                message.setdefault("name", names[answered])
    return result


def declarations(tools: object) -> list[Json]:
    """Each tool as {"type": "function", "function": {...}}, with a name, a description and parameters."""
    if not isinstance(tools, list | tuple | None):
        raise InputError("tools must be a list of JSON schemas")
    if len(tools or ()) > MAX_TOOLS:
        raise InputError(f"a request takes at most {MAX_TOOLS} tools")
    functions: dict[str, Json] = {}
    for number, tool in enumerate(plain(tools) or ()):
        if isinstance(tool, dict) and tool.get("type", "function") != "function":
            raise UnsupportedError(f"tool {number} has the type {short(tool['type'])}; only functions are supported")
        function = {key: value for key, value in _function(tool).items() if value is not None and key != "type"}
        name = function.get("name")
        if not isinstance(name, str) or not re.fullmatch(NAME + "{1,128}", name):
            raise InputError(f"tool {number} needs a name of 1 to 128 letters, digits and _.:/-, not {short(name)}")
        if name in functions:
            raise InputError(f"two tools are named {name}")
        function.setdefault("description", "")
        schema = function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}
        if _as_object(function) is None or not _describes_object(schema):
            raise InputError(f"the parameters of the tool {name} must be the JSON Schema of an object")
        functions[name] = function
    return [{"type": "function", "function": function} for function in functions.values()]


def chosen(choice: object, names: list[str], *, parallel: bool) -> Choice:
    """What `tool_choice` asks for. A tool that it names is called once, as in OpenAI's API."""
    if choice in (None, "auto", "none"):
        return Choice([] if choice == "none" else names, required=False, parallel=parallel)
    if choice == "required":
        if not names:
            raise InputError('tool_choice is "required", but there are no tools')
        return Choice(names, required=True, parallel=parallel)
    if (name := _function(choice).get("name")) is None:
        raise InputError(
            'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}, '
            f"not {short(choice)}"
        )
    if name not in names:
        raise InputError(f"tool_choice names {short(name)}, which is not one of the tools")
    return Choice([name], required=True, parallel=False)


def _as_object(given: object) -> Json | None:
    """A JSON object or its text as a dict; None for anything else, such as a dict that holds NaN."""
    try:
        value = loads(given if isinstance(given, str) else json.dumps(given))
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _describes_object(schema: object) -> bool:
    return (
        isinstance(schema, dict)
        and schema.get("type", "object") == "object"
        and isinstance(schema.get("properties", {}), dict)
        and isinstance(required := schema.get("required") or [], list)
        and all(isinstance(key, str) for key in required)
    )


def _function(item: object) -> Mapping[str, Any]:
    """A tool, a call or a choice may come with or without the wrapper round its function."""
    inner = item.get("function", item) if isinstance(item, Mapping) else None
    return inner if isinstance(inner, Mapping) else {}


def _text(content: str | list[Any] | Json, number: int, image: str | None) -> str:
    if isinstance(content, str):
        return content
    texts: list[str] = []
    after_text = False
    for item in content if isinstance(content, list) else [content]:
        part: Any = {"type": "text", "text": item} if isinstance(item, str) else item
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str) or (kind in ("text", "refusal") and not isinstance(part.get(kind), str)):
            raise InputError(
                f'the content of message {number} must be text or parts like {{"type": "text", "text": ""}}'
            )
        if kind in ("text", "refusal"):
            texts += "\n" * after_text, part[kind]
        elif kind == "image" and image:
            texts.append(image)
        else:
            raise UnsupportedError(f"message {number} has a part of type {short(kind)}; only text and images are read")
        after_text = kind != "image"
    return "".join(texts)


def _call(call: Any, number: int, index: int) -> Json:
    function = _function(call)
    name, arguments = function.get("name"), function.get("arguments") or {}
    if not isinstance(name, str):
        raise InputError(f"tool call {index} of message {number} needs a name")
    if (arguments := _as_object(arguments)) is None:
        raise InputError(f"the arguments of tool call {index} of message {number} must be a JSON object")
    own = str(call.get("id") or f"call_{number}_{index}")
    return {"id": own, "type": "function", "function": {"name": name, "arguments": arguments}}
