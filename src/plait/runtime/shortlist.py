"""Only the largest logits of each row, which is all that most sampling needs from a device."""

from dataclasses import replace

import numpy as np

from plait.graph.graph import Graph
from plait.graph.ops import Largest
from plait.runtime.execute import Result

SHORTLIST = 128


def shortened(graph: Graph) -> Graph:
    logits = graph.outputs["logits"]
    return Graph({**graph.outputs, "logits": Largest(logits, min(SHORTLIST, logits.width))}, graph.effects)


def unpacked(result: Result) -> Result:
    """Part a shortened graph's logits from their tokens. In token order, ties and draws fall as in a whole row."""
    assert result.logits is not None
    count = result.logits.shape[1] // 2
    logits, tokens = result.logits[:, :count], result.logits[:, count:]
    order = np.arange(len(tokens))[:, None], tokens.argsort(axis=1)
    return replace(result, logits=logits[order], tokens=tokens[order].astype(np.intp))
