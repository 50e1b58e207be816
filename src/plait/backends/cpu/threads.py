"""Persistent threads that spin in native code between steps, and sleep in Python when none comes."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np
from numpy.typing import NDArray

from plait.backends.cpu import system
from plait.backends.cpu.jit import NATIVE, Jit, Native
from plait.backends.cpu.kernels import step


def _follow(kernel: Native, control: NDArray[np.int64], thread: int, alarm: SimpleQueue[bool]) -> None:
    while alarm.get():
        kernel(control, thread=thread)


def _dismiss(control: NDArray[np.int64], workers: list[threading.Thread], alarms: list[SimpleQueue[bool]]) -> None:
    control[step.DISMISSED] = 1
    for alarm in alarms:
        alarm.put(False)
    # Their code is unmapped as the interpreter shuts down, so none may still be spinning in it.
    for worker in workers:
        if worker is not threading.current_thread():
            worker.join()


class _Errand:
    """A program of one stage, whose kernel is a Python function."""

    def __init__(self) -> None:
        self.function: Callable[[int], object] = int
        self.done: list[int] = []
        self.errors: list[BaseException] = []
        self._kernel = NATIVE(self._run)
        address = ctypes.cast(self._kernel, ctypes.c_void_p).value
        self._words, self.count = np.array([1, 8, 0, 1, 1, 4, address, 0, 1], np.int64), np.zeros(1, np.int64)
        self.addresses = (self._words.ctypes.data, self.count.ctypes.data)

    def _run(self, arguments: int, registers: int, item: int, thread: int) -> None:
        # An exception cannot pass through native code.
        try:
            if not self.errors:
                self.function(item)
                self.done.append(item)
        except BaseException as error:
            self.errors.append(error)


class Team:
    """`count` threads, of which the caller of `run` is one."""

    def __init__(self, jit: Jit, count: int) -> None:
        self.count = count
        self._lead = jit.kernel(step.lead)
        self._control = system.reserve(8 * (step.CLAIMED + count * step.LINE), dense=False).view(np.int64)
        self._control[[step.THREADS, step.YIELD]] = count, system.yield_address()
        self._address = self._control.ctypes.data
        self._errand: _Errand | None = None
        self._alarms: list[SimpleQueue[bool]] = [SimpleQueue() for _ in range(count - 1)]
        workers: list[threading.Thread] = []
        self.close = weakref.finalize(self, _dismiss, self._control, workers, self._alarms)
        for thread, alarm in enumerate(self._alarms, 1):
            arguments = (jit.kernel(step.follow), self._control, thread, alarm)
            worker = threading.Thread(target=_follow, args=arguments, name=f"plait-cpu-{thread}", daemon=True)
            worker.start()
            workers.append(worker)

    def run(self, program: int, registers: int) -> None:
        """Run the program at this address. Callers must take turns."""
        for alarm in self._alarms:
            # A thread that is about to stop spinning finds the alarm already set, so none sleeps through a step.
            if alarm.empty():
                alarm.put(True)
        self._lead(self._address, program, registers)

    def each(self, function: Callable[[int], object], count: int) -> None:
        """Call a function for every item. In the middle of a step, a pool would fight these threads for their cores."""
        errand = self._errand = self._errand or _Errand()
        errand.function, errand.count[0], errand.done, errand.errors = function, count, [], []
        self.run(*errand.addresses)
        errand.function = int
        if len(errand.done) < count or errand.errors:
            # Only Ctrl-C, as an item starts, can end one with no error noted.
            raise errand.errors[0] if errand.errors else KeyboardInterrupt
