"""Make each split a graph of its own, which any backend can run.

Values from earlier pieces arrive side by side as a step's embedding rows, so a backend needs no op for them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.graph.columns import Columns
from plait.graph.experts import Route
from plait.graph.graph import Graph, with_inputs
from plait.graph.ops import Crop, Lookup, Node, Remember
from plait.graph.step import Step
from plait.placement.splitter import Split, split_of, weights_of
from plait.quant.tensor import Tensor

Floats = NDArray[np.float32]


class Piece(NamedTuple):
    """`inputs`, `outputs` and `spent` are nodes of the whole graph."""

    backend: int
    graph: Graph
    inputs: tuple[Node, ...]
    outputs: dict[str, Node]
    spent: tuple[Node, ...]  # the inputs that nothing needs afterwards

    def step(self, whole: Step, values: dict[Node, Floats]) -> Step:
        return with_rows(whole, [values[node] for node in self.inputs])


def with_rows(whole: Step, inputs: Sequence[Floats]) -> Step:
    """The step of a piece that has these inputs."""
    if not inputs:
        return whole
    parts = [_spread(part, whole) for part in inputs]
    rows = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
    return replace(whole, tokens=np.arange(-1, -1 - len(rows), -1, dtype=np.int32), embeddings=rows)


def _spread(cropped: Floats, step: Step) -> Floats:
    """The reverse of `Crop`."""
    if len(cropped) == len(step.tokens):
        return cropped
    rows = np.zeros((len(step.tokens), cropped.shape[1]), np.float32)
    rows[step.outputs] = cropped
    return rows


def pieces_of(graph: Graph, splits: Sequence[Split], blank: Tensor) -> list[Piece]:
    """`blank` is a table of one column, for the lookups through which inputs pass. It is never read."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    needed = set(graph.outputs.values())
    pieces = []
    for split in reversed([part for whole in splits for part in _tokens_first(whole)]):
        outputs = {str(order[node]): node for node in split.nodes if node in needed}
        effects = [node for node in split.nodes if node in graph.effects]
        if not (outputs or effects):
            continue
        nodes, inputs = (
            sorted(found, key=order.__getitem__) for found in _traced(split, [*outputs.values(), *effects])
        )
        copies = _arrivals(inputs, blank)
        for node in nodes:
            copies[node] = with_inputs(node, copies)
        own = Graph({name: copies[node] for name, node in outputs.items()}, [copies[node] for node in effects])
        spent = tuple(node for node in inputs if node not in needed)
        pieces.append(Piece(split.backend, own, tuple(inputs), outputs, spent))
        needed.update(inputs)
    return pieces[::-1]


def _reads_tokens(node: Node) -> bool:
    return getattr(node, "by", None) in ("token", "token_or_first")


def _tokens_first(split: Split) -> Iterator[Split]:
    """Inputs take the place of a step's tokens, so a split that reads both looks its tokens up beforehand."""
    lookups = [node for node in split.nodes if _reads_tokens(node)]
    if lookups and split.inputs:
        yield split_of(split.backend, lookups)
        yield split_of(split.backend, [node for node in split.nodes if node not in lookups])
    else:
        yield split


def _traced(split: Split, waiting: list[Node]) -> tuple[set[Node], set[Node]]:
    """The ops that a piece runs for these results, and the values that it is given."""
    own = set(split.nodes)
    nodes: set[Node] = set()
    inputs: set[Node] = set()
    while waiting:
        node = waiting.pop()
        if node not in own and not _repeated(node):
            inputs.add(node)
        elif node not in nodes:
            nodes.add(node)
            waiting += node.inputs
    return nodes, inputs


def _repeated(node: Node) -> bool:
    """Whether each piece that reads an op runs it again: its readers need the op itself, or it reads only the step.

    Storing the same keys twice, for a layer that shares them, changes nothing.
    """
    return isinstance(node, Remember | Route) or not (node.inputs or weights_of(node) or _reads_tokens(node))


def _arrivals(inputs: Sequence[Node], blank: Tensor) -> dict[Node, Node]:
    if not inputs:
        return {}
    rows, start = Lookup(blank, padding=sum(node.width for node in inputs) - 1), 0
    arrivals: dict[Node, Node] = {}
    for node in inputs:
        columns = rows if len(inputs) == 1 else Columns(rows, start, node.width)
        arrivals[node] = Crop(columns) if node.cropped else columns
        start += node.width
    return arrivals
