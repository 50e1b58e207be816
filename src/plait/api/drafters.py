"""From `load`'s arguments about speculation to drafters. A file's architecture decides its kind."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from plait.backends.base import Backend
from plait.engine.speculation.drafter import Drafter
from plait.formats import Checkpoint
from plait.graph.state import State
from plait.models import Description
from plait.models.weights import Recode
from plait.quant.tensor import Tensor
from plait.runtime.context import Context


class Target(NamedTuple):
    """The model to draft for. Its weights are loaded."""

    checkpoint: Checkpoint
    description: Description
    backend: Backend
    recode: Recode | None  # what `quant=` does to its weights
    backend_for: Callable[[Iterable[Tensor]], Backend]  # one of its devices, with room for these too


class Loaded(NamedTuple):
    """A drafter's weights are loaded before the engine's context is sized, which leaves room for its `states`."""

    states: Sequence[State]
    start: Callable[[Context], Drafter]  # given the engine's context


def own_head(target: Target) -> Loaded | None:
    """The drafter in the model's own files, if they have one."""
    return None


def from_file(file: Checkpoint, target: Target) -> Loaded:
    """The drafter that `draft=` names. Each kind imports its code only once it is chosen."""
    return _small_model(file, target)


def _small_model(file: Checkpoint, target: Target) -> Loaded:
    raise NotImplementedError
