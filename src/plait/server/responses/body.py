"""The body of /v1/responses, and the job that it asks for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from plait.server.blocks import OneAnswer
from plait.server.conversation import Conversation, Recorded, Said, function_tool
from plait.server.failures import Failure
from plait.server.job import Chat, Job, effort_variables
from plait.server.wire import Body
from plait.text.tokenizer import Tokenizer


class Text(Recorded):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class Refusal(Recorded):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class Image(Recorded):
    type: Literal["input_image"]
    image_url: str


Texts = str | list[Annotated[Text | Refusal, Field(discriminator="type")]]
Content = str | list[Annotated[Text | Refusal | Image, Field(discriminator="type")]]


class Message(Recorded):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content

    def add_to(self, conversation: Conversation) -> None:
        for said in _said(self.content):
            conversation.say("system" if self.role == "developer" else self.role, said)


class PastReasoning(Recorded):
    type: Literal["reasoning"]
    content: Texts | None = None
    summary: Texts | None = None

    def add_to(self, conversation: Conversation) -> None:
        for text in _texts(self.content or self.summary):
            conversation.think(text)


class FunctionCall(Recorded):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def add_to(self, conversation: Conversation) -> None:
        conversation.call(self.call_id, self.name, self.arguments)


class FunctionOutput(Recorded):
    type: Literal["function_call_output"]
    call_id: str
    output: Content

    def add_to(self, conversation: Conversation) -> None:
        conversation.result(self.call_id, _said(self.output))


def _typed(item: object) -> object:
    """A message may leave out its type."""
    return {**item, "type": item.get("type") or "message"} if isinstance(item, dict) else item


Item = Annotated[
    Message | PastReasoning | FunctionCall | FunctionOutput, Field(discriminator="type"), BeforeValidator(_typed)
]


class Function(Body):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: Literal[False] | None = None
    output_schema: Any = None  # describes what the client will send back


class NamedChoice(Body):
    type: Literal["function"]
    name: str


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[NamedChoice]


class PlainFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextConfig(Body):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None
    verbosity: Literal["medium"] | None = None


class Reasoning(Body):
    effort: str | None = None
    # The reasoning is always given whole, so there is nothing for these to choose.
    summary: str | None = None
    generate_summary: str | None = None


class ResponsesBody(OneAnswer):
    input: str | Annotated[list[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    tools: list[Annotated[Function, Field(discriminator="type")]] = Field(default_factory=list)
    tool_choice: Annotated[NamedChoice | AllowedChoice, Field(discriminator="type")] | str = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig(format=PlainFormat(type="text"))
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field(default_factory=list)
    top_logprobs: int = 0
    metadata: dict[str, str] = Field(default_factory=dict)
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    # These steer bookkeeping, or built-in tools, of which there are none.
    client_metadata: Any = None
    stream_options: Any = None
    max_tool_calls: Any = None

    @field_validator("previous_response_id", "conversation", "prompt")
    @classmethod
    def _needs_storage(cls, _: object) -> None:
        raise ValueError("this server stores nothing, so send the whole conversation as input")

    def job(self, tokenizer: Tokenizer) -> Job:
        options = self.options(tokenizer)
        if self.max_output_tokens is not None:
            options["max_tokens"] = self.max_output_tokens
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            options["logprobs"] = self.top_logprobs
        match self.text.format:
            case SchemaFormat(json_schema=schema):
                options["json_schema"] = schema
            case PlainFormat(type="json_object"):
                options["json_mode"] = True
        return Job([self.chat()], options)

    def chat(self) -> Chat:
        conversation = Conversation()
        if self.instructions:
            conversation.say("system", self.instructions)
        if isinstance(self.input, str):
            conversation.say("user", self.input)
        else:
            for item in self.input:
                item.add_to(conversation)
        tools, choice = self._offered()
        return Chat(
            conversation.messages(),
            tools=[function_tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in tools] or None,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=effort_variables(self.reasoning.effort) | (self.chat_template_kwargs or {}),
            prefill=False,
        )

    def echo(self) -> dict[str, Any]:
        """The settings that a response repeats."""
        names = {"instructions", "tools", "tool_choice", "parallel_tool_calls", "text", "reasoning", "metadata"}
        names |= {"max_output_tokens", "top_logprobs", "truncation", "background", "previous_response_id"}
        return self.model_dump(include=names, by_alias=True)

    def _offered(self) -> tuple[list[Function], str | dict[str, Any]]:
        match self.tool_choice:
            case NamedChoice(name=name):
                return self.tools, {"type": "function", "function": {"name": name}}
            case AllowedChoice(mode=mode, tools=allowed):
                names = {tool.name for tool in allowed}
                if unknown := names - {tool.name for tool in self.tools}:
                    message = f"tool_choice allows {min(unknown)[:100]!r}, which is not among the tools"
                    raise Failure(400, message, param="tool_choice")
                return [tool for tool in self.tools if tool.name in names], mode
            case word:
                return self.tools, word


def _said(content: Content) -> list[Said]:
    if isinstance(content, str):
        return [content]
    return [part.model_dump() if isinstance(part, Image) else part.text for part in content]


def _texts(content: Texts | None) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content or ()]
