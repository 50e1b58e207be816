"""Turn each op of a graph into kernel calls. Each module's `RULES` lower a few ops."""

from plait.backends.cpu.lower import (
    adapters,
    attention,
    choices,
    experts,
    groups,
    products,
    recurrent,
    rows,
    sparse,
    streams,
)
from plait.backends.cpu.lower.calls import Calls
from plait.errors import UnsupportedError
from plait.graph.graph import Graph


def lower(graph: Graph, calls: Calls) -> None:
    modules = (adapters, attention, choices, experts, groups, products, recurrent, rows, sparse, streams)
    rules = {op: rule for module in modules for op, rule in module.RULES}
    for node in graph.nodes:
        if type(node) not in rules:
            raise UnsupportedError(f"the CPU backend has no kernel for {type(node).__name__}")
        rules[type(node)](calls, node)
        calls.origins += [node] * (len(calls.made) - len(calls.origins))
