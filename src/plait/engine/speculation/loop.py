"""The two halves of speculation in a step: guesses before it, and after it the dropping of the wrong ones."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from plait.engine.request import Answer
from plait.engine.scheduler import Chunk, Scheduler
from plait.engine.speculation.costs import Costs
from plait.engine.speculation.drafter import Draft, Drafter
from plait.engine.speculation.odds import Odds
from plait.engine.speculation.policy import Policy, Seat, Source, fresh_odds
from plait.runtime.context import Context


@dataclass(frozen=True)
class Speculation:
    drafters: Sequence[Drafter] = ()  # cheapest first
    most: int = 16  # guesses for one answer in one step
    least: int = 0  # so many are checked whatever they cost
    repeatable: bool = True  # whether greedy and seeded answers take guesses


@dataclass(slots=True)
class Turn:
    """One answer's part in a step."""

    answer: Answer
    start: int  # the rows that it had stored
    rows: int  # guesses aside
    guesses: Sequence[int] = ()


class Speculator:
    def __init__(self, speculation: Speculation, context: Context, scheduler: Scheduler[Answer]) -> None:
        self._settings, self._context, self._scheduler = speculation, context, scheduler
        self._drafters = drafters = speculation.drafters
        self._policy = Policy(drafters, Costs(context.accelerated), speculation.least) if drafters else None
        self._odds: WeakKeyDictionary[Answer, defaultdict[Source, Odds]] = WeakKeyDictionary()
        self._seated: list[Turn] = []

    def turns(self, chunks: Sequence[Chunk[Answer]]) -> list[Turn]:
        """The planned step, with the guesses that are worth their rows, and room made for them."""
        turns, self._seated = [Turn(answer, answer.stored, rows) for answer, rows in chunks], []
        # A step that reads a prompt has no idle arithmetic to spend.
        if self._policy is None or not (self._settings.least or _generating(turns)):
            return turns
        self._seated = seated = [turn for turn in turns if self._takes_guesses(turn.answer)]
        seats = [Seat(partial(self._blank, turn.answer), self._odds_of(turn.answer)) for turn in seated]
        if self._context.description.head is not None:
            # A head drafts in the model's own pages, of which the prefix cache may hold every one.
            self._scheduler.make_room(chunks, {turn.answer.seq: self._settings.most for turn in seated}, cut=False)
        guesses = self._policy.guesses(seats, sum(turn.rows for turn in turns))
        while any(guesses) and not self._make_room(chunks, guesses):
            longest = max(map(len, guesses))
            guesses = [own[: longest // 2] for own in guesses]
        for turn, own in zip(seated, guesses, strict=True):
            turn.guesses = own
        return turns

    def settle(self, turns: Sequence[Turn], seconds: float) -> None:
        """Once the answers have chosen their tokens: drop the rows that they did not reach, and tell the drafters."""
        if self._policy is None:
            return
        for turn in turns:
            answer = turn.answer
            if answer.stored < turn.start + turn.rows + len(turn.guesses):
                self._context.remove(answer.seq, answer.stored)
            tokens = answer.row_tokens(turn.start, answer.stored)
            for drafter in self._drafters:
                drafter.follow(answer.seq, tokens)
        if self._seated:
            chosen = [turn.answer.output[turn.start + 1 - len(turn.answer.prompt) :] for turn in self._seated]
            rows, checked = sum(turn.rows for turn in turns), sum(len(turn.guesses) for turn in turns)
            self._policy.settle(chosen, rows, checked, seconds if _generating(turns) else None)
            self._seated = []

    def abandon(self) -> None:
        """The step failed, so there is nothing to learn from it."""
        self._seated = []

    def close(self) -> None:
        for drafter in self._drafters:
            drafter.close()

    def _takes_guesses(self, answer: Answer) -> bool:
        allowed = self._settings.repeatable or not answer.sampler.repeatable
        return allowed and answer.pending == 1 and bool(answer.output) and answer.most_guesses > 0

    def _odds_of(self, answer: Answer) -> defaultdict[Source, Odds]:
        if (odds := self._odds.get(answer)) is None:
            odds = self._odds[answer] = fresh_odds()
        return odds

    def _blank(self, answer: Answer, longest: int) -> Draft:
        most, adapters = min(longest, self._settings.most, answer.most_guesses), answer.request.prompt.adaptation.last
        foresee = partial(answer.sampler.foresee, self._context.description.vocab_size)
        return Draft(answer.seq, answer.stored, answer.output[-1], most, adapters, foresee)

    def _make_room(self, chunks: Sequence[Chunk[Answer]], guesses: Sequence[Sequence[int]]) -> bool:
        counts = {turn.answer.seq: len(own) for turn, own in zip(self._seated, guesses, strict=True) if own}
        # Each guess holds a snapshot for a while. They must not flush the prefix cache out of the slots.
        if self._context.snapshots and sum(counts.values()) > self._context.slots // 4:
            return False
        return self._scheduler.make_room(chunks, counts, cut=True)


def _generating(turns: Sequence[Turn]) -> bool:
    return all(turn.rows == 1 for turn in turns)
