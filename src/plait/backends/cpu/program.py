"""Arrange kernel calls into stages, give their buffers memory, and encode the result for kernels/step.py."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any

import numpy as np

from plait.backends.cpu import system
from plait.backends.cpu.jit import Native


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


@dataclass(frozen=True, eq=False)
class Call:
    """A kernel, run for `count` times `spread` items. One with no `spread` is a row kernel.

    Of the buffers among its arguments it writes only `result`, and scratch space. A row kernel reads only its own
    row of the others, unless it `gathers`. `after` is a call that it depends on without reading its result.
    """

    kernel: Native
    arguments: Sequence[Argument]
    result: Buffer | None
    count: Register | Counter
    spread: int | None = None
    gathers: bool = False
    after: "Call | None" = None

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
        ready = max(levels.get(source, 0) for source in (call.after, *call.buffers))
        level = ready + (call.spread is not None or call.gathers)
        level += (level + (call.spread is not None)) % 2
        levels[call] = level
        if call.result:
            levels[call.result] = level
        stages[level, call.count].append(call)
    return [stages[key] for key in sorted(stages, key=lambda key: key[0])]


class Program:
    """Calls, ready to run once `fit` has been given the step's counts and `place` the addresses of `external`."""

    def __init__(self, calls: Iterable[Call], external: Iterable[Buffer], threads: int) -> None:
        self.stages = stages_of(calls)
        self._threads = threads
        self._values = [0] * len(Register)
        self._slots = {buffer: self._add(0, buffer.size, 0) for buffer in external}
        self._counters: dict[Counter, int] = {}
        self._shared: dict[int, Buffer] = {}
        self._memory: dict[int, np.ndarray[Any, Any]] = {}
        self._assign_buffers()
        words = [len(self.stages)]
        for stage in self.stages:
            words += self._encode(stage)
        self.words, self.registers = np.array(words, np.int64), np.array(self._values, np.int64)
        self.addresses = (self.words.ctypes.data, self.registers.ctypes.data)
        self._room = dict.fromkeys((buffer.count for buffer in self._shared.values()), 0)

    def place(self, buffer: Buffer, address: int) -> None:
        self.registers[self._slots[buffer]] = address

    def fit(self) -> None:
        """Grow the buffers that are too small for the counts now in the registers."""
        for count, room in self._room.items():
            needed = self._threads if count is None else int(self.registers[count])
            if needed > room:
                room = max(needed, min(2 * room, needed + 256))
                for slot, buffer in self._shared.items():
                    if buffer.count == count:
                        self._memory[slot] = system.reserve(room * buffer.size, dense=True)
                        self.registers[slot] = self._memory[slot].ctypes.data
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
