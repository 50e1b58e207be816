"""Arrange kernel calls into stages, give their buffers memory, and encode the result for kernels/step.py."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import chain, pairwise
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from plait.backends.cpu import system
from plait.backends.cpu.jit import Native
from plait.quant.tensor import Tensor


class Register(IntEnum):
    """The registers that change with every step: the addresses of its arrays, and its counts."""

    TOKENS = 0
    EMBEDDINGS = auto()
    POSITIONS = auto()
    TAGS = auto()
    INDICES = auto()
    ENDS = auto()
    RUNS = auto()
    PAGES = auto()
    KEPT = auto()
    ONE = auto()
    ROWS = auto()
    OUTPUTS = auto()
    ROW_BANDS = auto()
    OUTPUT_BANDS = auto()
    SPLITS = auto()
    PARTIALS = auto()
    WINDOW_PAGES = auto()
    # These are set only for models with recurrent state. RUNS has an entry for each row, and RUN_LIST for each run.
    SLOTS = auto()
    RUN_LIST = auto()
    RUN_COUNT = auto()
    # Set only for a graph with adapters.
    SCALES = auto()


@dataclass(frozen=True, eq=False)
class Buffer:
    """`size` bytes for each of `count`, or for each thread if there is no count.

    `by_row` says that item i of a row kernel writes only the i-th part.
    """

    count: Register | None
    size: int
    by_row: bool = True


class Counter:
    """A register in which one kernel counts the work of later stages. It is written once in a step."""


Argument = Buffer | Counter | Register | int | float | np.ndarray[Any, Any]


class Fetch(NamedTuple):
    """What a product needs from the expert cache before it can run."""

    stack: Tensor
    demand: NDArray[np.int64]  # each expert's rows, written by an earlier stage
    homes: NDArray[np.int32]  # for the cache to write: where each expert is, or -1 to leave it for another group


@dataclass(frozen=True, eq=False)
class Call:
    """A kernel, run for `count` times `spread` items. One with no `spread` is a row kernel.

    Of the buffers among its arguments it writes only `result`, and scratch space. A row kernel reads only its own
    row of the others, unless it `gathers`. It waits for `after` and `also`, though it reads no result of theirs.
    """

    kernel: Native
    arguments: Sequence[Argument]
    result: Buffer | None
    count: Register | Counter
    spread: int | None = None
    gathers: bool = False
    after: "Call | None" = None
    fetch: Fetch | None = None
    also: "Call | None" = None

    @property
    def buffers(self) -> list[Buffer]:
        return [argument for argument in self.arguments if isinstance(argument, Buffer)]


def stages_of(calls: Iterable[Call]) -> list[list[Call]]:
    """Put each call as early as it can go. Threads meet between stages, so fewer is faster.

    Row kernels take the even levels, where a stage is a chain run on one row at a time. The others take the odd
    levels, where a stage's calls are independent and their items are pooled.
    """
    levels: dict[Buffer | Call | None, int] = {}
    stages: dict[tuple[int, Register | Counter], list[Call]] = defaultdict(list)
    for call in calls:
        ready = max(levels.get(source, 0) for source in (call.after, call.also, *call.buffers))
        level = ready + (call.spread is not None or call.gathers)
        level += (level + (call.spread is not None)) % 2
        levels[call] = level
        if call.result:
            levels[call.result] = level
        stages[level, call.count].append(call)
    return [stages[key] for key in sorted(stages, key=lambda key: key[0])]


class Leg:
    """Stages that run with no Python between them. If its experts come in groups, all but the last run `products`."""

    def __init__(self, stages: Sequence[list[Call]], encode: Callable[[list[Call]], list[int]]) -> None:
        products = [call for call in stages[0] if call.fetch]
        self.fetches = [call.fetch for call in products if call.fetch]
        parts = ([products] if products else [], stages)
        self._words = [np.array([len(part), *chain(*map(encode, part))], np.int64) for part in parts]
        self.products, self.whole = (words.ctypes.data for words in self._words)


class Scratch:
    """Buffers' memory, which programs that take turns can share. A model cut into pieces has two for each layer."""

    def __init__(self) -> None:
        self._held: WeakValueDictionary[tuple[Register | None, int, int], NDArray[np.uint8]] = WeakValueDictionary()

    def take(self, buffers: Mapping[int, Buffer], room: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Separate memory for each of one program's buffers."""
        taken: dict[int, int] = defaultdict(int)
        for slot, buffer in buffers.items():
            taken[buffer.size] += 1
            memory = self._held.get(key := (buffer.count, buffer.size, taken[buffer.size]))
            if memory is None or len(memory) < room * buffer.size:
                memory = self._held[key] = system.reserve(room * buffer.size, dense=True)
            yield slot, memory


class Program:
    """Calls, ready to run once `fit` has been given the step's counts and `place` the addresses of `external`."""

    def __init__(self, calls: Iterable[Call], external: Iterable[Buffer], threads: int, scratch: Scratch) -> None:
        self.stages = stages_of(calls)
        self._threads, self._scratch = threads, scratch
        self._values = [0] * len(Register)
        self._slots = {buffer: self._add(0, buffer.size, 0) for buffer in external}
        self._counters: dict[Counter, int] = {}
        self._shared: dict[int, Buffer] = {}
        self._memory: dict[int, np.ndarray[Any, Any]] = {}
        self._assign_buffers()
        cuts = [index for index, stage in enumerate(self.stages) if any(call.fetch for call in stage)]
        self.legs = [Leg(self.stages[start:stop], self._encode) for start, stop in pairwise([0, *cuts, None])]
        self.registers = np.array(self._values, np.int64)
        self.registers_address = self.registers.ctypes.data
        self._room = dict.fromkeys((buffer.count for buffer in self._shared.values()), 0)

    def place(self, buffer: Buffer, address: int) -> None:
        self.registers[self._slots[buffer]] = address

    def fit(self) -> None:
        """Grow the buffers that are too small for the counts now in the registers."""
        for count, room in self._room.items():
            needed = self._threads if count is None else int(self.registers[count])
            if needed > room:
                room = max(needed, min(2 * room, needed + 256))
                buffers = {slot: buffer for slot, buffer in self._shared.items() if buffer.count == count}
                for slot, memory in self._scratch.take(buffers, room):
                    self._memory[slot], self.registers[slot] = memory, memory.ctypes.data
                self._room[count] = room

    def _add(self, *values: int) -> int:
        self._values += values
        return len(self._values) - len(values)

    def _assign_buffers(self) -> None:
        """A buffer's memory passes to another of its size after the last stage that uses it."""
        last = {buffer: stage for stage in self.stages for call in stage for buffer in call.buffers}
        free: dict[tuple[Register | None, int], list[int]] = defaultdict(list)
        for stage in self.stages:
            buffers = dict.fromkeys(buffer for call in stage for buffer in call.buffers)
            for buffer in (buffer for buffer in buffers if buffer not in self._slots):
                # What lives only inside one chain needs a row for each thread, which stays in its cache.
                passing = last[buffer] is stage and buffer.by_row and stage[0].spread is None
                count, size = (
                    (None, -(-buffer.size // 128) * 128) if passing or not buffer.count else (buffer.count, buffer.size)
                )
                if not free[count, size]:
                    slot = self._add(0, size, 0) if count else self._add(0, 0, size)
                    self._shared[slot] = Buffer(count, size)
                    free[count, size].append(slot)
                self._slots[buffer] = free[count, size].pop()
            for buffer in buffers:
                if last[buffer] is stage and (held := self._shared.get(self._slots[buffer])):
                    free[held.count, held.size].append(self._slots[buffer])

    def _encode(self, stage: list[Call]) -> list[int]:
        words, items = [], 0
        for call in stage:
            first, items = (0, 1) if call.spread is None else (items, items + call.spread)
            words += [4 + len(call.arguments), call.kernel.address, first, items, *map(self._register, call.arguments)]
        return [4 + len(words), self._register(stage[0].count), items, len(stage), *words]

    def _register(self, argument: Argument) -> int:
        if isinstance(argument, Register):
            return argument
        if isinstance(argument, Buffer):
            return self._slots[argument]
        if isinstance(argument, Counter):
            return self._counters.setdefault(argument, self._add(0))
        if isinstance(argument, float):
            return self._add(*struct.unpack("q", struct.pack("d", argument)))
        return self._add(argument if isinstance(argument, int) else argument.ctypes.data)
