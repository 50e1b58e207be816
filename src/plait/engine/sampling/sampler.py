"""Chooses each token of one answer."""

import math
import os
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from plait.engine.options import PENALTIES, SamplingOptions
from plait.engine.sampling import filters
from plait.engine.sampling.adjusters import Adjuster
from plait.engine.sampling.filters import Logits, Positions, largest, running_sum
from plait.engine.sampling.infill import Infill
from plait.errors import PlaitError

if TYPE_CHECKING:
    from plait.engine.grammar.matcher import Matcher

# Under this temperature, dividing by it could overflow, and the result is greedy anyway.
COLDEST = 1e-5
# A running sum is slow, so a draw among many weights first picks one block of them.
BLOCK = 512
# A grammar is asked about the likeliest tokens one by one, if no more than this many of them are needed,
MOST_ASKED = 128
# and for as long as it allows about one in this many. Where it allows fewer, its whole mask is cheap.
ASKED_PER_ALLOWED = 8

# A drafter's choice is made among this many of its likeliest tokens.
FORESEEN = 24

Rule = tuple[Callable[[Logits, Any], Positions], float]


class Shortlist(NamedTuple):
    """The tokens, ascending, that a row's logits are for when it holds only the largest."""

    tokens: Positions
    vocab_size: int


class Sampler:
    """Applies the adjusters, the grammar, then the truncation rules and the temperature in the options' order.

    The random numbers depend only on the seed, on `choice` (which of a request's answers this is) and on how many
    tokens came before.
    """

    def __init__(
        self,
        options: SamplingOptions,
        adjusters: Sequence[Adjuster] = (),
        choice: int = 0,
        grammar: "Matcher | None" = None,
        infill: Infill | None = None,
    ) -> None:
        self._infill = infill
        self._grammar = grammar
        self._options = options
        self._adjusters = adjusters
        self._seed = int.from_bytes(os.urandom(8)) if options.seed is None else options.seed
        self._choice = choice
        self._count = 0
        self._max_surprise = 2 * options.mirostat_tau
        self._cold = options.temperature < COLDEST
        self._steps = steps = [step for step in options.steps if step not in PENALTIES]
        # Only these rules can drop the likeliest token.
        deciding = [step for step in steps if step in ("typ_p", "xtc", "infill", "temperature")]
        self._greedy = self._cold and bool(options.mirostat or deciding[:1] == ["temperature"])
        self._rules: dict[str, Rule] = {
            "top_n_sigma": (filters.top_n_sigma, options.top_n_sigma),
            "top_k": (filters.top_k, options.top_k),
            "typ_p": (filters.typical, options.typical_p),
            "top_p": (filters.top_p, options.top_p),
            "min_p": (filters.min_p, options.min_p),
            "xtc": (filters.xtc, options.xtc_threshold),
        }
        cut_first = steps[:1] == ["top_k"] and not options.mirostat
        self._kept = 1 if self._greedy else options.top_k if cut_first else math.inf

    @property
    def depth(self) -> float:
        """How many of the largest logits decide the next token. Infinite if it takes all."""
        return math.inf if self._grammar else self._kept + sum(adjuster.reach for adjuster in self._adjusters)

    def pick(self, logits: Logits, shortlist: Shortlist | None = None) -> int:
        """The next token. `logits` is left as it is. A shortlist must hold at least the `depth` largest."""
        if self._adjusters:
            logits = self._adjusted(logits, shortlist)
        token = _likeliest(logits)
        if self._grammar:
            shortlist = Shortlist(self._allowed(self._grammar, logits, token), len(logits))
            logits = logits[shortlist.tokens]
            token = _likeliest(logits)
        if self._greedy:
            token = _token_at(token, shortlist)
        elif self._options.mirostat:
            token = _token_at(self._mirostat(logits), shortlist)
        else:
            token = self._truncated(logits, None if shortlist is None else shortlist.tokens)
        self._count += 1
        for adjuster in self._adjusters:
            adjuster.accept(token)
        if self._grammar:
            self._grammar.accept(token)
        return token

    @property
    def repeatable(self) -> bool:
        return self._greedy or self._options.seed is not None

    def foresee(self, vocab_size: int, logits: Logits, tokens: Positions | None, ahead: int) -> tuple[int, float]:
        """What `pick` might choose after `ahead` more tokens, from a drafter's logits, and its probability in those.

        It draws the same random number, so the two agree far more often than two independent draws would.
        """
        best = np.sort(filters.top_k(logits, FORESEEN))
        logits, tokens = logits[best], best if tokens is None else tokens[best]
        if self._adjusters:
            logits = self._adjusted(logits, Shortlist(tokens, vocab_size))
        if not math.isfinite(peak := logits.max(initial=-np.inf)):
            return 0, 0.0
        plain = self._greedy or self._options.mirostat or "infill" in self._steps
        at = int(logits.argmax()) if plain else self._truncated(logits, None, ahead)
        weights = np.exp(logits - peak)
        return int(tokens[at]), float(weights[at] / weights.sum())

    def _allowed(self, grammar: "Matcher", logits: Logits, likeliest: int) -> Positions:
        """Allowed tokens, ascending: enough of the likeliest that the choice is the same as among all."""
        if self._kept == 1 and grammar.allows(likeliest):
            return np.array([likeliest])
        if self._kept <= MOST_ASKED:
            found: list[int] = []
            for asked, token in enumerate(filters.top_k(logits, int(self._kept + 1) * ASKED_PER_ALLOWED).tolist()):
                if asked > (len(found) + 2) * ASKED_PER_ALLOWED:
                    break
                if grammar.allows(token):
                    found.append(token)
                    if len(found) == self._kept:
                        return np.sort(found)
        return grammar.allowed().nonzero()[0]

    def _adjusted(self, logits: Logits, shortlist: Shortlist | None) -> Logits:
        if shortlist is None:
            whole = logits.copy()
        else:
            whole = np.zeros(shortlist.vocab_size, np.float32)
            whole[shortlist.tokens] = logits
        for adjuster in self._adjusters:
            adjuster.apply(whole)
        return whole if shortlist is None else whole[shortlist.tokens]

    def _truncated(self, logits: Logits, tokens: Positions | None, ahead: int = 0) -> int:
        """`tokens` are those that the logits are for, if not all."""
        options, temperature = self._options, 1.0
        for step in self._steps:
            if step == "temperature":
                temperature = options.temperature
                if self._cold:
                    break
                continue
            if step == "xtc" and self._uniform("xtc", ahead) >= options.xtc_probability:
                continue
            if temperature != 1:
                logits, temperature = (logits - largest(logits)) / temperature, 1.0
            if step == "infill":
                assert self._infill and tokens is not None
                if not len(kept := self._infill.keep(logits, tokens.tolist())):
                    return int(tokens[logits.argmax()]) if self._infill.give_up is None else self._infill.give_up
            else:
                rule, setting = self._rules[step]
                kept = rule(logits, setting)
            tokens, logits = kept if tokens is None else tokens[kept], logits[kept]
            if len(tokens) == 1:
                return int(tokens[0])
        if temperature < COLDEST:
            position = int(logits.argmax())
        else:
            position = draw(np.exp((logits - largest(logits)) / temperature), self._uniform("token", ahead))
        return position if tokens is None else int(tokens[position])

    def _mirostat(self, logits: Logits) -> int:
        options = self._options
        logits = (logits - largest(logits)) / options.temperature
        tokens = filters.surprise_at_most(logits, self._max_surprise)
        weights = np.exp(logits[tokens])
        position = draw(weights, self._uniform("token"))
        surprise = math.log2(float(weights.sum()) / float(weights[position]))
        self._max_surprise -= options.mirostat_eta * (surprise - options.mirostat_tau)
        return int(tokens[position])

    def _uniform(self, purpose: str, ahead: int = 0) -> float:
        key = f"{self._seed} {self._choice} {self._count + ahead} {purpose}".encode()
        return (int.from_bytes(blake2b(key, digest_size=8).digest()) >> 12) / 2**52


