"""A traced model: its nodes in an order that can run, and the results that it hands back."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace

from plait.graph.experts import ExpertLinear
from plait.graph.ngrams import Ngrams
from plait.graph.ops import Linear, Lookup, Node
from plait.graph.state import State


def with_inputs(node: Node, copies: Mapping[Node, Node]) -> Node:
    """The same op, reading the copies of those of its inputs that have one."""
    inputs = {field.name: getattr(node, field.name) for field in fields(node)}
    changes = {name: copies[x] for name, x in inputs.items() if isinstance(x, Node) and x in copies}
    return replace(node, **changes) if changes else node


def upstream(x: Node) -> Iterator[Node]:
    """A node and all that it depends on, the nearest first."""
    waiting, seen = deque([x]), {x}
    while waiting:
        yield (node := waiting.popleft())
        waiting.extend(earlier for earlier in node.inputs if earlier not in seen)
        seen.update(node.inputs)


class Graph:
    """Everything that `outputs` and `effects` depend on. Each node comes after its inputs.

    Effects are writes to memory, which run although no result may need them.
    """

    def __init__(self, outputs: Mapping[str, Node], effects: Iterable[Node] = ()) -> None:
        self.outputs, self.effects = dict(outputs), tuple(effects)
        done: dict[Node, None] = {}
        stack = [*self.outputs.values(), *self.effects][::-1]
        while stack:
            if missing := [node for node in stack[-1].inputs if node not in done]:
                stack.extend(reversed(missing))
            else:
                done[stack.pop()] = None
        self.nodes = tuple(done)
        declared = (getattr(node, "state", None) for node in done)
        self.states = tuple(dict.fromkeys(state for state in declared if isinstance(state, State)))
        # The tensors that a backend packs for its products.
        weighted = (node for node in done if isinstance(node, Lookup | Ngrams | Linear | ExpertLinear))
        self.matrices = tuple(dict.fromkeys(n.table if isinstance(n, Lookup | Ngrams) else n.weight for n in weighted))
        # Those of which a row reads only a few experts, so that a cache can stand in for them.
        self.expert_stacks = tuple(dict.fromkeys(n.weight for n in done if isinstance(n, ExpertLinear) and n.sparse))

    def substituted(self, old: Node, new: Node) -> "Graph":
        """The same graph, over the same tensors, with one node in place of another."""
        return self.rewritten(lambda node: new if node is old else node)

    def rewritten(self, change: Callable[[Node], Node]) -> "Graph":
        """Each node is given its inputs' replacements, and then replaced by what `change` makes of it."""
        copies: dict[Node, Node] = {}
        for node in self.nodes:
            if (changed := change(with_inputs(node, copies))) is not node:
                copies[node] = changed
        outputs = {name: copies.get(node, node) for name, node in self.outputs.items()}
        return Graph(outputs, (copies.get(node, node) for node in self.effects))
