"""Finding a device, and what kernels need to know of it."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from plait.errors import InputError, NoRoomError, UnsupportedError

# Left free for a step's intermediate results, the compiled kernels and the captured graphs.
WORKING_BYTES = 1 << 30


@dataclass(frozen=True)
class Device:
    """Tests describe a GPU, but keep its tensors on the CPU."""

    place: torch.device
    name: str
    capability: int
    processors: int
    shared_bytes: int

    @property
    def real(self) -> bool:
        return self.place.type == "cuda"

    def free_bytes(self) -> int:
        if not self.real:
            return WORKING_BYTES
        with self.current():
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info()[0]
        return free - min(WORKING_BYTES, free // 4)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's device."""
        try:
            with torch.cuda.device(self.place) if self.real else nullcontext():
                yield
        except torch.OutOfMemoryError:
            advice = "a smaller context_size or micro_batch needs less"
            raise NoRoomError(f"{self.name} ran out of memory; {advice}") from None


def find(name: str) -> Device:
    """The GPU called "cuda" or "cuda:N"."""
    if not (match := re.fullmatch(r"cuda(?::?([0-9]{1,4}))?", name.lower())):
        raise InputError(f'device {name!r} is not understood; name a GPU as "cuda" or "cuda:N"')
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if torch.version.cuda is None:
        raise UnsupportedError(f"device {name!r} is missing: PyTorch {torch.__version__} was built without CUDA")
    if index >= count or not torch.cuda.is_available():
        found = f"the last GPU is cuda:{count - 1}" if index >= count > 0 else "no working NVIDIA GPU was found"
        raise UnsupportedError(f"device {name!r} is missing: {found}")
    facts = torch.cuda.get_device_properties(index)
    label, capability = f"cuda:{index} ({facts.name})", 10 * facts.major + facts.minor
    if capability < 80:
        raise UnsupportedError(f"{label} has compute capability {capability / 10}, and plait needs 8.0 or later")
    if not any(map(shutil.which, ("gcc", "clang"))) and "CC" not in os.environ:
        raise UnsupportedError(f"device {name!r} needs gcc or clang, with which Triton builds its launchers")
    place = torch.device("cuda", index)
    shared_bytes = facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Device(place, label, capability, facts.multi_processor_count, shared_bytes)
