"""Conversations to prompts, by the model's own chat template."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from plait.errors import InputError, TemplateError
from plait.text.masking import Mask, new_stamp
from plait.text.sandbox import Template
from plait.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

MAX_NESTING = 64
# Templates build markers out of roles, as in <|user|>, so a role is one word.
_ROLE = re.compile(r"[\w -]+")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    """Renders as transformers does. `source` replaces the model's own template."""

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        vocabulary = tokenizer.vocabulary
        self._tokenizer = tokenizer
        self._given = source
        self._sources = dict(vocabulary.templates) if source is None else {"default": source}
        if "default" not in self._sources:
            raise TemplateError(
                "the model has no chat template: give it one (--chat-template-file, or chat_template= in Python), "
                "or use a raw prompt"
            )
        self.source = self._sources["default"]
        self._templates = {"default": Template(self.source)}
        self._mask = Mask(vocabulary.markers, "\n".join(self._sources.values()))
        self._named = {role: vocabulary.piece(token) for role, token in vocabulary.named.items()}

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Message] | None = None,
        add_generation_prompt: bool = True,
        **options: Any,
    ) -> str:
        """The prompt as text, to look at. Tokenizing it would let a message forge control tokens: use `encode`."""
        return self._render(_inputs(messages, tools, add_generation_prompt, options))

    def encode(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Message] | None = None,
        add_generation_prompt: bool = True,
        **options: Any,
    ) -> list[int]:
        """The prompt's ids. Control tokens come only from the template's own text, BOS included."""
        return self._prompt(_inputs(messages, tools, add_generation_prompt, options))[1]

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None,
        variables: Mapping[str, Any],
        continued: str | None = None,
    ) -> tuple[str, list[int]]:
        """What `render` and `encode` give. It stops inside the last message if `continued` names a key of that."""
        generating = continued is None and variables.get("add_generation_prompt", True)
        inputs = _inputs(messages, tools, generating, variables)
        if continued is None:
            return self._prompt(inputs)
        # Digits come through any template unchanged, and keep it from trimming the text before them.
        last, end = inputs["messages"][-1], new_stamp()
        for key in last.keys() & (_REASONING_KEYS if continued in _REASONING_KEYS else {continued}):
            last[key] += end
        return self._prompt(inputs, end)

    def check_reads(self) -> None:
        """Refuse a template that would leave the conversation out of the prompt."""
        if "messages" not in self.source:
            raise TemplateError("the chat template never reads `messages`; give its Jinja text, not a name or a path")

    def _prompt(self, inputs: Mapping[str, Any], end: str | None = None) -> tuple[str, list[int]]:
        def render(variables: Mapping[str, Any]) -> str:
            text = self._render(variables)
            if end is not None and end not in text:
                raise TemplateError("the chat template leaves out the part of the last message that is to be continued")
            return text if end is None else text[: text.index(end)]

        return self._finish(*own_parts(self._tokenizer, self._mask, render, inputs))

    def _finish(self, text: str, parts: Sequence[str | int]) -> tuple[str, list[int]]:
        ids = self._tokenizer.encode_parts(parts)
        # Such a template is written for transformers' processors, which add a BOS that it leaves out.
        return text, self._tokenizer.opened(ids) if self._needs_parts else ids

    def _name(self, tools: object) -> str:
        return "tool_use" if tools is not None and "tool_use" in self._sources else "default"

    def _render(self, inputs: Mapping[str, Any]) -> str:
        messages = [
            {**message, "content": self._content(message["content"])} if "content" in message else message
            for message in inputs["messages"]
        ]
        return self._run({**inputs, "messages": messages})

    def _content(self, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) and self._needs_parts else content

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates read only lists of parts, and would drop a string without a word."""
        word = new_stamp()
        return (
            "image" in self.source
            and word not in self._probe(word)
            and word in self._probe([{"type": "text", "text": word}])
        )

    def _probe(self, content: object) -> str:
        try:
            return self._run(_inputs([{"role": "user", "content": content}], None, True, {}))
        except TemplateError:
            return ""

    def _run(self, inputs: Mapping[str, Any]) -> str:
        name = self._name(inputs["tools"])
        if name not in self._templates:
            self._templates[name] = Template(self._sources[name])
        return self._templates[name].render({**self._named, **inputs})


def own_parts(
    tokenizer: Tokenizer, mask: Mask, render: Callable[[Mapping[str, Any]], str], inputs: Mapping[str, Any]
) -> tuple[str, list[str | int]]:
    """The rendered text, and the same split at only those control markers that the template itself wrote."""
    text = render(inputs)
    parts = tokenizer.split(text)
    masked = {name: plain(value, mask.hide) for name, value in inputs.items()}
    if masked != inputs:
        # A second rendering, in which the inputs can form no marker, shows which ones are the template's.
        own = tokenizer.split(render(masked))
        if own[1::2] != parts[1::2]:
            parts = [mask.reveal(part) if isinstance(part, str) else part for part in own]
    return text, parts


def _inputs(messages: object, tools: object, add_generation_prompt: bool, options: Mapping[str, Any]) -> dict[str, Any]:
    """The template's variables, checked and copied."""
    if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
        raise InputError("tools must be a list of JSON schemas")
    return {
        "documents": None,
        **{name: plain(value) for name, value in options.items()},
        "messages": checked_messages(messages),
        "tools": plain(tools),
        "add_generation_prompt": bool(add_generation_prompt),
    }


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """A copy of the messages, each with a role, and without their nulls."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message, each with a role and content")
    return [_message(number, plain(message)) for number, message in enumerate(messages)]


def _message(number: int, message: object) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str) or not _ROLE.fullmatch(role):
        raise InputError(f'message {number} must be a dict whose "role" is a word such as "user"')
    if not isinstance(message.get("content"), str | list | dict | None):
        raise InputError(f"the content of message {number} must be text or a list of parts")
    # As in transformers: templates cope with a missing key but print a null, and read reasoning under two names.
    kept = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in kept:
            return {"thinking": kept[key], **kept, "reasoning_content": kept[key]}
    return kept


def plain(
    value: object, edit: Callable[[str], str] = str.__str__, depth: int = 0, what: str = "the conversation"
) -> Any:
    """A copy made of JSON's types alone, as any other object would hand the template its methods."""
    if depth > MAX_NESTING:
        raise InputError(f"{what} is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, str):
        return edit(value)
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {edit(str(key)): plain(item, edit, depth + 1, what) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, edit, depth + 1, what) for item in value]
    raise InputError(f"{what} can hold only text, numbers, lists and dicts, not {type(value).__name__}")
