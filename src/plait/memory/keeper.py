"""The pools of window pages and of slots, and how a trail takes from them as its sequence grows."""

from array import array
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from plait.errors import BatchError, NoRoomError
from plait.graph.state import PAGE
from plait.memory.pool import Pool
from plait.memory.trail import Ranges, Reach, Trail, pages_for, thinned, with_snapshots


class Allowance(NamedTuple):
    """What a context sets aside for trails. The pools also have a number 0, which is not counted here."""

    reach: Reach
    pages: int
    slots: int
    snapshots: int  # the most lasting ones in a sequence
    micro_batch: int


class Stride(NamedTuple):
    """Rows of one micro-batch, for sequences that have one history."""

    seqs: tuple[int, ...]
    start: int
    stop: int
    forks: bool  # they leave a shared page, so they leave its twin in the window's pool too
    snapshots: Sequence[int]  # lengths, from `start` to `stop`, ascending
    lasting: bool


class Places(NamedTuple):
    """Where a stride's rows find and leave their state."""

    pages: "array[int]"
    copy: tuple[int, int] | None  # window pages to copy first: source, target
    slots: list[int]  # the one that the first row reads, then the one that each row writes


class Keeper:
    """What committed trails hold is never written, nor handed out again, until the next commit."""

    def __init__(self, allowance: Allowance, trails: Collection[Trail]) -> None:
        self.allowance, self.reach = allowance, allowance.reach
        none = array("i", [0])
        self.pages = Pool(allowance.pages + 1, [none, *(trail.pages for trail in trails)])
        self.slots = Pool(allowance.slots + 1, [none, *(array("i", trail.slots) for trail in trails)])
        # Since the last commit: the sequences that may write a slot in place, and each one's new snapshots.
        self._owners: dict[int, tuple[int, ...]] = {}
        self._asked: dict[int, tuple[set[int], set[int]]] = {}  # lasting, passing

    def fits(self, rows: Iterable[int], pages: Sequence[int], snapshots: int) -> bool:
        """Whether sequences can take these many rows, in these many new pages, with that many snapshots in all."""
        # A sequence that shares its first new rows needs one more slot to go on alone.
        if self.reach.recurrent and sum(min(count, 2) for count in rows) + snapshots > self.slots.free:
            return False
        most = self.reach.pages + 1
        at_once = sum(min(count, most) for count in pages) + snapshots * most + pages_for(self.allowance.micro_batch)
        return not self.reach.window or min(sum(pages), at_once) <= self.pages.free

    def exchange(self, old: Trail, new: Trail) -> None:
        if new.pages is not old.pages:
            self.pages.exchange(set(old.pages) - {0}, set(new.pages) - {0})
        if self.reach.recurrent:
            self.slots.exchange(old.slots - {0}, new.slots - {0})

    def advance(self, trails: Sequence[Trail], stride: Stride) -> tuple[list[Trail], Places]:
        """Each sequence's trail after the stride."""
        first, reach = trails[0], self.reach
        kept = len(first.pages) - stride.forks
        count = pages_for(stride.stop) - kept if reach.window else 0
        pages = self._take(self.pages, count, "window pages") if count else None
        slots, taken = self._route(first.slot, stride) if reach.recurrent else ([], [])
        snapshots = {row: slots[row - stride.start] if slots else 0 for row in stride.snapshots if row}
        slid = reach.first_page(stride.start - PAGE) != reach.first_page(stride.stop - PAGE)
        after = []
        for seq, old in zip(stride.seqs, trails, strict=True):
            new = old if seq in self._asked else old.only_lasting()
            lasting, passing = self._asked.setdefault(seq, (set(), set()))
            if pages or slots:
                table = old.pages[:kept] + pages if pages else old.pages
                new = Trail(table, slots[-1] if slots else 0, new.snapshots, new.lasting)
            if snapshots:
                (lasting if stride.lasting else passing).update(snapshots)
                new = self._bounded(with_snapshots(new, snapshots, stride.lasting), seq)
            if slid or new.snapshots is not old.snapshots:
                new = reach.trimmed(new, stride.stop)
            if new is not old:
                self.exchange(old, new)
            after.append(new)
        if taken:
            self.slots.exchange(set(taken), set())
        if not pages:
            return after, Places(first.pages, None, slots)
        self.pages.release(pages)
        return after, Places(first.pages[:kept] + pages, (first.pages[-1], pages[0]) if stride.forks else None, slots)

    def restore(self, length: int, ranges: Ranges, snapshots: Sequence[int]) -> Trail:
        """A trail in pages and slots of its own. Where there is no other room, it takes those just let go of."""
        table = array("i", [0]) * (pages_for(length) if self.reach.window else 0)
        numbers = [number for start, stop in ranges for number in range(start // PAGE, pages_for(stop))]
        moments = sorted({*snapshots, length} - {0}) if self.reach.recurrent else []
        for pool, count in ((self.pages, len(numbers)), (self.slots, len(moments))):
            if count > pool.free:
                pool.recycle()
        for number, page in zip(numbers, self._take(self.pages, len(numbers), "window pages"), strict=True):
            table[number] = page
        slots = dict(zip(moments, self._take(self.slots, len(moments), "slots"), strict=True))
        return Trail(table, slots.get(length, 0), {row: slots.get(row, 0) for row in snapshots}, tuple(snapshots))

    def end_step(self) -> None:
        """What was taken and let go of since the last commit can serve the next micro-batch."""
        self.pages.reuse()
        self.slots.reuse()

    def commit(self) -> None:
        self.pages.recycle()
        self.slots.recycle()
        self._owners.clear()
        self._asked.clear()

    def _route(self, slot: int, stride: Stride) -> tuple[list[int], list[int]]:
        """`Places.slots`, and those of them that are new. The state moves to a new slot when its own must be kept."""
        slots, taken, snapshots = [slot], [], set(stride.snapshots)
        for row in sorted({stride.start, stride.stop, *snapshots}):
            slots += [slot] * (row - stride.start + 1 - len(slots))
            if row in snapshots:
                self._owners.pop(slot, None)
            if row < stride.stop and self._owners.get(slot) != stride.seqs:
                (slot,) = self._take(self.slots, 1, "slots")
                self._owners[slot] = stride.seqs
                taken.append(slot)
        return slots, taken

    def _bounded(self, trail: Trail, seq: int) -> Trail:
        most, (lasting, passing) = self.allowance.snapshots, self._asked[seq]
        if len(lasting) > most:
            raise BatchError(f"the batch asks for more snapshots of sequence {seq} than the {most} that it can keep")
        return thinned(trail, most, lasting, passing) if len(trail.lasting) > most else trail

    def _take(self, pool: Pool, count: int, kind: str) -> "array[int]":
        if count > pool.free:
            total = len(pool.holders) - 1
            raise NoRoomError(f"no room in memory: the sequences and their snapshots need more than {total} {kind}")
        return pool.allocate(count)
