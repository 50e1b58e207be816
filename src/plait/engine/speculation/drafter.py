"""What the loop asks of a drafter. A wrong guess costs only time, so a drafter may always decline to make one."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from plait.adapter import Mix
from plait.batch import Span
from plait.engine.sampling.filters import Logits, Positions
from plait.models.trunk import Hidden
from plait.runtime.execute import Floats

# Given logits, the tokens that they are for and how many guesses come before: the token to guess, and its chance.
Foresight = Callable[[Logits, Positions | None, int], tuple[int, float]]


class Kept(NamedTuple):
    """The rows that one step has added to a sequence for good. Rejected guesses are not among them."""

    seq: int
    start: int  # the rows that it held before
    spans: Sequence[Span]
    hidden: Floats | None  # [rows, width], if the drafter asks for them
    taps: dict[int, Floats]  # [rows, width] for each layer that it asks for


class Draft:
    """Guesses at what follows `token`, which is the newest of sequence `seq` and will be its row number `stored`."""

    def __init__(self, seq: int, stored: int, token: int, most: int, adapters: Mix, foresee: Foresight) -> None:
        self.seq = seq
        self.stored = stored
        self.token = token
        self.most = most  # guesses past this many are dropped
        self.adapters = adapters  # what the model's own rows take
        self.open = True  # whether more guesses are wanted
        self.tokens: list[int] = []
        self.confidences: list[float] = []
        self._foresee = foresee

    def add(self, token: int, confidence: float) -> None:
        """`confidence`, from 0 to 1, need only rise with the chance of being right: the loop calibrates it."""
        self.tokens.append(token)
        self.confidences.append(confidence)

    def choose(self, logits: Logits, tokens: Positions | None = None) -> int:
        """Add the token that the answer's own sampling would take. `tokens` are those of the logits, if not all."""
        token, confidence = self._foresee(logits, tokens, len(self.tokens))
        self.add(token, confidence)
        return token


class Drafter:
    """It hears of every change to the model's sequences, and numbers its own alike. All calls come from one thread."""

    name: str
    hidden: Hidden = "none"  # "all" puts the final hidden states in `Kept`
    taps: tuple[int, ...] = ()
    longest: int = 16  # the most guesses that it can make for one step

    def follow(self, steps: Sequence[Kept]) -> None:
        """Take note of a step, prompts' rows included. Work that can wait for `draft` should: that may never come."""

    def copy(self, source: int, target: int, end: int) -> None:
        """`target` has been replaced by the first `end` rows of `source`."""

    def remove(self, seq: int) -> None:
        """The sequence has been emptied."""

    def draft(self, drafts: Sequence[Draft]) -> Generator[None]:
        """Add a guess, or a block of them, to each open draft, then yield; and again, for as long as it is resumed.

        A draft that gains nothing in a round is closed, and none reopens. The loop ends by closing the generator, so
        a `finally` is the place to drop guessed rows.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Free its memory."""
