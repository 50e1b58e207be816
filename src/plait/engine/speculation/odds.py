"""From a drafter's confidence to the chance that its guess is right, learned from the guesses that were."""

from bisect import bisect
from collections import defaultdict

EDGES = (0.2, 0.3, 0.45, 0.55, 0.65, 0.75, 0.83, 0.9, 0.94, 0.98)
# How many guesses the estimate from above is worth: the confidence for all answers' odds, and those for one answer's.
PRIOR = 3.0

# A band of confidence, and whether an earlier drafter made the same guess, or None if it made none.
Kind = tuple[int, bool | None]


def kind_of(confidence: float, seconded: bool | None) -> Kind:
    return bisect(EDGES, confidence), seconded


class Odds:
    """Counts of right guesses and of all, in which about the last `memory` of each kind weigh most."""

    def __init__(self, memory: int) -> None:
        self._keep = 1 - 1 / memory
        self._counts: defaultdict[Kind, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))

    def chance(self, kind: Kind, prior: float) -> float:
        right, tried = self._counts[kind]
        return (right + PRIOR * prior) / (tried + PRIOR)

    def record(self, kind: Kind, was_right: bool) -> None:
        right, tried = self._counts[kind]
        self._counts[kind] = right * self._keep + was_right, tried * self._keep + 1


class Outlook:
    """The spread of a drafter's latest chances, which says what its next guess is likely to be worth."""

    LEVELS = (0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95)
    MEMORY = 64
    # Each level keeps this count, since any text may turn predictable.
    HOPE = 0.3

    def __init__(self) -> None:
        self._counts = [0.0] * len(self.LEVELS)

    def record(self, chance: float) -> None:
        self._counts[min(int(chance * len(self.LEVELS)), len(self.LEVELS) - 1)] += 1
        if sum(self._counts) > self.MEMORY:
            self._counts = [count * 0.75 for count in self._counts]

    def worth(self, reached: float, price: float) -> float:
        """Tokens gained by a guess that matters with the chance `reached`, and is checked if it is worth `price`."""
        counts = zip(self.LEVELS, self._counts, strict=True)
        gains = sum((count + self.HOPE) * gain for level, count in counts if (gain := reached * level - price) > 0)
        return gains / (sum(self._counts) + self.HOPE * len(self.LEVELS))
