"""A traced model: its nodes in an order that can run, and the results that it hands back."""

from collections.abc import Mapping

from plait.graph.experts import ExpertLinear
from plait.graph.ops import Linear, Lookup, Node, Remember


class Graph:
    """Everything that `outputs` depend on. Each node comes after its inputs."""

    def __init__(self, outputs: Mapping[str, Node]) -> None:
        self.outputs = dict(outputs)
        done: dict[Node, None] = {}
        stack = list(reversed(self.outputs.values()))
        while stack:
            if missing := [node for node in stack[-1].inputs if node not in done]:
                stack.extend(reversed(missing))
            else:
                done[stack.pop()] = None
        self.nodes = tuple(done)
        self.states = tuple(dict.fromkeys(node.state for node in done if isinstance(node, Remember)))
        # The tensors that a backend packs for its products.
        weighted = (node for node in done if isinstance(node, Lookup | Linear | ExpertLinear))
        self.matrices = tuple(dict.fromkeys(n.table if isinstance(n, Lookup) else n.weight for n in weighted))