def _token_at(position: int, shortlist: Shortlist | None) -> int:
    return position if shortlist is None else int(shortlist.tokens[position])


def _likeliest(logits: Logits) -> int:
    token = int(logits.argmax())  # finds a NaN too
    if not math.isfinite(logits[token]):
        cause = "every token is banned" if logits[token] < 0 else "the model's logits are not finite"
        raise PlaitError(f"no token can be chosen: {cause}")
    return token


def draw(weights: Logits, uniform: float) -> int:
    """The position at which the running sum of `weights` passes the share `uniform`, from [0, 1), of their total."""
    if len(weights) <= BLOCK:
        sums = running_sum(weights)
        return int(sums.searchsorted(uniform * sums[-1], side="right"))
    sums = running_sum(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)))
    target = uniform * sums[-1]
    block = int(sums.searchsorted(target, side="right"))
    before = sums[block - 1] if block else 0.0
    within = min((target - before) / (sums[block] - before), 1 - 2**-52)
    return block * BLOCK + draw(weights[block * BLOCK : (block + 1) * BLOCK], within)


def log_probabilities(logits: Logits, token: int, alternatives: int) -> list[tuple[int, float]]:
    """The token with its log-probability, then the likeliest tokens with theirs."""
    total = filters.log_total(logits)
    tokens = [token, *(filters.top_k(logits, alternatives).tolist() if alternatives else ())]
    return [(token, float(logits[token]) - total) for token in tokens]
