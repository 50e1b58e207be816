"""Rules for the ops that carry a state from row to row."""

from typing import Any

from plait.backends.cuda.kernels import recurrent
from plait.backends.cuda.launches import Launches
from plait.backends.cuda.program import View
from plait.graph.compress import Compress
from plait.graph.recurrent import Convolve, DeltaRule, Recurrence, Scan

_CONVOLVED_COLUMNS = 128
_POOLED_COLUMNS = 32


def _memory(to: Launches, node: Recurrence) -> tuple[Any, ...]:
    return *to.inputs.views["runs"], to.inputs.views["carries"].memory, to.slots[node.state].floats


def convolve(to: Launches, node: Convolve) -> View:
    out, grid = to.result(node), (to.inputs.shape.runs, -(-node.width // _CONVOLVED_COLUMNS))
    arguments = (*to.view(node.x), to.vector(node.weight), *_memory(to, node), *out)
    to.launch(recurrent.convolve, grid, *arguments, TAPS=node.taps, BLOCK=_CONVOLVED_COLUMNS)
    return out


def compress(to: Launches, node: Compress) -> View:
    out, grid = to.result(node), (to.inputs.shape.runs, -(-node.width // _POOLED_COLUMNS))
    arguments = (*to.view(node.x), *to.view(node.gates), to.vector(node.offsets), *_memory(to, node), *out)
    to.launch(recurrent.compress, grid, *arguments, RATIO=node.offsets.rows, BLOCK=_POOLED_COLUMNS, num_warps=1)
    return out


def scan(to: Launches, node: Scan) -> View:
    out, grid = to.result(node), (to.inputs.shape.runs, node.width // node.strip)
    sources = (
        part for source in (node.x, node.queries, node.keys, node.decays, node.strengths) for part in to.view(source)
    )
    settings = {"DEPTH": node.key_width, "STRIP": node.strip, "TILED": node.tiled, "DELTA": isinstance(node, DeltaRule)}
    # One warp sums without waiting at barriers.
    warps = 1 if node.key_width <= 128 else 4
    to.launch(recurrent.scan, grid, *sources, *_memory(to, node), *out, **settings, num_warps=warps)
    return out
