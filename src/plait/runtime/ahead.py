"""Rows that a drafting head computes past the ends of sequences. They are never committed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from plait.batch import Batch, Span
from plait.runtime.execute import Result
from plait.runtime.steps import MicroBatch


class Ahead:
    """Made by `Context.ahead`. `draft` numbers the head's graphs, and `shortlist` is as in `Context.decode`."""

    def __init__(
        self,
        place: Callable[[Sequence[Span]], list[MicroBatch]],
        run: Callable[[Sequence[MicroBatch], int, bool], Result],
    ) -> None:
        self._place, self._run = place, run
        self._last: list[MicroBatch] = []

    def decode(self, batch: Batch, draft: int = 0, *, shortlist: bool = False) -> Result:
        """Run the head on rows that follow the sequences, and the rows of earlier calls. Adapters play no part."""
        self._last = self._place(tuple(batch.spans))
        return self._run(self._last, draft, shortlist)

    def again(self, tokens: Sequence[int], draft: int = 0, *, shortlist: bool = False) -> Result:
        """Run the head on the last call's rows once more, with a new token in each."""
        ids, start, repeated = np.array(tokens, np.int32), 0, []
        for _, step, shown in self._last:
            repeated.append(MicroBatch([], replace(step, tokens=ids[start : start + len(step.tokens)]), shown))
            start += len(step.tokens)
        assert start == len(ids)
        return self._run(repeated, draft, shortlist)
