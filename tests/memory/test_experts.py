"""The expert cache's policy, against a model of its memory."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import InputError
from plait.memory.experts import ExpertCache, Stack, automatic_budget, parse_budget


class Memory:
    """What is really in each slot."""

    def __init__(self, stacks, budget):
        self.stacks, self.cache, self.contents, self.filled = stacks, ExpertCache("test", stacks, budget), {}, 0

    def write(self, misses):
        for stack, expert, slot in misses:
            assert 0 <= slot < self.cache.slots[self.stacks[stack].size]
            self.contents[self.stacks[stack].size, slot] = stack, expert
        self.filled += len(misses)

    def spoil(self, misses):
        self.contents.update({(self.stacks[stack].size, slot): None for stack, _, slot in misses})
        raise OSError

    def ask(self, stacks, demand, fill=None):
        """Check that every matrix is served once, from a slot that holds it. Gives the number of groups."""
        served, lasts = [], []
        for places, last in self.cache.groups(stacks, demand, fill or self.write):
            assert all(self.contents[self.stacks[s].size, slot] == (s, e) for s, e, slot in places)
            served += [place[:2] for place in places]
            lasts.append(last)
        assert sorted(served) == [(s, e) for s in sorted(stacks) for e, rows in enumerate(demand) if rows]
        assert lasts == [False] * (len(lasts) - 1) + [True]
        return len(lasts)

    def step(self, demand):
        """Ask every stack alike, and give the number of misses."""
        before = self.cache.misses
        for stack in range(len(self.stacks)):
            self.ask([stack], demand)
        return self.cache.misses - before


def choosing(experts, chosen):
    return [int(expert in chosen) for expert in range(experts)]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data(), st.integers(1, 8), st.lists(st.sampled_from([3, 4, 10]), min_size=1, max_size=5))
def test_any_requests_are_served_within_any_budget_even_after_failures(data, experts, sizes):
    budget = data.draw(st.integers(sum(set(sizes)), experts * sum(sizes) + 5))
    memory, spoiled, asked = Memory([Stack(experts, size) for size in sizes], budget), False, 0
    stacks = st.lists(st.sampled_from(range(len(sizes))), min_size=1, unique=True)
    demands = st.lists(st.sampled_from([0, 0, 1, 9]), min_size=experts, max_size=experts)
    for chosen, demand, luck in data.draw(st.lists(st.tuples(stacks, demands, st.integers(0, 7)), max_size=25)):
        asked += len(chosen) * np.count_nonzero(demand)
        try:
            memory.ask(chosen, demand, memory.spoil if luck == 7 else None)
        except OSError:
            spoiled = True
        assert memory.cache.held <= sum(size for size, _ in memory.contents) <= memory.cache.budget <= budget
    assert memory.cache.hits + memory.cache.misses == asked
    assert spoiled or memory.filled == memory.cache.misses
    assert spoiled or budget < experts * sum(sizes) or memory.filled == len(memory.contents)


def test_a_layer_that_needs_more_than_the_budget_runs_in_groups():
    assert Memory([Stack(8, 10)], 10).ask([0], [1] * 8) == 8
    assert Memory([Stack(8, 10)], 80).ask([0], [1] * 8) == 1


def test_nothing_stays_pinned_after_its_product():
    memory = Memory([Stack(32, 1)] * 4, 20)
    for chosen in (range(4), range(10, 14)):
        misses = [memory.step(choosing(32, chosen)) for _ in range(60)]
        assert misses[0] == 16
        assert misses[-1] == 0


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(19, 127), st.sets(st.integers(0, 31), min_size=1, max_size=4), st.integers(0, 99))
def test_a_long_prompt_does_not_flush_the_cache(budget, chosen, seed):
    memory, rng = Memory([Stack(32, 1)] * 4, budget), np.random.default_rng(seed)
    memory.step(choosing(32, chosen))
    for _ in range(30):
        memory.step(rng.multinomial(512 * 4, rng.dirichlet(np.ones(32))).tolist())
    assert memory.step(choosing(32, chosen)) == 0


def test_a_budget_below_one_tokens_experts_still_gives_hits():
    """Evicting the least recently used would give none, as layers come round in turn."""
    memory = Memory([Stack(16, 1)] * 20, 40)
    misses = [memory.step(choosing(16, range(4))) for _ in range(200)]
    assert np.mean(misses[100:]) < 50


def test_too_small_a_budget_is_refused_with_the_least():
    with pytest.raises(InputError, match="at least 3K"):
        ExpertCache("test", [Stack(4, 1000), Stack(4, 1100)], 2099)


@pytest.mark.parametrize(
    ("text", "size"),
    [("200M", 200 << 20), (" 1.5g ", 3 << 29), ("2 MiB", 2 << 20), ("2MB", 2e6), (4096, 4096), ("0", 0), ("Off", 0)],
)
def test_sizes(text, size):
    assert parse_budget(text) == size


@pytest.mark.parametrize(
    "text", ["", "M", "-1", -1, "1e9", "2X", "nan", True, "9" * 5000, [1]], ids=lambda x: str(x)[:9]
)
def test_bad_sizes(text):
    with pytest.raises(InputError, match="expert_cache must be a size"):
        parse_budget(text)


def test_it_turns_on_only_where_it_is_needed_and_helps():
    assert automatic_budget(700, 100, 2000) is None
    assert automatic_budget(700, 100, 400) == 200
    assert automatic_budget(700, 100, 801)  # the weights alone fit, but a context would not
    assert automatic_budget(700, 100, 90) is None
    assert automatic_budget(0, 100, 101) is None
