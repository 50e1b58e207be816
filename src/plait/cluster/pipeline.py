"""A model cut into stages: which layers each gets, and how steps flow through them."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import ray
from ray.exceptions import RayError

from plait.backends.base import Backend, Plan
from plait.cluster.stage import Running, Stage, StagePlan
from plait.errors import InputError, NoRoomError
from plait.graph.graph import Graph
from plait.graph.ops import Lookup, Node
from plait.graph.step import Step
from plait.placement.composite import Composite
from plait.placement.needs import Needs
from plait.placement.pieces import Floats, Piece
from plait.placement.placement import Device, Placement, mebibytes
from plait.placement.planner import Wishes, plan


class Stages:
    """A `device` for `plait.load`, in a process that has joined Ray. Leaving its block ends the actors."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._stages: list[Stage] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for stage in self._stages:
            stage.close()

    def backend(self, graph: Graph, needs: Needs, threads: int | None, notify: Callable[[str], None] | None) -> Backend:
        if self._count > needs.layers:
            raise InputError(f"the model has {needs.layers} layers, which are too few for {self._count} stages")
        for _ in range(self._count):
            Stage(self._stages, threads, notify)
        for stage in self._stages:
            stage.start()
        tables = {node.table.name for node in graph.nodes if isinstance(node, Lookup)}
        tied = [weight for weight in needs.weights if weight.name in tables and weight.role != "table"]
        copies = [weight._replace(name=f"{weight.name} again", layer=0) for weight in tied if self._count > 1]
        placement = self._placement(needs._replace(weights=[*copies, *needs.weights]))
        if notify:
            for line in placement.lines():
                notify(line)
        members: dict[int, Backend] = dict(enumerate(self._stages, 1))
        for number in members.keys() - placement.used:
            members.pop(number).close()
        return Pipeline(members, placement, frozenset(weight.name for weight in tied))

    def _placement(self, needs: Needs) -> Placement:
        """To the planner, stages are like GPUs beside a host with no memory."""
        devices = [Device(stage.name, stage.free_bytes()) for stage in self._stages]
        try:
            return plan(needs, [Device("host", 0), *devices], Wishes(expert_cache=0))
        except NoRoomError:
            weights, frees = sum(weight.size for weight in needs.weights), (mebibytes(one.free) for one in devices)
            needed = f"its weights need {mebibytes(weights)} and its context {mebibytes(needs.context_bytes)}"
            raise NoRoomError(f"the model does not fit: {needed}; the stages have {', '.join(frees)} free") from None


class Pipeline(Composite):
    """A table that is `tied` to the head is on the first stage too, so that rows pass through the stages once."""

    def __init__(self, members: dict[int, Backend], placement: Placement, tied: frozenset[str]) -> None:
        super().__init__(members, placement)
        self._tied = tied

    def _backend_of(self, node: Node) -> int | None:
        return None if isinstance(node, Lookup) and node.table.name in self._tied else super()._backend_of(node)

    def joined(self, graph: Graph, plans: Sequence[tuple[Piece, Plan]]) -> Plan:
        return PipelinePlan(graph, plans)


class _Leg(NamedTuple):
    plan: StagePlan
    names: list[str]  # of its inputs
    sources: list[int]  # the earlier legs that make them


class PipelinePlan:
    """A step's pieces are all submitted at once, and Ray hands each one's results to those that read them."""

    def __init__(self, graph: Graph, plans: Sequence[tuple[Piece, Plan]]) -> None:
        made: dict[Node, tuple[int, str]] = {}
        self._legs: list[_Leg] = []
        for number, (piece, own) in enumerate(plans):
            assert isinstance(own, StagePlan)
            inputs = [made[node] for node in piece.inputs]
            self._legs.append(_Leg(own, [name for _, name in inputs], sorted({source for source, _ in inputs})))
            made |= {node: (number, name) for name, node in piece.outputs.items()}
        self._outputs = {name: made[node] for name, node in graph.outputs.items()}
        read = {source for leg in self._legs for source in leg.sources}
        # What passes only between stages is never fetched.
        self._awaited = sorted({leg for leg, _ in self._outputs.values()} | (set(range(len(plans))) - read))
        self.depth = len({piece.backend for piece, _ in plans})

    def start(self, step: Step) -> Callable[[], dict[str, Floats]]:
        whole = bare = pickle.dumps(step)
        if len(step.embeddings):
            bare = pickle.dumps(replace(step, embeddings=step.embeddings[:0]))
        running: list[Running] = []
        for own, names, sources in self._legs:
            running.append(own.submit(bare if names else whole, names, [running[source].ref for source in sources]))
        return lambda: self._results(running)

    def run(self, step: Step) -> dict[str, Floats]:
        return self.start(step)()

    def _results(self, running: Sequence[Running]) -> dict[str, Floats]:
        try:
            pickles = ray.get([running[leg].ref for leg in self._awaited])
        except RayError:
            # A failure passes down the line, so the first stage to show it is the one to blame.
            for one in running:
                one.results()
            raise
        found = dict(zip(self._awaited, map(pickle.loads, pickles), strict=True))
        return {name: found[leg][own] for name, (leg, own) in self._outputs.items()}
