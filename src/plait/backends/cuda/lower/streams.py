"""Rules for a residual of several streams."""

from plait.backends.cuda.kernels import streams
from plait.backends.cuda.launches import ABSENT, Launches
from plait.backends.cuda.program import View
from plait.graph.streams import Mix, Shares


def mix(to: Launches, node: Mix) -> View:
    shares = to.view(node.shares) if node.shares else ABSENT
    return to.across(streams.mix, to.result(node), *to.view(node.x), *shares, RUNS=node.runs)


def shares(to: Launches, node: Shares) -> View:
    out, settings = to.result(node), {"STREAMS": node.streams, "ROUNDS": node.rounds, "EPS": float(node.eps)}
    to.launch(streams.shares, (to.rows(node),), *to.view(node.logits), *out, **settings, num_warps=1)
    return out
