"""What changes the logits before any are cut: biases and the penalties on repetition."""

import math
from array import array
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from plait.engine.options import SamplingOptions
from plait.engine.sampling.filters import Logits

# DRY counts a repeat as at most this much longer than the allowed length.
DRY_MAX_EXCESS = 64
DRY_MAX_PENALTY = 1e30


class Adjuster(Protocol):
    """Follows one answer token by token. A mask is an adjuster that sets logits to minus infinity."""

    # If it only ever lowers logits, the most that it lowers at once. Otherwise, or if in doubt, infinity.
    reach: float

    def apply(self, logits: Logits) -> None:
        """Change the next token's logits in place."""

    def accept(self, token: int) -> None:
        """Take note of the token that was chosen."""


class Bias:
    def __init__(self, biases: Mapping[int, float]) -> None:
        self._tokens = np.array(list(biases), np.intp)
        self._values = np.array(list(biases.values()), np.float32)
        self.reach = len(biases) if max(biases.values()) <= 0 else math.inf

    def apply(self, logits: Logits) -> None:
        logits[self._tokens] += self._values

    def accept(self, token: int) -> None:
        pass


class Penalties:
    """The repeat, presence and frequency penalties, over the last `repeat_last_n` tokens."""

    def __init__(self, options: SamplingOptions, prompt: Sequence[int]) -> None:
        self._options = options
        self._recent = deque(prompt, options.repeat_last_n if options.repeat_last_n > 0 else None)
        self._counts = Counter(self._recent)
        lowers = options.repeat_penalty >= 1 and min(options.presence_penalty, options.frequency_penalty) >= 0
        self.reach = options.repeat_last_n if lowers and options.repeat_last_n > 0 else math.inf

    def apply(self, logits: Logits) -> None:
        options = self._options
        tokens = np.fromiter(self._counts, np.intp)
        counts = np.fromiter(self._counts.values(), np.float32)
        seen = logits[tokens]
        seen = np.where(seen > 0, seen / options.repeat_penalty, seen * options.repeat_penalty)
        logits[tokens] = seen - (counts * options.frequency_penalty + options.presence_penalty)

    def accept(self, token: int) -> None:
        if len(self._recent) == self._recent.maxlen:
            oldest = self._recent[0]
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]
        self._recent.append(token)
        self._counts[token] += 1


class Dry:
    """Penalises a token that would lengthen a repeat of earlier text, by more the longer that repeat is."""

    def __init__(self, options: SamplingOptions, prompt: Sequence[int], spell: Callable[[int], bytes]) -> None:
        self._options = options
        self._spell = spell
        self.reach = options.dry_penalty_last_n if options.dry_penalty_last_n > 0 else math.inf
        self._breakers = [text.encode() for text in options.dry_sequence_breakers]
        self._longest = options.dry_allowed_length + DRY_MAX_EXCESS
        self._history = array("i", prompt[: -self._longest])
        self._tail = b""  # enough text to see a breaker that is spread over tokens
        self._tail_size = max(map(len, self._breakers), default=1)
        self._unbroken = 0  # tokens since the last breaker
        for token in prompt[-self._longest :]:
            self.accept(token)

    def apply(self, logits: Logits) -> None:
        options = self._options
        for token, length in self._repeats().items():
            spelling = self._spell(token)
            if not any(breaker in spelling for breaker in self._breakers):
                penalty = options.dry_multiplier * options.dry_base ** (length - options.dry_allowed_length)
                logits[token] -= min(penalty, DRY_MAX_PENALTY)

    def accept(self, token: int) -> None:
        self._history.append(token)
        text = self._tail + self._spell(token)
        broken = any(breaker in text[max(len(self._tail) - len(breaker) + 1, 0) :] for breaker in self._breakers)
        self._unbroken = 0 if broken else self._unbroken + 1
        self._tail = text[-self._tail_size :]

    def _repeats(self) -> dict[int, int]:
        """For each token, the longest ending of the text that it has followed before, if long enough to count."""
        last_n = self._options.dry_penalty_last_n
        window = np.frombuffer(self._history[-last_n if last_n > 0 else 0 :], np.intc)
        repeats: dict[int, int] = {}
        followers = None
        for length in range(1, min(self._unbroken, self._longest, len(window)) + 1):
            if followers is None:
                followers = (window[:-1] == window[-1]).nonzero()[0] + 1
            else:
                followers = followers[(followers >= length) & (window[followers - length] == window[-length])]
            if not len(followers):
                break
            if length >= self._options.dry_allowed_length:
                repeats.update(dict.fromkeys(np.unique(window[followers]).tolist(), length))
        return repeats


def adjusters(
    options: SamplingOptions, prompt: Sequence[int], banned: Sequence[int], spell: Callable[[int], bytes]
) -> list[Adjuster]:
    """Those that the options turn on, in the order in which they apply."""
    found: list[Adjuster] = []
    if biases := {**options.logit_bias, **dict.fromkeys(banned, -np.inf)}:
        found.append(Bias(biases))
    for step in options.steps:
        if step == "penalties":
            found.append(Penalties(options, prompt))
        elif step == "dry":
            found.append(Dry(options, prompt, spell))
    return found
