"""What the loop asks of a drafter. A wrong guess costs only time, so a drafter may always decline to make one."""

from collections.abc import Callable, Generator, Sequence

from plait.adapter import Mix
from plait.engine.sampling.filters import Logits, Positions

# Given logits, the tokens that they are for and how many guesses come before: the token to guess, and its chance.
Foresight = Callable[[Logits, Positions | None, int], tuple[int, float]]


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

    longest: int = 16  # the most guesses that it can make for one step

    def follow(self, seq: int, tokens: Sequence[int | None]) -> None:
        """A step has added these rows for good. None is a row of embeddings."""

    def copy(self, source: int, target: int, end: int) -> None:
        """`target` has been replaced by the first `end` rows of `source`."""

    def remove(self, seq: int) -> None:
        """The sequence has been emptied."""

    def draft(self, drafts: Sequence[Draft]) -> Generator[None, None, None]:
        """Add a guess, or a block of them, to each open draft, then yield; and again, for as long as it is resumed.

        A draft that gains nothing in a round is closed, and none reopens. The loop ends by closing the generator, so
        a `finally` is the place to drop guessed rows.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Free its memory."""
