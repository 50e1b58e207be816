"""Cut a graph into runs of ops, each on one backend."""

from collections.abc import Callable
from dataclasses import fields
from typing import NamedTuple

from plait.graph.graph import Graph
from plait.graph.ops import Node
from plait.quant.tensor import Tensor


class Split(NamedTuple):
    backend: int
    nodes: tuple[Node, ...]
    inputs: tuple[Node, ...]  # results of earlier splits, which are copied in at its start


def weights_of(node: Node) -> list[Tensor]:
    """The tensors that an op reads. The first is its matrix, if it has one."""
    return [value for field in fields(node) if isinstance(value := getattr(node, field.name), Tensor)]


def split_graph(
    graph: Graph, backend_of: Callable[[Node], int | None], reaches: Callable[[int, Tensor], bool]
) -> list[Split]:
    """The graph's ops, in their order. One for which `backend_of` says None stays with the op before it.

    An op that reads a weight which its backend does not reach starts a split, so that the weight can be fetched once
    everything before it has run.
    """
    wanted = [backend_of(node) for node in graph.nodes]
    current = next((backend for backend in wanted if backend is not None), 0)
    runs: list[tuple[int, list[Node]]] = []
    for node, backend in zip(graph.nodes, wanted, strict=True):
        current = current if backend is None else backend
        if not runs or runs[-1][0] != current or not all(reaches(current, weight) for weight in weights_of(node)):
            runs.append((current, []))
        runs[-1][1].append(node)
    return [split_of(backend, nodes) for backend, nodes in runs]


def split_of(backend: int, nodes: list[Node]) -> Split:
    own = set(nodes)
    inputs = dict.fromkeys(source for node in nodes for source in node.inputs if source not in own)
    return Split(backend, tuple(nodes), tuple(inputs))
