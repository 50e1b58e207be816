"""Decides which rows each step computes, and what stays in memory. It handles only integers."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from plait.graph.state import PAGE
from plait.memory.prefix import Keys, Match, PrefixIndex, token_keys

# Prompt rows in a step that others are generating in: enough to use the cores well, few enough not to stall them.
SHARED_STEP_ROWS = 64
SHARED_GPU_STEP_ROWS = 512
# Prompt rows in a step that gives logits for each of them, which take a vocabulary's worth of memory a row.
SCORED_STEP_ROWS = 128
# A task waits for another to read their common prefix, or snapshots it for others, if that saves this many rows.
WORTH_WAITING = 16
# A task with this many prompt rows to read takes snapshots on the way, so that an edit need not replay them all.
LONG_READ = 1024
# Among more tasks than this, those snapshots would take the room that the others need.
FEW_TASKS = 4


class Memory(Protocol):
    """The part of `Context` that keeps sequences."""

    @property
    def sequences(self) -> int: ...
    @property
    def micro_batch(self) -> int: ...
    @property
    def snapshots(self) -> int: ...
    def fits(self, rows: Mapping[int, int], snapshots: int, /) -> bool: ...
    def cut_point(self, seq: int, rows: int, /) -> int: ...
    def copy(self, source: int, target: int, end: int, /) -> None: ...
    def remove(self, seq: int, /) -> None: ...


class Follower(Protocol):
    """Keeps something of its own for each sequence."""

    def copy(self, source: int, target: int, end: int, /) -> None: ...
    def remove(self, seq: int, /) -> None: ...


class Task:
    """One sequence to extend. The caller of a step moves `stored` on, and adds to `output` once nothing is pending.

    `boundaries` are rows at which later prompts are likely to part from this one, the likeliest first.
    `adapter` names the adapters that its output takes, as for `token_keys`.
    """

    def __init__(self, prompt: Keys, boundaries: Sequence[int] = (), adapter: bytes = b"") -> None:
        self.prompt = prompt
        self._adapter = adapter
        self.boundaries = boundaries
        self.snapshots: list[int] = []  # rows to snapshot as they are reached, if the memory needs that
        self.output: list[int] = []
        self.seq = -1  # meaningful while it runs
        self.stored = 0  # rows in memory
        self.losses = 0  # how often they were all lost

    @property
    def pending(self) -> int:
        return len(self.prompt) + len(self.output) - self.stored

    @property
    def scored_from(self) -> int | None:
        """The first row whose logits are still wanted, if the prompt is being scored. No cache may skip it."""
        return None

    @property
    def lacking(self) -> int | None:
        """The first pending row that is not at hand. While there is one, it keeps its sequence and sits steps out."""
        return None

    def uncut(self, rows: int) -> int:
        """The number of rows, near `rows` and not 0, to take next so that no bidirectional span is cut."""
        return rows

    def due(self, rows: int) -> list[int]:
        """The snapshots to take with its next `rows` rows."""
        return self.snapshots and [row for row in self.snapshots if self.stored <= row < self.stored + rows]

    def keys(self) -> Keys:
        return np.concatenate([self.prompt, token_keys(self.output, self._adapter)]) if self.output else self.prompt


T = TypeVar("T", bound=Task)


class Chunk(NamedTuple, Generic[T]):
    """A task's next `rows` rows."""

    task: T
    rows: int


