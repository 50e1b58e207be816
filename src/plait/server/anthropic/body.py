"""The body of /v1/messages, and the job that it asks for."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from plait.server.blocks import OneAnswer
from plait.server.conversation import Conversation, Recorded, Said, function_tool
from plait.server.failures import Failure
from plait.server.job import Chat, Job, effort_variables
from plait.server.wire import Body
from plait.text.tokenizer import Tokenizer

# Claude Code opens its system prompt with this. It differs in every request, so nothing after it would be cached.
_BILLING_NOTE = re.compile(r"\Ax-anthropic-billing-header:(?: \w+=[^;\s]*;)*\s*")


class Text(Recorded):
    type: Literal["text"]
    text: str


Texts = str | list[Annotated[Text, Field(discriminator="type")]]


class Source(Recorded):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class Image(Recorded):
    type: Literal["image"]
    source: Source


class PastThinking(Recorded):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Recorded):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Recorded):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[Text | Image, Field(discriminator="type")]] | None = None
    is_error: bool | None = None


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[Annotated[Text | Image | PastThinking | ToolUse | ToolResult, Field(discriminator="type")]]

    def add_to(self, conversation: Conversation) -> None:
        for block in self.content if isinstance(self.content, list) else [Text(type="text", text=self.content)]:
            match self.role, block:
                case _, Text() | Image() as part:
                    conversation.say(self.role, _said(part))
                case "assistant", PastThinking(thinking=thinking):
                    conversation.think(thinking)
                case "assistant", ToolUse() as call:
                    conversation.call(call.id, call.name, call.input)
                case "user", ToolResult() as result:
                    flag = ["The tool failed."] if result.is_error else []
                    content = result.content or ""
                    said = [content] if isinstance(content, str) else [_said(part) for part in content]
                    conversation.result(result.tool_use_id, [*flag, *said])
                case _:
                    raise Failure(400, f"messages: a {block.type} block cannot be in a message of role {self.role}")


class Tool(Body):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: Literal[False] | None = None
    allowed_callers: list[Literal["direct"]] | None = None
    cache_control: Any = None
    eager_input_streaming: Any = None

    @model_validator(mode="before")
    @classmethod
    def _is_the_clients_own(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") not in (None, "custom"):
            raise ValueError(f"the built-in tool {given['type']!s:.100} is not supported")
        return given

    def as_function(self) -> dict[str, Any]:
        lines = [self.description] if self.description else []
        lines += [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples or ()]
        return function_tool(self.name, "\n".join(lines) or None, self.input_schema, self.strict)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def as_chat(self) -> str | dict[str, Any]:
        if (self.type == "tool") != (self.name is not None):
            raise Failure(400, 'tool_choice takes a name if, and only if, its type is "tool"')
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: Literal["summarized", "omitted"] | None = None


class Format(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    format: Format | None = None
    effort: str | None = None


class KeepThinking(Body):
    """The one edit of the context that changes nothing."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class ContextManagement(Body):
    edits: list[Annotated[KeepThinking, Field(discriminator="type")]] | None = None


class MessagesBody(OneAnswer):
    messages: list[Message] = Field(min_length=1)
    system: Texts | None = None
    stop_sequences: list[str] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the older name of output_config.format
    context_management: ContextManagement | None = None
    # These steer caching, routing and billing.
    cache_control: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    speed: Any = None

    @property
    def shows_thinking(self) -> bool:
        return self.thinking is None or self.thinking.display != "omitted"

    def job(self, tokenizer: Tokenizer) -> Job:
        options = self.options(tokenizer)
        if self.stop_sequences:
            options["stop"] = self.stop_sequences
        if shape := self.output_config.format or self.output_format:
            options["json_schema"] = shape.json_schema
        return Job([self.chat()], options)

    def chat(self) -> Chat:
        conversation = Conversation()
        for text in _texts(self.system):
            if instruction := _BILLING_NOTE.sub("", text):
                conversation.say("system", instruction)
        for message in self.messages:
            message.add_to(conversation)
        variables = effort_variables(self.output_config.effort)
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        choice = self.tool_choice
        return Chat(
            conversation.messages(),
            tools=[tool.as_function() for tool in self.tools or ()] or None,
            tool_choice=choice.as_chat() if choice else None,
            parallel_tool_calls=False if choice and choice.disable_parallel_tool_use else None,
            template_kwargs=variables | (self.chat_template_kwargs or {}),
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
        )


def _said(block: Text | Image) -> Said:
    return block.text if isinstance(block, Text) else block.model_dump()


def _texts(content: Texts | None) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content or ()]
