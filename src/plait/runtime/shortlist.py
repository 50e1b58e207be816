"""Fewer logits: the largest of each row, which is all that most sampling needs, or the first, for a drafter."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from plait.graph.graph import Graph
from plait.graph.ops import Largest, Linear
from plait.models.rows import cut
from plait.runtime.execute import Result

SHORTLIST = 128


def shortened(graph: Graph) -> Graph:
    logits = graph.outputs["logits"]
    return Graph({**graph.outputs, "logits": Largest(logits, min(SHORTLIST, logits.width))}, graph.effects)


def narrowed(graph: Graph, rows: int) -> Graph:
    """With the first `rows` rows of the output head, so that the others are never read."""
    head = graph.outputs["logits"]
    while not isinstance(head, Linear):
        head = head.inputs[0]
    if rows >= head.width:
        return graph
    return graph.substituted(head, Linear(head.x, cut(head.weight, 0, rows), head.bias and cut(head.bias, 0, rows)))


def renumbered(result: Result, tokens: NDArray[np.intp] | None) -> Result:
    """For a head whose columns stand for `tokens`, if any are given."""
    if tokens is None or result.logits is None:
        return result
    whole = result.tokens is None
    return replace(result, tokens=np.broadcast_to(tokens, result.logits.shape) if whole else tokens[result.tokens])


def unpacked(result: Result) -> Result:
    """Part a shortened graph's logits from their tokens. In token order, ties and draws fall as in a whole row."""
    assert result.logits is not None
    count = result.logits.shape[1] // 2
    logits, tokens = result.logits[:, :count], result.logits[:, count:]
    order = np.arange(len(tokens))[:, None], tokens.argsort(axis=1)
    return replace(result, logits=logits[order], tokens=tokens[order].astype(np.intp))
