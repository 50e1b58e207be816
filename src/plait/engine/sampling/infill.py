"""The truncation rule for code completion, which would rather stop than guess."""

from collections.abc import Callable, Container, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from plait.engine.sampling.filters import Logits, Positions, log_total

# An end token wins once it is a third as likely as the average candidate.
END_ADVANTAGE = 3
LEAST_PROBABILITY = 0.2


class Infill(NamedTuple):
    """`give_up` is the end token to choose when no text is likely enough, or None if the answer may not end."""

    spell: Callable[[int], bytes]
    ends: Container[int]
    give_up: int | None

    def keep(self, logits: Logits, tokens: Sequence[int]) -> Positions:
        """The positions of the candidates to keep, which may be none."""
        shares = np.exp(logits - log_total(logits))
        ending = np.array([token in self.ends for token in tokens])
        if END_ADVANTAGE * len(tokens) * shares[ending].sum() > shares[~ending].sum():
            return np.flatnonzero(ending)
        texts = {int(at): self.spell(tokens[at]) for at in (-shares).argsort(kind="stable") if not ending[at]}
        # Two tokens of which one begins the other agree so far, so the likelier takes both shares.
        for (short, start), (long, text) in permutations(texts.items(), 2):
            if start and text.startswith(start) and shares[short] and shares[long]:
                winner, loser = (long, short) if shares[long] > shares[short] else (short, long)
                shares[winner], shares[loser] = shares[winner] + shares[loser], 0
        likely = ~ending & (shares >= LEAST_PROBABILITY)
        if not likely.any():
            return np.flatnonzero(likely)
        fair_share = shares[likely | ending].sum() / (likely.sum() + 1)
        return np.flatnonzero(ending | (likely & (shares >= fair_share)))
