"""The expert cache's bookkeeping: which experts' matrices are in fast memory, and where. Backends move the bytes.

Matrices of one size share a *shelf* of equal slots, so memory never fragments. Most slots *keep* the matrices that
were used most, lately. The last few are for *passing*: a miss that is worth less than all that is kept goes there.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from plait.errors import InputError

# A use counts half as much after this many steps.
HALF_LIFE = 24
# A step with more choices than this for each expert wants nearly all of them, so it says nothing about the next one.
SWEEP = 2
_MOST_PASSING = 16
# Left for the context and a step's buffers, when deciding whether all the weights fit.
_MOST_HEADROOM = 1 << 30


class Stack(NamedTuple):
    """One matrix for each of a layer's experts."""

    experts: int
    size: int  # the bytes of one, as the backend keeps it


class Place(NamedTuple):
    stack: int
    expert: int
    slot: int  # on the shelf of the stack's size


class Group(NamedTuple):
    """Matrices that are in their slots until the next group is asked for."""

    places: list[Place]
    last: bool

    def homes(self, stack: int, experts: int) -> list[int]:
        """The slot of each of a stack's experts, or -1 for one that is not in this group."""
        slots = [-1] * experts
        for place in self.places:
            if place.stack == stack:
                slots[place.expert] = place.slot
        return slots


