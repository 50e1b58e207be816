"""The one request that every dialect translates to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from plait.engine.prompt import PromptLike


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


@dataclass(frozen=True)
class Job:
    """Prompts to answer, usually one. Answer `j` to prompt `i` has the index `i * n + j`.

    `options` are fields of `SamplingOptions`, not yet checked; None leaves the server's default.
    `special` shows control tokens in the text.
    """

    prompts: Sequence[Chat | PromptLike]
    options: Mapping[str, Any] = field(default_factory=dict)
    special: bool = False


def effort_variables(effort: str | None) -> dict[str, Any]:
    """What a reasoning effort adds to `Chat.template_kwargs`."""
    if not effort:
        return {}
    return {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
