"""The planner's answer, and how it is told to the user."""

from collections.abc import Iterator
from typing import NamedTuple

from plait.graph.state import State

# The number of the CPU among the devices. GPUs follow it.
HOST = 0


class Device(NamedTuple):
    name: str
    free: int


class Part(NamedTuple):
    """What one device does. Sizes are in bytes."""

    device: Device
    layers: range
    weights: int  # that it holds whole
    experts: int  # among those
    share: float  # of a context's memory
    cached: frozenset[str] = frozenset()  # the stacks of experts that it reads through a cache
    budget: int = 0  # of that cache
    lent: int = 0  # the experts that the host keeps for the GPUs' caches

    def line(self) -> str:
        layers = self.layers
        told = [f"layers {layers[0]} to {layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}"] if layers else []
        if self.weights:
            experts = f" ({mebibytes(self.experts)} are experts)" if self.experts else ""
            told.append(f"{mebibytes(self.weights)} of weights{experts}")
        if self.cached:
            told.append(f"{mebibytes(self.budget)} of expert cache")
        if self.lent:
            told.append(f"{mebibytes(self.lent)} of experts for the GPU's cache")
        return f"{self.device.name}: {', '.join(told) or 'nothing'}; {mebibytes(self.device.free)} free"


class Placement(NamedTuple):
    """Devices go by their numbers."""

    parts: dict[int, Part]  # every device
    weights: dict[str, int]  # where the ops that read each tensor run
    states: dict[State, int]  # an encoder's scratch has no home

    @property
    def used(self) -> list[int]:
        """The devices that run ops."""
        return sorted({*self.weights.values(), *self.states.values()})

    @property
    def head(self) -> int:
        """Where the logits are computed."""
        return next(reversed(self.weights.values()))

    def lines(self) -> Iterator[str]:
        return (part.line() for number, part in self.parts.items() if number != HOST or part.lent or HOST in self.used)


def mebibytes(size: float) -> str:
    return f"{size / 2**20:,.{0 if size >= 10 << 20 else 2}f} MiB"
