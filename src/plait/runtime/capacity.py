"""How many rows a context holds, and in how many pages and slots."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

from plait.errors import InputError, NoRoomError
from plait.graph.state import KV_TYPES, PAGE, Paged, Recurrent, State
from plait.memory.keeper import Allowance
from plait.memory.ledger import spare_pages
from plait.memory.trail import MAX_SNAPSHOTS, Reach, pages_for
from plait.quant.layouts import Layout

# A decode reads one slot and writes another.
MIN_SLOTS = 2
# More than any context can use.
_ENOUGH_PAGES = 2**30


def kv_layout(kv_type: str | Layout, states: Sequence[State]) -> Layout:
    """The layout that `kv_type` names, if it can hold these states."""
    layout = next((known for known in KV_TYPES if known.name == str(kv_type).upper()), None)
    if layout is None:
        raise InputError(f"kv_type must be {' or '.join(map(str, KV_TYPES))}, not {kv_type!r}")
    for state in states:
        if isinstance(state, Paged):
            state.check_type(layout)
    return layout


def row_bytes(state: State, kv_type: Layout) -> int:
    """One row's keys and values, or one slot."""
    if isinstance(state, Recurrent):
        return 4 * state.size
    return state.row_bytes(kv_type)


class Capacity(NamedTuple):
    size: int
    pages: int
    slots: int
    allowance: Allowance | None  # None if no state is lost as a sequence grows


class Budget:
    """What each pool costs for one model, and how free memory is divided among them."""

    def __init__(self, states: Sequence[State], kv_type: Layout, causal: bool, micro_batch: int) -> None:
        paged = [state for state in states if isinstance(state, Paged)]
        # An encoder's rows do not outlive a step, so there is nothing for its windows to free.
        windows = {state: state.window for state in paged if state.window and causal}
        self._page_bytes = PAGE * sum(row_bytes(state, kv_type) for state in paged if state not in windows)
        self._window_bytes = PAGE * sum(row_bytes(state, kv_type) for state in windows)
        self._slot_bytes = sum(row_bytes(state, kv_type) for state in states if isinstance(state, Recurrent))
        self._reach = Reach(max(windows.values(), default=0), recurrent=self._slot_bytes > 0)
        self._micro_batch = micro_batch

    def divide(
        self, size: int, sequences: int, slots: int, free_bytes: int, notify: Callable[[str], None] | None
    ) -> Capacity:
        """The rows and the slots, at most those given, that fit in `free_bytes`, and the pages to hold them."""
        spare = spare_pages(size, sequences)
        wanted = pages_for(size) + spare
        # Trails get what the rows leave, or a quarter if that is more. Slots fill up fast, so they never get over half.
        share = max(free_bytes - wanted * self._page_bytes, free_bytes // 4)
        most = min(slots, free_bytes // 2 // self._slot_bytes) if self._slot_bytes else slots
        fades = bool(self._window_bytes or self._slot_bytes)
        held = max(_most(most, lambda count: self._trail_bytes(wanted, count), share), MIN_SLOTS) if fades else slots
        available = _most(_ENOUGH_PAGES, lambda pages: self._bytes(pages, held), free_bytes)
        # When memory is short, rows are worth more than a promise for hundreds of sequences that may never exist.
        affordable = (available - min(spare, available // 4)) * PAGE
        free = f"{max(free_bytes, 0) / 2**20:,.0f} MiB of memory is free"
        if affordable <= 0:
            least = self._bytes(1, held) / 2**20
            raise NoRoomError(f"no room for a context: {free}, and {PAGE} rows take {least:,.2f} MiB")
        caps = [f"{affordable} rows instead of {size}"] * (affordable < size)
        caps += [f"{held} slots instead of {slots}"] * (held < slots)
        if caps and notify:
            notify(f"the context is capped at {' and '.join(caps)}, as {free}")
        size = min(size, affordable)
        pages = min(pages_for(size) + spare, available)
        return Capacity(size, pages, held, self._allowance(pages, held) if fades else None)

    def least(self, size: int, sequences: int, slots: int) -> int:
        """The free bytes with which `divide` holds `size` rows, even when it is asked for many more slots."""

        def enough(free_bytes: int) -> bool:
            try:
                capacity = self.divide(size, sequences, _ENOUGH_PAGES, free_bytes, None)
            except NoRoomError:
                return False
            return capacity.size == size and capacity.slots >= slots

        return bisect_left(range(2**40), True, key=lambda kibibytes: enough(kibibytes << 10)) << 10

    def _allowance(self, pages: int, slots: int) -> Allowance:
        # A lone sequence can always be decoded: it holds its end and its snapshots twice, as they were and will be.
        snapshots = min(slots // 2 - 1, MAX_SNAPSHOTS)
        reach = self._reach
        # Each window page is the twin of an ordinary one, so more could never be used.
        window_pages = min(pages, slots * (reach.pages + 1) + pages_for(self._micro_batch)) if reach.window else 0
        return Allowance(reach, window_pages, slots if reach.recurrent else 0, snapshots, self._micro_batch)

    def _trail_bytes(self, pages: int, slots: int) -> int:
        allowance = self._allowance(pages, slots)
        return (allowance.pages + 1) * self._window_bytes + (allowance.slots + 1) * self._slot_bytes

    def _bytes(self, pages: int, slots: int) -> int:
        return pages * self._page_bytes + self._trail_bytes(pages, slots)


def _most(limit: int, cost: Callable[[int], int], budget: int) -> int:
    """The largest count, up to `limit`, that is within the budget; 0 if none is."""
    return bisect_right(range(1, limit + 1), budget, key=cost)
