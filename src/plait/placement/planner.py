"""Fit a model and its context to the devices' free memory. It is arithmetic only: nothing is read or allocated."""

import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from plait.errors import InputError, NoRoomError, UnsupportedError
from plait.graph.state import Paged, State
from plait.memory.experts import automatic_budget
from plait.placement.needs import Needs, Weight
from plait.placement.placement import HOST, Device, Part, Placement, mebibytes
from plait.quant.layouts import F16
from plait.runtime.capacity import row_bytes

# The steps in which to search for the fraction of the experts that a cache keeps, and of each GPU that is filled.
_STEPS = 256
_FILLS = 2**24
# A GPU's cache that holds less of the experts than this is not turned on unasked.
_LEAST_KEPT = 1 / 4


class Wishes(NamedTuple):
    gpu_layers: int | None = None  # at most
    cpu_moe: int = 0  # the first layers, whose experts stay on the host
    overrides: Sequence[tuple[re.Pattern[str], int]] = ()  # the first that matches a tensor's name gives its device
    expert_cache: int | None = None  # bytes; None if the planner may choose


class _Retreat(NamedTuple):
    """What the GPUs leave to the host."""

    layers: int  # the first so many
    experts: int  # those of the first so many layers
    tables: bool = False
    kept: float = 0  # if the GPUs cache experts unasked, the fraction that they have room for


def plan(needs: Needs, devices: Sequence[Device], wishes: Wishes) -> Placement:
    """`devices` are the host and then the GPUs, which take the last layers in that order.

    What does not fit goes to the host: experts first, then tables, then whole layers.
    """
    planner = _Planner(needs, devices, wishes)
    retreat = planner.retreat()
    if len(devices) <= 2:
        return planner.placement(retreat, 1)
    # The least fraction of each GPU that will do leaves them all equally full, so that the context can grow most.
    parts = bisect_left(range(_FILLS), True, key=lambda parts: planner.spread(retreat, parts / _FILLS) is not None)
    return planner.placement(retreat, parts / _FILLS)


def _pool(state: State) -> str:
    return "slots" if not isinstance(state, Paged) else "windows" if state.window else "pages"