class Scheduler(Generic[T]):
    """First come, first served. When memory is full it drops cached sequences, then pauses the newest task.

    A sequence that leaves, finished or paused, stays in memory as a cache entry. So resuming a task, a follow-up turn
    and several answers to one prompt are all the same thing: a prefix hit. A windowed or recurrent model can go on
    only from a sequence's end or from a snapshot, so there a hit replays the rows since the nearest.
    """

    def __init__(
        self, memory: Memory, max_running: int, accelerated: bool = False, followers: Sequence[Follower] = ()
    ) -> None:
        assert max_running < memory.sequences, "a hit needs one sequence to copy from"
        self._memory = memory
        self._holders: Sequence[Follower] = (memory, *followers)
        self._max_running = max_running
        self._shared_rows = SHARED_GPU_STEP_ROWS if accelerated else SHARED_STEP_ROWS
        self._index = PrefixIndex()  # cache entries by what they hold, running tasks by what they started with
        self._unused = list(range(memory.sequences))
        self._crowded = False  # nothing more fits until a task leaves
        self.waiting: OrderedDict[T, None] = OrderedDict()
        self.running: dict[int, T] = {}  # by sequence, oldest first
        self.pauses = 0

    def add(self, task: T) -> None:
        self.waiting[task] = None

    def remove(self, task: T) -> None:
        """Forget a task, wherever it is, and keep its rows as a cache entry."""
        self._crowded = False
        self.waiting.pop(task, None)
        if self.running.get(task.seq) is task:
            self._retire(task)

    def start_over(self) -> None:
        """The memory has lost every row, so running tasks wait to be read again, and the cache is empty."""
        for task in reversed(list(self.running.values())):
            task.stored, task.losses = 0, task.losses + 1
            self._send_back(task)
        for seq in list(self._index):
            self._drop(seq)
        self._crowded = False

    def plan(self) -> list[Chunk[T]]:
        """The next step, with room made for it. It is empty only if every running task lacks rows."""
        if self.waiting and not self._crowded:
            self._admit()
        while True:
            chunks = self._chunks()
            if self._make_room(chunks) or len(self.running) == 1:
                return chunks
            self.pauses += 1
            self._send_back(next(reversed(self.running.values())))

    def make_room(self, chunks: Sequence[Chunk[T]], guesses: Mapping[int, int], cut: bool) -> bool:
        """Drop cache entries until sequences fit so many more rows; with `cut`, and a snapshot on each side of each."""
        longer = [Chunk(task, rows + guesses.get(task.seq, 0)) for task, rows in chunks]
        return self._make_room(longer, sum(guesses.values()) + len(guesses) if cut else 0)

    def _admit(self) -> None:
        for task in list(islice(self.waiting, self._max_running - len(self.running))):
            if not self._start(task) or len(self.running) == 1:
                continue
            # With no room to grow, it would be paused again at once.
            if not self._make_room([Chunk(other, other.pending + PAGE) for other in self.running.values()]):
                self._send_back(task)
                return

    def _start(self, task: T) -> bool:
        """Give a task a sequence holding as much of it as is known, unless it is better off waiting."""
        keys = task.keys()
        # The last row is always computed, for its logits.
        most = len(keys) - 1 if task.scored_from is None else min(task.scored_from, len(keys) - 1)
        (source, ready), coming, common = self._search(keys, most)
        if coming.rows > ready and (coming.rows - ready >= WORTH_WAITING or coming.rows == len(keys) - 1):
            self._want_snapshot(self.running[coming.seq], coming.rows)
            return False
        if ready:
            self._index.touch(source)
        if not self._unused:
            self._evict()
        task.seq = self._unused.pop()
        task.stored = ready if source in self._index else 0
        if task.stored:
            for holder in self._holders:
                holder.copy(source, task.seq, task.stored)
            if source not in self.running and task.stored == self._index.length(source):
                self._drop(source)  # the task now holds all that it did
        del self.waiting[task]
        self.running[task.seq] = task
        self._index.add(task.seq, keys)
        task.snapshots = []
        # Where prompts have parted once, more are likely to. The same prompt may come again, or its start.
        parting = [common] if common - task.stored >= WORTH_WAITING else []
        # Edits are likeliest near the end, so these crowd there.
        unread = len(task.prompt) - task.stored
        worthwhile = unread >= LONG_READ and len(self.running) + len(self.waiting) <= FEW_TASKS
        spread = [len(task.prompt) - unread // share for share in (8, 2, 32)] if worthwhile else []
        for row in (*task.boundaries, len(task.prompt) - 1, *parting, task.stored, *spread):
            self._want_snapshot(task, row)
        return True

    def _search(self, keys: Keys, most: int) -> tuple[Match, Match, int]:
        """The most rows that can be had now; the most that a running task has yet to read; the most in common."""
        ready, coming, common = Match(-1, 0), Match(-1, 0), 0
        for seq, rows in self._index.matches(keys, most):
            common = max(common, rows)
            if rows <= ready.rows:
                break
            other = self.running.get(seq)
            # Waiting on a task that lacks a picture is worth it only to share that picture.
            if other and rows > max(other.stored, coming.rows, other.lacking or 0):
                coming = Match(seq, rows)
            if (usable := self._memory.cut_point(seq, rows)) > ready.rows:
                ready = Match(seq, usable)
        return ready, coming, common

    def _want_snapshot(self, task: Task, row: int) -> None:
        due = task.due(task.pending)
        if len(due) < self._memory.snapshots and row >= max(task.stored, 1) and row not in due:
            task.snapshots = [*due, row]

    def _chunks(self) -> list[Chunk[T]]:
        """A row for each task that is generating, and a share of the step for those that are reading."""
        tasks = [task for task in self.running.values() if task.lacking is None]
        chunks = [Chunk(task, 1) for task in tasks if task.pending == 1]
        if len(chunks) == len(tasks):
            return chunks
        readers = [task for task in tasks if task.pending > 1]
        budget = self._memory.micro_batch
        if any(task.output for task, _ in chunks):
            budget = min(budget, self._shared_rows)
        if any(task.scored_from is not None for task in readers):
            budget = min(budget, SCORED_STEP_ROWS)
        # Half goes to the oldest and the rest to the shortest, so neither a long prompt nor a short one is starved.
        oldest = readers[0]
        reserved = min(oldest.pending, (budget + 1) // 2)
        budget -= reserved
        for task in sorted(readers, key=lambda task: task.pending):
            own = reserved if task is oldest else 0
            extra = min(task.pending - own, budget)
            budget -= extra
            if own + extra:
                chunks.append(Chunk(task, task.uncut(own + extra)))
        return chunks

    def _make_room(self, chunks: Sequence[Chunk[T]], passing: int = 0) -> bool:
        rows = {task.seq: count for task, count in chunks}
        snapshots = passing + sum(len(task.due(count)) for task, count in chunks) if self._memory.snapshots else 0
        while not self._memory.fits(rows, snapshots):
            if not self._evict():
                return False
        return True

    def _evict(self) -> bool:
        """Drop the least recently used cache entry, if there is one."""
        for seq in self._index:
            if seq not in self.running:
                self._drop(seq)
                return True
        return False

    def _send_back(self, task: T) -> None:
        self._retire(task)
        self.waiting[task] = None
        self.waiting.move_to_end(task, last=False)
        self._crowded = True

    def _retire(self, task: T) -> None:
        del self.running[task.seq]
        if task.stored:
            self._index.add(task.seq, task.keys()[: task.stored])
        else:
            self._drop(task.seq)

    def _drop(self, seq: int) -> None:
        self._index.discard(seq)
        for holder in self._holders:
            holder.remove(seq)
        self._unused.append(seq)