class _Shelf:
    def __init__(self, slots: int, matrices: int) -> None:
        passing = 0 if slots == matrices else min(max(slots // 8, 1), _MOST_PASSING)
        self.slots, self.passing = slots, range(slots - passing, slots)
        self.holders: list[tuple[int, int] | None] = [None] * (slots - passing)
        # An empty slot is worth least of all, and a pinned one most.
        self.worths = np.full(len(self.holders), -math.inf)


class ExpertCache:
    """`tier` names the fast memory. Callers must take turns, but the counters may be read at any time."""

    def __init__(self, tier: str, stacks: Sequence[Stack], budget: int) -> None:
        self.tier, self.hits, self.misses = tier, 0, 0
        matrices: Counter[int] = Counter()
        for experts, size in stacks:
            matrices[size] += experts
        least, total = sum(matrices), sum(size * count for size, count in matrices.items())
        if budget < least:
            raise InputError(f"expert_cache is {budget:,} bytes, and this model needs at least {-(-least // 1024)}K")
        # Each shelf has one slot, and the same share of those that it could use beyond that.
        spare, useful = min(budget, total) - least, max(total - least, 1)
        shelves = {size: _Shelf(1 + (count - 1) * spare // useful, count) for size, count in matrices.items()}
        self.slots = {size: shelf.slots for size, shelf in shelves.items()}
        self.budget, self.total = sum(size * slots for size, slots in self.slots.items()), total
        self._stacks, self._shelves = stacks, [shelves[stack.size] for stack in stacks]
        self._kept: list[dict[int, int]] = [{} for _ in stacks]
        # A worth is the logarithm of a sum of uses. Later uses weigh more, which ages the others without touching them.
        self._worths = [[-1e9] * stack.experts for stack in stacks]
        self._now, self._tick = 0.0, math.log(2) / HALF_LIFE / len(stacks)

    @property
    def held(self) -> int:
        """The bytes of the matrices that are kept."""
        return sum(len(kept) * stack.size for kept, stack in zip(self._kept, self._stacks, strict=True))

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)

    def groups(
        self, stacks: Sequence[int], demand: Sequence[int], fill: Callable[[list[Place]], None]
    ) -> Iterator[Group]:
        """The matrices of `stacks` for each expert that has rows in `demand`, in one group or more.

        `fill` copies misses into their slots. If it raises, they are not taken to be there.
        """
        experts = [expert for expert, rows in enumerate(demand) if rows]
        sweep = sum(demand) > SWEEP * len(demand)
        hits = [Place(s, e, self._kept[s][e]) for s in stacks for e in experts if e in self._kept[s]]
        misses = [(s, e) for s in stacks for e in experts if e not in self._kept[s]]
        self.hits, self.misses = self.hits + len(hits), self.misses + len(misses)
        # Layers come round in turn, so a miss that counted this use would always evict what is wanted next.
        admitted, turns = self._seat(hits, misses, sweep) if misses else ([], [[]])
        if experts and not sweep:
            self._use(stacks, experts)
        self._rank(hits)
        if misses:
            fill(admitted + turns[0])
        for stack, expert, slot in admitted:
            self._kept[stack][expert], self._shelves[stack].holders[slot] = slot, (stack, expert)
        self._rank(admitted)
        yield Group(hits + admitted + turns[0], len(turns) == 1)
        for turn in turns[1:]:
            fill(turn)
            yield Group(turn, turn is turns[-1])

    def _use(self, stacks: Sequence[int], experts: Sequence[int]) -> None:
        now = self._now = self._now + self._tick * len(stacks)
        for stack in stacks:
            worths = self._worths[stack]
            for expert in experts:
                worths[expert] = now + math.log1p(math.exp(worths[expert] - now))

    def _rank(self, places: Sequence[Place]) -> None:
        for stack, expert, slot in places:
            self._shelves[stack].worths[slot] = self._worths[stack][expert]

    def _seat(
        self, hits: Sequence[Place], misses: Sequence[tuple[int, int]], sweep: bool
    ) -> tuple[list[Place], list[list[Place]]]:
        """The misses that will be kept, in slots that are now empty, and the others in turns at the passing slots."""
        admitted: list[Place] = []
        turns: list[list[Place]] = [[]]
        passed: Counter[_Shelf] = Counter()
        for stack, _, slot in hits:
            self._shelves[stack].worths[slot] = math.inf
        for stack, expert in misses:
            shelf = self._shelves[stack]
            # A sweep takes only empty slots.
            if (free := self._vacate(shelf, -math.inf if sweep else self._worths[stack][expert])) is not None:
                shelf.worths[free] = math.inf
                admitted.append(Place(stack, expert, free))
                continue
            turn, index = divmod(passed[shelf], len(shelf.passing))
            passed[shelf] += 1
            if turn == len(turns):
                turns.append([])
            turns[turn].append(Place(stack, expert, shelf.passing[index]))
        for stack, _, slot in admitted:
            self._shelves[stack].worths[slot] = -math.inf
        return admitted, turns

    def _vacate(self, shelf: _Shelf, worth: float) -> int | None:
        """Empty the slot that is worth least, unless it is worth more than this."""
        if not shelf.holders or shelf.worths[slot := int(shelf.worths.argmin())] > worth:
            return None
        if holder := shelf.holders[slot]:
            del self._kept[holder[0]][holder[1]]
            shelf.holders[slot] = None
        return slot


def parse_budget(size: object) -> int:
    """Bytes, from a number of them or from text. As for `dd`, 1M and 1MiB are 2**20, and 1MB is 10**6."""
    text = str(size).strip().upper()
    if text == "OFF":
        return 0
    if not (match := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,18})?) ?(?:([KMGT])(IB|B)?|B)?", text)):
        raise InputError(f"expert_cache must be a size such as 200M or 1.5G, or off, not {str(size)[:40]!r}")
    unit: int = (1000 if match[3] == "B" else 1024) ** " KMGT".index(match[2] or " ")
    return math.ceil(float(match[1]) * unit)


def automatic_budget(expert_bytes: int, other_bytes: int, free: int) -> int | None:
    """A budget if only a cache lets the model run: None if everything fits, or if not even the other weights do."""
    room = free - other_bytes
    if not expert_bytes or room <= 0 or expert_bytes <= room - min(_MOST_HEADROOM, room // 8):
        return None
    # The rest is for the context, and for the system's own cache of the file.
    return room * 2 // 3
