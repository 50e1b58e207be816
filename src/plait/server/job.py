"""The one request that every dialect translates to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from plait.engine.prompt import PromptLike
from plait.errors import InputError
from plait.media.parts import with_images
from plait.media.picture import Picture
from plait.server.settings import MAX_IMAGES


@dataclass(frozen=True)
class Chat:
    """A conversation, as `Model.chat` takes it: messages and tools in OpenAI's shapes."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    prefill: bool | None = None
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_budget: int | None = None
    unparsed: bool = False  # reasoning stays in the text, with its marks


@dataclass(frozen=True)
class Job:
    """Prompts to answer, usually one. Answer `j` to prompt `i` has the index `i * n + j`.

    `options` are fields of `SamplingOptions`, and `lora`, not yet checked; None leaves the server's default.
    `special` shows control tokens in the text.
    """

    prompts: Sequence[Chat | PromptLike]
    options: Mapping[str, Any] = field(default_factory=dict)
    special: bool = False


def opened(chat: Chat) -> Chat:
    """The chat with its pictures as bytes. A client's must pass here, as `Model.chat` would open a path."""
    numbers = count(1)

    def picture(source: object, name: str) -> Picture:
        if next(numbers) > MAX_IMAGES:
            raise InputError(f"a request may have at most {MAX_IMAGES} images")
        return Picture.inline(source, name)

    return replace(chat, messages=with_images(chat.messages, picture))


def effort_variables(effort: str | None) -> dict[str, Any]:
    """What a reasoning effort adds to `Chat.template_kwargs`."""
    if not effort:
        return {}
    return {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
