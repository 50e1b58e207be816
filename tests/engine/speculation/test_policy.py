"""The policy on a simulated machine, whose clock counts one-row steps."""

import random
from functools import partial

import pytest

from plait.adapter import Mix
from plait.engine.speculation.costs import Costs
from plait.engine.speculation.drafter import Draft, Drafter
from plait.engine.speculation.policy import Policy, Seat, fresh_odds

RIGHT = 1


class Machine(Drafter):
    """Each further row costs `row`, and a round of drafting `drafting` times a step of as many rows."""

    def __init__(self, row, drafting, chance, confidence=0.7, block=1):
        self.row, self.drafting, self.chance, self.confidence, self.block = row, drafting, chance, confidence, block
        self.now = 0.0
        self.random = random.Random(0)
        self.policy = Policy([self], Costs(accelerated=row < 0.05), clock=lambda: self.now)

    def cost(self, rows):
        return 1 + self.row * (rows - 1)

    def draft(self, drafts):
        while drafts := [draft for draft in drafts if draft.open]:
            self.now += self.drafting * self.cost(len(drafts))
            for draft in drafts * self.block:
                draft.add(int(self.random.random() < self.chance), self.confidence)
            yield

    def speedup(self, answers=1, steps=400):
        blank = partial(Draft, 0, 0, 0, adapters=Mix({}), foresee=None)
        seats, started, made = [Seat(blank, fresh_odds()) for _ in range(answers)], self.now, 0
        for _ in range(steps):
            guesses = self.policy.guesses(seats, answers)
            checked = sum(map(len, guesses))
            seconds = self.cost(answers + checked) * self.random.lognormvariate(0, 0.08)
            tokens = [[RIGHT] * (1 + [*own, 0].index(0)) for own in guesses]
            self.policy.settle(tokens, answers, checked, seconds)
            self.now += seconds
            made += sum(map(len, tokens))
        return made / answers * self.cost(answers) / (self.now - started)

    def best(self, answers=1):
        """The speed-up of the best fixed length."""
        return max(
            sum(self.chance**at for at in range(length + 1))
            * self.cost(answers)
            / (self.cost(answers * (1 + length)) + -(-length // self.block) * self.drafting * self.cost(answers))
            for length in range(17)
        )


@pytest.mark.parametrize("answers", [1, 8])
@pytest.mark.parametrize(("row", "drafting"), [(0.01, 0.05), (0.15, 0.1), (0.6, 0.1)])
@pytest.mark.parametrize("chance", [0.5, 0.8, 0.97])
def test_it_comes_near_the_best_fixed_length(answers, row, drafting, chance):
    machine = Machine(row, drafting, chance)
    machine.speedup(answers, steps=100)
    assert machine.speedup(answers, steps=800) > 0.9 * machine.best(answers)


def test_a_block_is_worth_a_dear_round():
    machine = Machine(0.02, 0.9, 0.85, block=8)
    assert machine.speedup() > 0.85 * machine.best() > 2


@pytest.mark.parametrize("answers", [1, 8])
@pytest.mark.parametrize(
    "machine",
    [(0.15, 0.1, 0.05, 0.95), (0.15, 1.2, 0.9), (1.0, 0.1, 0.8), (0.15, 0.001, 0.0, 0.99)],
    ids=["sure but wrong", "slow drafter", "dear rows", "free but wrong"],
)
def test_it_stops_where_it_does_not_pay(machine, answers):
    assert Machine(*machine).speedup(answers) > 0.95


def test_it_starts_again_when_the_text_turns_predictable():
    machine = Machine(0.15, 0.1, chance=0.05, confidence=0.1)
    machine.speedup()
    machine.chance = machine.confidence = 0.95
    assert machine.speedup(steps=200) > 1.5


def test_slow_first_rounds_do_not_condemn_a_drafter():
    machine = Machine(0.15, 3, 0.8)
    machine.speedup(steps=2)
    machine.drafting = 0.1
    assert machine.speedup(steps=50) > 1.4


def test_costs_are_learned_through_drift_and_stalls():
    costs, generator, curve = Costs(accelerated=False), random.Random(0), {1: 1, 2: 1.05, 4: 1.9, 8: 2.2}
    for step in range(400):
        rows = generator.choice(list(curve))
        costs.record(1, rows, curve[rows] * (1 + step / 100) * (50 if step % 67 == 5 else 1))
    assert {rows: costs.of(rows) for rows in curve} == pytest.approx(curve, rel=0.08)
