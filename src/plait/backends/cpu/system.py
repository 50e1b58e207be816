"""All that differs between Linux, macOS and Windows: counting cores and memory, reserving pages, yielding."""

import contextlib
import ctypes
import math
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from plait.errors import NoRoomError

_HUGE_PAGE = 2 << 20
_MAP_NORESERVE = 0x4000
_TOUCHED_AT_ONCE = 64 << 20


def _fields(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, in versions 2 and 1. A limit on any of them binds it."""
    for line in _fields(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / folder


def cpu_quota(root: Path = Path("/")) -> int | None:
    """How many cores' time a container allows, rounded up."""
    quotas = []
    for group in _cgroups(root, "cpu"):
        limit = _fields(group / "cpu.max") or _fields(group / "cpu.cfs_quota_us") + _fields(group / "cpu.cfs_period_us")
        if len(limit) == 2 and limit[0].isdigit():
            quotas.append(math.ceil(int(limit[0]) / int(limit[1])))
    return min(quotas, default=None)


def default_threads(root: Path = Path("/")) -> int:
    """The least of physical cores, affinity and quota."""
    if sys.platform == "linux":
        # Hyperthreads of one core list the same siblings.
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({tuple(_fields(root / topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        import psutil

        cores = psutil.cpu_count(logical=False) or 1
    return max(1, min(cores, cpu_quota(root) or cores))


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be used without swapping or passing a container's limit."""
    if "MemAvailable:" in (words := _fields(root / "proc/meminfo")):
        # Importing psutil would add a twentieth to start-up.
        free = [1024 * int(words[words.index("MemAvailable:") + 1])]
    else:
        import psutil

        free = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        limit = _fields(group / "memory.max") or _fields(group / "memory.limit_in_bytes")
        used = _fields(group / "memory.current") or _fields(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            # Cached files count as used, but give way.
            words = _fields(group / "memory.stat")
            counts = dict(zip(words[::2], words[1::2], strict=False))
            cached = sum(int(counts.get(name, 0)) for name in ("active_file", "inactive_file"))
            free.append(int(limit[0]) - int(used[0]) + cached)
    return max(0, min(free))


def reserve(size: int, dense: bool) -> NDArray[np.uint8]:
    """Zeroed, page-aligned bytes that cost memory only once touched. If `dense`, all will be, so huge pages pay."""
    slack = _HUGE_PAGE if dense and size >= _HUGE_PAGE else 0
    try:
        if sys.platform == "win32":
            region = mmap.mmap(-1, size + slack + 1)
        else:
            lazy = _MAP_NORESERVE if sys.platform == "linux" else 0
            region = mmap.mmap(-1, size + slack + 1, flags=mmap.MAP_PRIVATE | lazy)
    except (OSError, OverflowError) as error:
        raise NoRoomError(f"cannot reserve {size / 1e6:,.0f} MB of memory: {error}") from None
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # kernels built without huge pages refuse the hint
            region.madvise(mmap.MADV_HUGEPAGE if dense else mmap.MADV_NOHUGEPAGE)
    array = np.frombuffer(region, np.uint8)
    start = -array.ctypes.data % slack if slack else 0
    return array[start : start + size]


class Touched:
    """`room` dense bytes, the first `size` of which a thread touches, so that their pages are cleared ahead of use."""

    def __init__(self, size: int, room: int) -> None:
        self._size = size
        self._memory: NDArray[np.uint8] | None = reserve(room, dense=True)
        self._thread = threading.Thread(target=self._touch, name="plait-touch", daemon=True)
        self._thread.start()

    def _touch(self) -> None:
        for start in range(0, self._size, _TOUCHED_AT_ONCE):
            if (memory := self._memory) is None:
                return
            # NumPy lets go of the GIL for this.
            memory[start : min(start + _TOUCHED_AT_ONCE, self._size) : mmap.PAGESIZE] = 0

    def take(self, size: int) -> NDArray[np.uint8] | None:
        """The memory, once, if it holds `size` bytes and wastes none."""
        memory = self._memory
        self.drop()
        return memory[:size] if memory is not None and self._size <= size <= len(memory) else None

    def drop(self) -> None:
        self._memory = None
        self._thread.join()


def yield_address() -> int:
    """The native function by which a waiting thread offers its core to another."""
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value or 0
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
