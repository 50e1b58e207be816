"""Decides how far each drafter runs and which guesses are checked, for the most tokens a second.

Everything is priced in tokens: time is worth as many as the engine has lately made in it.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import accumulate
from time import perf_counter
from typing import NamedTuple

from plait.engine.speculation.costs import Costs
from plait.engine.speculation.drafter import Draft, Drafter
from plait.engine.speculation.odds import Kind, Odds, Outlook, kind_of

# The share of the time that goes to trying a drafter that does not seem to pay.
PROBING = 0.01
# A probe lasts this many steps, as its first may have to catch up with the text. So many rounds make a timing.
PROBE_STEPS = 3
# The weight of one step in the recent speed-up.
RECENCY = 0.05
# A row must promise this many tokens more than it costs, as both figures are estimates.
MARGIN = 0.1
# A drafter is not asked to better a first guess that has this chance.
SURE = 0.8


class Source:
    """A drafter, and what has been measured of it."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.odds = Odds(memory=200)
        self.outlook = Outlook()
        self.block = 1.0  # guesses that a draft gains in a round
        self.credit = 0.0  # seconds that it may spend on a probe
        self.probes = 0  # steps
        # Seconds of the latest rounds, by whether they were a step's first and by the bit length of their drafts.
        self.rounds: defaultdict[tuple[bool, int], deque[float]] = defaultdict(lambda: deque([0.0], maxlen=7))

    def seconds(self, first: bool, drafts: int, costs: Costs) -> float:
        """A round of a size that has not been timed is taken to grow as the model's own step does."""
        if len(times := self.rounds[first, drafts.bit_length()]) > PROBE_STEPS:
            return _usual(times)
        return _usual(self.rounds[first, 1]) * costs.of(drafts)

    def worth(self, reached: float, price: float) -> float:
        """Of one more round, to one draft."""
        total, usual = 0.0, self.outlook.worth(1.0, 0.0) if self.block >= 1.5 else 0.0
        for _ in range(round(self.block)):
            if not (gain := self.outlook.worth(reached, price)):
                break
            total, reached = total + gain, reached * usual
        return total


class Bet:
    """One drafter's guesses for one answer. `reached[i]` is the chance that the first i are all right."""

    def __init__(self, source: Source, draft: Draft, odds: Odds, earlier: Sequence[int]) -> None:
        self.source, self.draft = source, draft
        self.reached = [1.0]
        self._odds, self._earlier = odds, earlier
        self._kinds: list[Kind] = []

    def appraise(self) -> int:
        """Take in the draft's new guesses, and count them."""
        draft, done = self.draft, len(self._kinds)
        del draft.tokens[draft.most :]
        for at in range(done, len(draft.tokens)):
            seconded = draft.tokens[at] == self._earlier[at] if at < len(self._earlier) else None
            if seconded is False:
                self._earlier = ()
            kind = kind_of(draft.confidences[at], seconded)
            chance = self._odds.chance(kind, self.source.odds.chance(kind, draft.confidences[at]))
            if at == done:
                self.source.outlook.record(chance)
            self._kinds.append(kind)
            self.reached.append(self.reached[-1] * chance)
        return len(self._kinds) - done

    def settle(self, tokens: Sequence[int]) -> None:
        """Learn from the tokens that came, which also test a guess that was not checked."""
        for guess, kind, token in zip(self.draft.tokens, self._kinds, tokens, strict=False):
            self._odds.record(kind, guess == token)
            self.source.odds.record(kind, guess == token)
            if guess != token:
                break


class Seat(NamedTuple):
    """An answer that can take guesses."""

    blank: Callable[[int], Draft]  # given the most guesses that the drafter can make
    odds: defaultdict[Source, Odds]


def fresh_odds() -> defaultdict[Source, Odds]:
    return defaultdict(lambda: Odds(memory=24))


