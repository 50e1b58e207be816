"""The rules that a batch must keep. Kernels have no bounds checks, so these are all that guards them."""

from collections.abc import Sequence

import numpy as np

from plait.batch import MAX_INT, Span, token_positions
from plait.errors import BatchError, ContextLengthError, InputError
from plait.graph.step import Ints
from plait.memory.history import History
from plait.models.description import Description


def whole(name: str, value: object, low: int = 0, high: int = MAX_INT) -> int:
    """An argument that must be an integer from `low` to `high`."""
    if isinstance(value, (int, np.integer)) and not isinstance(value, bool) and low <= value <= high:
        return int(value)
    raise InputError(f"{name} must be a whole number from {low} to {high}, not {value!r}")


class Rules:
    """One model's limits, read once because every span of every step is held to them."""

    def __init__(self, description: Description, sequences: int) -> None:
        self.sequences = sequences
        self.vocab_size = description.vocab_size
        self.input_width = description.input_width
        self.tag_count = description.tag_count
        self.multi_axis = description.multi_axis
        self.causal = description.causal
        self.position_count = description.max_position or MAX_INT

    def check_contents(self, spans: Sequence[Span]) -> None:
        """Refuse what is wrong whatever the memory holds."""
        if not spans:
            raise BatchError("the batch is empty")
        for number, span in enumerate(spans):
            if problem := self.problem(span):
                raise BatchError(f"span {number}: {problem}")

    def problem(self, span: Span) -> str | None:
        for seq in span.seqs:
            if not 0 <= seq < self.sequences:
                return f"sequence {seq} is out of range: this context has sequences 0 to {self.sequences - 1}"
        for token in span.tokens or ():
            if not 0 <= token < self.vocab_size:
                return f"token {token} is out of range: the vocabulary has tokens 0 to {self.vocab_size - 1}"
        if span.embeddings is not None:
            if (width := span.embeddings.shape[1]) != self.input_width:
                return f"its embeddings have width {width}, and the model's input width is {self.input_width}"
            if not (finite := np.isfinite(span.embeddings).all(axis=1)).all():
                return f"embedding row {finite.argmin()} has a non-finite value"
        if span.tags is not None and len(wrong := span.tags[(span.tags < 0) | (span.tags >= max(self.tag_count, 1))]):
            known = f"tags 0 to {self.tag_count - 1}" if self.tag_count else "no tags"
            return f"tag {wrong[0]} is out of range: the model has {known}"
        if span.positions is not None:
            times = span.positions[:, 0]
            if span.positions.min() < 0:
                return f"position {span.positions.min()} is negative"
            if len(falls := np.flatnonzero(times[1:] < times[:-1])):
                return f"its positions decrease, from {times[falls[0]]} to {times[falls[0] + 1]}"
        return None

    def too_long(self, number: int, needed: int) -> ContextLengthError:
        return ContextLengthError(
            f"span {number}: it needs {needed} positions, and the model has {self.position_count}"
        )

    def check_positions(self, number: int, span: Span, given: Ints, history: History, first: bool) -> Ints | None:
        """The positions given for a span that follows `history`, or None if they simply count on from its end.

        `first` says whether these are the sequence's first rows in the batch.
        """
        if (needed := int(given.max()) + 1) > self.position_count:
            raise self.too_long(number, needed)
        times, last = given[:, 0], history.last_time
        counted = np.arange(span.rows) + history.next_position
        if np.array_equal(times, counted) and np.array_equal(given, token_positions(times)):
            return None
        if times[0] < last:
            problem = f"its positions decrease, from the sequence's last, {last}, to {times[0]}"
        elif self.multi_axis:
            if not (first and span.tokens is not None and times[0] == last):
                return given
            problem = f"a token must start after the sequence's last stored position, {last}"
        elif len(wrong := np.flatnonzero(times != counted)):
            found, wanted = times[wrong[0]], counted[wrong[0]]
            problem = f"position {found} should be {wanted}, to continue the sequence with no gap or repeat"
        else:
            problem = "its positions have four axes, and the model has one"
        raise BatchError(f"span {number}: {problem}")
