"""An adapter: a small change to a model, which each span of a batch may take at a scale of its own.

Its `Changes` are a value that lives for as long as something holds it: the `Adapter` until it is closed, and any
`Mix` that was made before then. Contexts and backends hold them weakly, so nothing has to be unregistered.
"""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from plait.errors import BatchError

Floats = NDArray[np.float32]

_LARGEST_SCALE = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class LowRank:
    """`gain * b @ a` is added to a matrix of [outputs, inputs]. A table's "outputs" are its tokens.

    For a stack of experts, either or both have the experts as a first axis; one without it serves them all.
    """

    a: Floats  # [rank, inputs]
    b: Floats  # [outputs, rank]
    gain: float = 1.0  # alpha / rank, or 1 where alpha is 0

    @property
    def rank(self) -> int:
        return int(self.b.shape[-1])


@dataclass(frozen=True, eq=False)
class Changes:
    """What an adapter does. The arrays must not be altered afterwards."""

    # By GGUF name, such as "blk.0.attn_q.weight". "token_embd.weight" changes only the lookup, and "output.weight"
    # only the head, even where the model ties the two.
    pairs: Mapping[str, LowRank] = field(default_factory=dict)
    # [width] each, added to the output of the layer of that number, counted from 0.
    directions: Mapping[int, Floats] = field(default_factory=dict)

    @cached_property
    def digest(self) -> bytes:
        """SHA-256 of the content. Saved sequences carry it, so it must never change; see docs/batches.md."""
        parts = [(f"{name} {float(pair.gain)!r}", (pair.a, pair.b)) for name, pair in sorted(self.pairs.items())]
        digest = hashlib.sha256()
        for label, arrays in (*parts, *((f"direction.{n}", (self.directions[n],)) for n in sorted(self.directions))):
            for array in arrays:
                digest.update(f"{label} {list(array.shape)}\n".encode())
                digest.update(np.ascontiguousarray(array, "<f4").data)
        return digest.digest()


class Adapter:
    """A LoRA or a control vector, as a key in `adapters={adapter: scale}`."""

    def __init__(self, name: str, changes: Changes, invocation: Sequence[int] = ()) -> None:
        self.name = name
        # An activated LoRA applies from the last place where a prompt has these tokens. Only the engine reads this.
        self.invocation = tuple(invocation)
        self.digest = changes.digest
        self.changes: Changes | None = changes

    def close(self) -> None:
        """Unload it. Batches and requests that already use it are unharmed, and its memory goes with the last one."""
        self.changes = None

    def __repr__(self) -> str:
        return f"<{'Adapter' if self.changes else 'Closed adapter'} {self.name!r}>"


class Mix:
    """Adapters and their scales, checked and put in an order that depends only on their content."""

    __slots__ = ("key", "parts")

    def __init__(self, adapters: Mapping[Adapter, float]) -> None:
        if not isinstance(adapters, Mapping):
            raise BatchError(f"adapters must be a dict of scales by adapter, not {type(adapters).__name__}")
        given: dict[bytes, tuple[Changes, list[float]]] = {}
        for adapter, scale in adapters.items():
            if not isinstance(adapter, Adapter):
                raise BatchError(f"adapters must come from load_adapter, and {adapter!r} does not")
            if (changes := adapter.changes) is None:
                raise BatchError(f"the adapter {adapter.name!r} has been unloaded")
            given.setdefault(adapter.digest, (changes, []))[1].append(_scale(adapter, scale))
        summed = ((changes, _single(sum(sorted(scales)))) for _, (changes, scales) in sorted(given.items()))
        self.parts = tuple((changes, scale) for changes, scale in summed if scale)
        # Equal keys mean equal results. With no adapter, or none but at scale 0, it is empty.
        self.key = b"".join(changes.digest + struct.pack("<f", scale) for changes, scale in self.parts)

    @staticmethod
    def of(adapters: "Mapping[Adapter, float] | Mix | None") -> "Mix":
        return adapters if isinstance(adapters, Mix) else Mix({} if adapters is None else adapters)

    def __bool__(self) -> bool:
        return bool(self.parts)


def _scale(adapter: Adapter, scale: object) -> float:
    number = scale.item() if isinstance(scale, np.generic) else scale
    if isinstance(number, bool) or not isinstance(number, int | float) or not abs(number) <= _LARGEST_SCALE:
        raise BatchError(f"the scale of the adapter {adapter.name!r} must be a finite number, not {scale!r}")
    return float(number)


def _single(scale: float) -> float:
    """Kernels take scales as float32."""
    return float(np.float32(np.clip(scale, -_LARGEST_SCALE, _LARGEST_SCALE)))