class Policy:
    """`drafters` come cheapest first. The first `least` guesses are made and checked whatever they cost."""

    def __init__(
        self, drafters: Sequence[Drafter], costs: Costs, least: int = 0, clock: Callable[[], float] = perf_counter
    ) -> None:
        self._sources = [Source(drafter) for drafter in drafters]
        self._costs, self._least, self._clock = costs, least, clock
        self._cost: Callable[[int], float] = costs.of  # as this step is planned
        self._bets: list[list[Bet]] = []  # by seat
        self._drafting = 0.0  # seconds, in this step
        self._made = self._plain = 1.0  # lately: tokens, and those that plain steps would have made in the time

    def guesses(self, seats: Sequence[Seat], rows: int) -> list[list[int]]:
        """The guesses to check for each seat, in a step that has `rows` rows without them."""
        self._bets, self._drafting, self._cost = [[] for _ in seats], 0.0, self._costs.to_plan(rows)
        rate = max(self._made / self._plain, 1.0) * rows / self._cost(rows)  # tokens in a one-row step's time
        for source in self._sources:
            self._run(source, seats, rows, rate)
        price = self._row_price(rows, rate)
        best = [max(bets, key=lambda bet: _gain(bet, price), default=None) for bets in self._bets]
        counts = [min(self._least, len(bet.draft.tokens)) if bet else 0 for bet in best]
        rows += sum(counts)
        offers = [(chance, at) for at, bet in enumerate(best) if bet for chance in bet.reached[1 + counts[at] :]]
        offers.sort(reverse=True)
        gains = accumulate((chance - MARGIN for chance, _ in offers), initial=0.0)
        profits = [gain - rate * self._cost(rows + count) for count, gain in enumerate(gains)]
        for _, at in offers[: profits.index(max(profits))]:
            counts[at] += 1
        return [bet.draft.tokens[:count] if bet else [] for bet, count in zip(best, counts, strict=True)]

    def settle(self, tokens: Sequence[Sequence[int]], rows: int, checked: int, seconds: float | None) -> None:
        """Each seat's new tokens, and the time of the step, unless it also read a prompt."""
        for bets, own in zip(self._bets, tokens, strict=True):
            for bet in bets:
                bet.settle(own)
        if not seconds:
            return
        costs = self._costs
        costs.record(rows, rows + checked, seconds)
        # One slow round, which read a prompt or compiled, says nothing of the next.
        spent = costs.of(rows + checked) + min(self._drafting / costs.unit, costs.of(rows))
        made, plain = 1 + sum(max(len(own) - 1, 0) for own in tokens) / rows, spent / costs.of(rows)
        self._made += RECENCY * (made - self._made)
        self._plain += RECENCY * (plain - self._plain)
        for source in self._sources:
            source.credit = min(source.credit + PROBING * seconds, 0.0)

    def _row_price(self, rows: int, rate: float) -> float:
        """Of the next few rows, since a kernel's tile can make one dear and those after it cheap."""
        cost, stride = self._cost, len(self._bets) // 2 + 1
        slope = min((cost(rows + more) - cost(rows)) / more for more in (stride, 3 * stride))
        return MARGIN + rate * slope

    def _run(self, source: Source, seats: Sequence[Seat], rows: int, rate: float) -> None:
        wanted = [at for at, bets in enumerate(self._bets) if self._least or all(b.reached[1] < SURE for b in bets)]
        worth = source.worth(1.0, self._row_price(rows, rate)) * len(wanted)
        timed = len(source.rounds[True, 1]) > PROBE_STEPS
        probing = not self._least and not (timed and worth > self._round_price(source, True, len(wanted), rate))
        if not wanted or (probing and timed and source.credit < 0 and source.probes % PROBE_STEPS == 0):
            return
        bets = {}
        for at in wanted[:1] if probing else wanted:
            seat, earlier = seats[at], self._bets[at]
            draft = seat.blank(source.drafter.longest)
            bets[at] = Bet(source, draft, seat.odds[source], earlier[-1].draft.tokens if earlier else ())
        started = self._clock()
        self._rounds(source, list(bets.values()), rows, rate)
        spent = self._clock() - started
        self._drafting += spent
        if probing and timed:
            source.credit -= spent
            source.probes += 1
        for at, bet in bets.items():
            if bet.draft.tokens:
                self._bets[at].append(bet)

    def _rounds(self, source: Source, bets: list[Bet], rows: int, rate: float) -> None:
        first, started = True, self._clock()
        with closing(source.drafter.draft([bet.draft for bet in bets])) as rounds:
            for _ in rounds:
                gained = [bet.appraise() for bet in bets]
                if not any(gained):
                    return
                now, growing = self._clock(), sum(map(bool, gained))
                source.rounds[first, len(bets).bit_length()].append(now - started)
                source.block += RECENCY * (sum(gained) / growing - source.block)
                first, started, rows = False, now, rows + growing
                price = self._row_price(rows, rate)
                share = self._round_price(source, False, growing, rate) / growing
                for bet, count in zip(bets, gained, strict=True):
                    draft, length = bet.draft, len(bet.draft.tokens)
                    pays = length < self._least or source.worth(bet.reached[-1], price) > share
                    draft.open = count > 0 and length < draft.most and pays
                if not (bets := [bet for bet in bets if bet.draft.open]):
                    return

    def _round_price(self, source: Source, first: bool, drafts: int, rate: float) -> float:
        unit = self._costs.unit
        return rate * source.seconds(first, drafts, self._costs) / unit if unit else 0.0


def _usual(times: Sequence[float]) -> float:
    """The second least. Any number of rounds may be slow for having compiled, or read a prompt."""
    return sorted(times)[:2][-1]


def _gain(bet: Bet, price: float) -> float:
    return sum(chance - price for chance in bet.reached[1:] if chance > price) + bet.reached[1] * MARGIN