class _Planner:
    def __init__(self, needs: Needs, devices: Sequence[Device], wishes: Wishes) -> None:
        self._needs, self._devices, self._wishes = needs, devices, wishes
        self._pinned: dict[str, int] = {}
        for pattern, device in wishes.overrides:
            if not (names := [weight.name for weight in needs.weights if pattern.search(weight.name)]):
                raise InputError(f"the tensor override {pattern.pattern!r} matches none of the model's weights")
            self._pinned = dict.fromkeys(names, device) | self._pinned
        self._free = [weight for weight in needs.weights if weight.name not in self._pinned]
        self._room = [device.free for device in devices]
        for weight in needs.weights:
            if weight.name in self._pinned:
                home = self._pinned[weight.name]
                self._room[home] -= weight.size if home == HOST else weight.packed
        # For each pool, the bytes that the layers before each one have in it.
        self._pools = {_pool(state): [0] * (needs.layers + 1) for state in needs.states}
        for state in needs.states:
            for layer in range(needs.layer_of(state) + 1, needs.layers + 1):
                self._pools[_pool(state)][layer] += row_bytes(state, F16)
        if wishes.expert_cache and not any(weight.role == "experts" for weight in needs.weights):
            raise UnsupportedError("expert_cache is set, but the model has no experts")

    def retreat(self) -> _Retreat:
        """The least that the host must take."""
        layers, wishes = self._needs.layers, self._wishes
        for device, room in zip(self._devices[1:], self._room[1:], strict=True):
            if room < 0:
                numbers = f"they take {mebibytes(device.free - room)}, and {mebibytes(device.free)} is free"
                raise NoRoomError(f"the tensors that are overridden to {device.name} do not fit: {numbers}")
        most = 0 if len(self._devices) == 1 else layers if wishes.gpu_layers is None else wishes.gpu_layers
        asked = _Retreat(max(layers - most, 0), min(wishes.cpu_moe, layers))
        if self._fits(asked):
            return asked
        if wishes.expert_cache is None and not wishes.cpu_moe:
            steps = range(_STEPS - 1, math.ceil(_LEAST_KEPT * _STEPS) - 1, -1)
            cached = self._first([asked._replace(kept=step / _STEPS) for step in steps])
            if cached and sum(one.packed for one in self._free if self._in_ram(cached, one)) <= self._room[HOST]:
                return cached
        retreats = [asked._replace(experts=count) for count in range(asked.experts + 1, layers + 1)]
        retreats += [_Retreat(count, layers, tables=True) for count in range(asked.layers, layers)]
        return self._first(retreats) or _Retreat(layers, layers)

    def _fits(self, retreat: _Retreat) -> bool:
        return self.spread(retreat, 1) is not None

    def _first(self, retreats: Sequence[_Retreat]) -> _Retreat | None:
        index = bisect_left(retreats, True, key=self._fits)
        return retreats[index] if index < len(retreats) else None

    def _cached(self, retreat: _Retreat, weight: Weight) -> bool:
        """Whether a GPU reads it through a cache. With `cpu_moe`, a cache is for just the experts that that names."""
        wishes = self._wishes
        asked = bool(wishes.expert_cache) and (not wishes.cpu_moe or weight.layer < wishes.cpu_moe)
        return weight.role == "experts" and weight.layer >= retreat.layers and (asked or retreat.kept > 0)

    def _in_ram(self, retreat: _Retreat, weight: Weight) -> bool:
        moved = {"experts": weight.layer < retreat.experts, "table": retreat.tables, "dense": False}[weight.role]
        return moved or weight.layer < retreat.layers or self._cached(retreat, weight)

    def _kept(self, retreat: _Retreat) -> float:
        cached = sum(weight.packed for weight in self._free if self._cached(retreat, weight))
        return retreat.kept or min((self._wishes.expert_cache or 0) / max(cached, 1), 1)

    def _share(self, layers: range) -> float:
        """The most that these layers have of any pool. However a context divides its bytes, they take no more."""
        if self._needs.scratch:
            return float(bool(layers))
        return max(((sums[layers.stop] - sums[layers.start]) / sums[-1] for sums in self._pools.values()), default=0)

    def spread(self, retreat: _Retreat, fill: float) -> list[range] | None:
        """Each device's layers, if no GPU uses more than this fraction of its room."""
        needs, kept = self._needs, self._kept(retreat)
        costs = [0.0] * needs.layers
        for weight in self._free:
            fraction = kept if self._cached(retreat, weight) else not self._in_ram(retreat, weight)
            costs[weight.layer] += fraction * weight.packed
        ranges, stop = [range(retreat.layers)], retreat.layers
        for room in self._room[1:]:
            start, held = stop, 0.0
            while stop < needs.layers:
                held += costs[stop]
                if held + self._share(range(start, stop + 1)) * needs.context_bytes > fill * room:
                    break
                stop += 1
            ranges.append(range(start, stop))
        return ranges if stop == needs.layers else None

    def placement(self, retreat: _Retreat, fill: float) -> Placement:
        needs, kept, ranges = self._needs, self._kept(retreat), self.spread(retreat, fill)
        assert ranges is not None
        homes = [number for number, layers in enumerate(ranges) for _ in layers]
        cached = {weight.name for weight in self._free if self._cached(retreat, weight)}
        moved = {weight.name: HOST for weight in self._free if self._in_ram(retreat, weight)}
        moved = {name: home for name, home in moved.items() if name not in cached} | self._pinned
        weights = {weight.name: moved.get(weight.name, homes[weight.layer]) for weight in needs.weights}
        parts = {}
        for number, (device, layers) in enumerate(zip(self._devices, ranges, strict=True)):
            own = [weight for weight in needs.weights if weights[weight.name] == number]
            sizes: Counter[str] = Counter()
            for weight in own:
                sizes["cached" if weight.name in cached else weight.role] += (
                    weight.size if number == HOST else weight.packed
                )
            names, budget = frozenset(weight.name for weight in own) & cached, int(kept * sizes["cached"])
            whole = sizes.total() - sizes["cached"]
            parts[number] = Part(device, layers, whole, sizes["experts"], self._share(layers), names, budget)
        lent = sum(weight.packed for weight in self._free if weight.name in cached)
        experts = {weight.name for weight in needs.weights if weight.role == "experts" and weights[weight.name] == HOST}
        parts[HOST] = self._host(parts[HOST]._replace(lent=lent), frozenset(experts), parts)
        states = {} if needs.scratch else {state: homes[needs.layer_of(state)] for state in needs.states}
        return Placement(parts, weights, states)

    def _host(self, part: Part, experts: frozenset[str], parts: dict[int, Part]) -> Part:
        """Its experts are read from the file if that was asked for, or if they must be. Its context can be capped."""
        asked, free, others = self._wishes.expert_cache, part.device.free, part.weights - part.experts + part.lent
        chosen = asked is None or (asked and part.lent)
        if experts and (budget := automatic_budget(part.experts, others, free) if chosen else asked):
            budget = min(budget, part.experts)
            part = part._replace(weights=part.weights - part.experts, experts=0, cached=experts, budget=budget)
        if (needed := part.weights + part.lent + part.budget) > free:
            taken = sum(other.weights for number, other in parts.items() if number != HOST)
            gpus = f", beyond the {mebibytes(taken)} placed on GPUs" if len(parts) > 1 else ""
            what = "weights and expert cache" if part.budget else "weights"
            numbers = f"its {what} need {mebibytes(needed)} of memory{gpus}, and {mebibytes(free)} is free"
            raise NoRoomError(f"the model does not fit: {numbers}")
        return part
