"""What generating gives back."""

from dataclasses import dataclass, field
from typing import Literal

# "stop": an end token or a stop string. "length": max_tokens. "context": the context is full.
# "tool_calls": as "stop", for an answer that calls tools.
FinishReason = Literal["stop", "tool_calls", "length", "context", "cancelled"]


@dataclass(frozen=True, slots=True)
class LogProb:
    """A token's natural log-probability under the model, before any bias, penalty or temperature."""

    token: int
    logprob: float
    bytes: bytes  # raw, so not always whole characters
    top: tuple["LogProb", ...] = ()  # the likeliest tokens at this place, likeliest first


@dataclass(frozen=True, slots=True)
class ToolCall:
    """Call number `index` of an answer. `arguments` is a JSON object's text."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(slots=True)
class Piece:
    """Some or all of answer number `index`. In a stream, `text` lags `tokens` while some of it is held back."""

    text: str
    tokens: list[int]
    logprobs: list[LogProb] | None
    index: int
    finish_reason: FinishReason | None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # each comes whole, in the piece that completes it
    stop: str | None = None  # the stop string that ended the answer


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt's, those that were already in memory
    output_tokens: int  # over all answers, end tokens included
    reasoning_tokens: int = 0  # of those, the ones that were reasoning
    image_tokens: int = 0  # of the prompt's, the rows of pictures
    # Guesses that speculation checked, and those that were right. They depend on timing, so `==` leaves them out.
    drafted_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Timings:
    queue_seconds: float  # until its first step, or the encoding of its pictures
    prompt_seconds: float  # from then to the first token
    output_seconds: float  # from the first token to the last


@dataclass(frozen=True)
class Reply:
    """A request's `n` answers. `text`, `tokens` and the like are the first one's."""

    choices: list[Piece]
    usage: Usage
    timings: Timings
    # If asked for, one for each row of the prompt. The first row and embedding rows have None.
    prompt_logprobs: list[LogProb | None] | None = None

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.choices[0].tool_calls

    @property
    def tokens(self) -> list[int]:
        return self.choices[0].tokens

    @property
    def logprobs(self) -> list[LogProb] | None:
        return self.choices[0].logprobs

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.choices[0].finish_reason

    @property
    def prompt_rate(self) -> float:
        """Prompt tokens computed a second."""
        return _rate(self.usage.prompt_tokens - self.usage.cached_tokens, self.timings.prompt_seconds)

    @property
    def output_rate(self) -> float:
        """Tokens generated a second, leaving out the first, which came with the prompt."""
        return _rate(self.usage.output_tokens - 1, self.timings.output_seconds)

    def __str__(self) -> str:
        return self.text


def _rate(count: int, seconds: float) -> float:
    return count / seconds if count > 0 and seconds > 0 else 0.0
