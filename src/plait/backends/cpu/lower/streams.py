"""Ops for a residual of several streams."""

from plait.backends.cpu.kernels import streams
from plait.backends.cpu.lower.calls import Calls, Rules
from plait.graph.streams import Mix, Shares


def _mix(calls: Calls, node: Mix) -> None:
    shape = {"width": node.x.width // node.runs, "runs": node.runs, "outputs": node.outputs, "plain": not node.shares}
    calls.row(node, streams.mix, node.x, node.shares or node.x, **shape)


def _shares(calls: Calls, node: Shares) -> None:
    calls.row(node, streams.shares, node.logits, node.rounds, float(node.eps), streams=node.streams)


RULES: Rules = ((Mix, _mix), (Shares, _shares))
