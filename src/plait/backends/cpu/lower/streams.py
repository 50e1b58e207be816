"""Ops for a residual of several streams."""

from plait.backends.cpu.kernels import streams
from plait.backends.cpu.lower.calls import Calls, Rules
from plait.graph.streams import Mix, Shares


def _mix(calls: Calls, node: Mix) -> None:
    inputs, width = (node.x, node.shares or node.x), node.x.width // node.runs
    calls.row(node, streams.mix, *inputs, width=width, runs=node.runs, outputs=node.outputs, plain=not node.shares)


def _shares(calls: Calls, node: Shares) -> None:
    calls.row(node, streams.shares, node.logits, node.rounds, float(node.eps), streams=node.streams)


RULES: Rules = ((Mix, _mix), (Shares, _shares))
