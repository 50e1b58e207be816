"""The cluster's machines, and how actors share them."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import ray

from plait.backends.cpu.system import default_threads
from plait.errors import UnavailableError


class Machine(NamedTuple):
    id: str
    address: str
    memory: float
    gpus: int


def machines() -> list[Machine]:
    """Those that are up, the largest first. One started with `--num-cpus 0` takes no part."""
    found = [
        Machine(node["NodeID"], node["NodeManagerAddress"], has.get("memory", 0), int(has.get("GPU", 0)))
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"] and (has := node["Resources"]).get("CPU")
    ]
    if not found:
        raise UnavailableError("the Ray cluster has no machine with CPUs")
    return sorted(found, key=lambda machine: (-machine.memory, machine.address))


def roomiest(taken: Iterable[Machine]) -> Machine:
    """For one more stage: the largest of the machines that have the fewest."""
    counts = Counter(machine.id for machine in taken)
    return min(machines(), key=lambda machine: counts[machine.id])


def own_threads(threads: int | None, sharers: int) -> int:
    """For one of `sharers` actors on the machine that calls this."""
    return threads or max(default_threads() // sharers, 1)
