"""Several backends as one, under the contract in backends/base.py."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from plait.backends.base import Backend, Plan, Progress, Storage
from plait.graph.graph import Graph
from plait.graph.ops import Node
from plait.graph.state import State
from plait.graph.step import Step
from plait.memory.experts import ExpertCache
from plait.placement.pieces import Floats, Piece, pieces_of
from plait.placement.placement import Placement
from plait.placement.splitter import split_graph, weights_of
from plait.quant.layouts import Layout
from plait.quant.tensor import Tensor


class Composite:
    """`members` has a backend for each device that the placement uses, by the device's number."""

    def __init__(self, members: dict[int, Backend], placement: Placement) -> None:
        self._members, self._placement = members, placement
        self._blank = Tensor.of("blank", np.zeros((1, 1)))
        self.backends = tuple(members.values())
        self.remote = members[placement.head].remote
        self.accelerated = all(backend.accelerated for backend in self.backends)
        self.expert_caches: Sequence[ExpertCache] = ()

    def cache_experts(self, stacks: Sequence[Tensor], budget: int) -> None:
        """Once for each backend that is to have a cache, with stacks that it runs."""
        self._members[self._placement.weights[stacks[0].name]].cache_experts(stacks, budget)
        self.expert_caches = [cache for backend in self.backends for cache in backend.expert_caches]

    def pieces(self, graph: Graph) -> list[Piece]:
        return pieces_of(graph, split_graph(graph, self._backend_of, self._reaches), self._blank)

    def joined(self, graph: Graph, plans: Sequence[tuple[Piece, Plan]]) -> Plan:
        return CompositePlan(graph, plans)

    def _backend_of(self, node: Node) -> int | None:
        state: State | None = getattr(getattr(node, "memory", node), "state", None)
        if state in self._placement.states:
            return self._placement.states[state]
        weights = weights_of(node)
        return self._placement.weights.get(weights[0].name) if weights else None

    def _reaches(self, backend: int, weight: Tensor) -> bool:
        return self._placement.weights.get(weight.name, backend) == backend

    def load(self, graph: Graph, progress: Progress | None = None) -> None:
        pieces = self.pieces(graph)
        # One load for each backend lets it refuse, and lay out its memory, with all its weights in view.
        graphs = {
            number: Graph({}, [node for piece in pieces if piece.backend == number for node in piece.graph.nodes])
            for number in self._members
        }
        sizes = {number: sum(matrix.nbytes for matrix in own.matrices) for number, own in graphs.items()}
        before, total = 0, sum(sizes.values())
        for number, backend in self._members.items():
            backend.load(graphs[number], progress and _part_of(progress, before, sizes[number], total))
            before += sizes[number]

    def free_bytes(self) -> int:
        """The size of a context whose share fills one of the backends."""
        shares = {number: part.share for number, part in self._placement.parts.items() if part.share}
        free = [int(self._members[number].free_bytes() / share) for number, share in shares.items()]
        return min(free) if free else self.backends[0].free_bytes()

    def storage(
        self, states: Sequence[State], pages: int, kv_type: Layout, window_pages: int = 0, slots: int = 0
    ) -> "CompositeStorage":
        homes, parts = self._placement.states, {}
        for number, backend in self._members.items():
            # A state with no home is an encoder's scratch, which each backend has for itself.
            own = [state for state in states if homes.get(state, number) == number]
            parts[number] = backend.storage(own, pages, kv_type, window_pages, slots)
        return CompositeStorage(self, parts, homes)

    def close(self) -> None:
        for backend in self.backends:
            backend.close()


def _part_of(progress: Progress, before: int, size: int, total: int) -> Progress:
    return lambda done, whole: progress(before + size * done // whole, total)


class CompositeStorage:
    def __init__(self, backend: Composite, parts: dict[int, Storage], homes: dict[State, int]) -> None:
        self._backend, self._parts, self._homes = backend, parts, homes

    def plan(self, graph: Graph) -> Plan:
        pieces = self._backend.pieces(graph)
        return self._backend.joined(graph, [(piece, self._parts[piece.backend].plan(piece.graph)) for piece in pieces])

    def copy(self, source: int, target: int, windowed: bool = False) -> None:
        for part in self._parts.values():
            part.copy(source, target, windowed)

    def read(self, state: State, pages: Sequence[int]) -> NDArray[np.uint8]:
        return self._parts[self._homes[state]].read(state, pages)

    def write(self, state: State, pages: Sequence[int], rows: NDArray[np.uint8]) -> None:
        self._parts[self._homes[state]].write(state, pages, rows)


class CompositePlan:
    """It holds no lock and nothing of a step, so steps on several threads can be in different backends at once."""

    def __init__(self, graph: Graph, plans: Sequence[tuple[Piece, Plan]]) -> None:
        self._outputs, self._plans = graph.outputs, plans

    def run(self, step: Step) -> dict[str, Floats]:
        values: dict[Node, Floats] = {}
        for piece, plan in self._plans:
            results = plan.run(piece.step(step, values))
            for node in piece.spent:
                del values[node]
            for name, node in piece.outputs.items():
                values[node] = results[name]
        return {name: values[node] for name, node in self._outputs.items()}
