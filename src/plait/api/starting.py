"""Two savings for `load`, much of whose time goes on imports that keep only one core busy."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from plait.errors import NoRoomError

if TYPE_CHECKING:
    from plait.backends.cpu.system import Touched

# Below this, a thread costs what it saves.
_LEAST_BYTES = 32 << 20


@contextmanager
def collector_paused() -> Iterator[None]:
    """Loading makes objects that last. Searching them for cycles, again and again, took a tenth of a start."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            if not gc.get_freeze_count():
                # This pair moves everything to the oldest generation unexamined.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


@contextmanager
def memory_for(source: object) -> Iterator["Touched | None"]:
    """If `source` is a GGUF file that fits with ease, have the system clear pages for its weights meanwhile."""
    from plait.backends.cpu import system

    memory = None
    if isinstance(source, str | os.PathLike):
        # A bad path is reported by whoever opens it.
        with suppress(OSError, ValueError, NoRoomError):
            path = os.path.expanduser(source)
            size = os.path.getsize(path) if os.fsdecode(path).lower().endswith(".gguf") else 0
            if _LEAST_BYTES <= size <= system.free_memory() // 3:
                # The file also holds a vocabulary, and packing adds some padding.
                memory = system.Touched(size - size // 16, size + size // 8)
    try:
        yield memory
    finally:
        if memory:
            memory.drop()
