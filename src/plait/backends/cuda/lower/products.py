"""Rules for the ops that read packed matrices."""

from types import MappingProxyType

from plait.backends.cuda import tiling
from plait.backends.cuda.kernels import matmul
from plait.backends.cuda.launches import ABSENT, Launches, operand
from plait.backends.cuda.packing import format_of
from plait.backends.cuda.program import View
from plait.graph import ops

_LOOKUP_COLUMNS = 1024
_INDICES = MappingProxyType({"token": "tokens", "token_or_first": "tokens", "position": "positions", "tag": "tags"})


def lookup(to: Launches, node: ops.Lookup) -> View:
    form, out = format_of(node.table.layout), to.result(node)
    given = to.inputs.embeddings(node.width) if node.by == "token" else None
    arguments = (to.weights.matrices[node.table], *to.inputs.views[_INDICES[node.by]], *(given or ABSENT), *out)
    grid = (to.rows(node), -(-node.width // _LOOKUP_COLUMNS))
    settings = {"F": form, "SCALE": float(node.scale), "STORED": node.table.width}
    to.launch(matmul.lookup, grid, *arguments, **settings, BLOCK=_LOOKUP_COLUMNS // form.chunk)
    return out


def linear(to: Launches, node: ops.Linear) -> View:
    """Products of one input and weight type share a launch: queries, keys and values, or a gate and its partner."""
    layout, count = node.weight.layout, to.rows(node)
    group = [
        other
        for other in to.readers[node.x]
        if isinstance(other, ops.Linear) and (other.weight.layout, not other.bias) == (layout, not node.bias)
    ]
    x, heights = to.plain(node.x, operand(layout)), tuple(other.width for other in group)
    tile = tiling.product_tile(to.device, layout, count, heights, node.x.width)
    widths = [-(-height // tile.outputs) * tile.outputs for height in heights]
    out = to.fresh(count, sum(widths), parts=tile.parts)
    weights = tuple(to.weights.matrices[other.weight] for other in group)
    biases = tuple(to.weights.vector(other.bias) for other in group if other.bias) or None
    grid = (-(-count // tile.rows), sum(widths) // tile.outputs, tile.parts)
    settings = {"F": format_of(layout), "HEIGHTS": heights, "T": tile, "num_warps": tile.warps}
    to.launch(matmul.multiply, grid, *x, weights, biases, *out, count, **settings)
    for index, other in enumerate(group):
        to.views[other] = out.columns(sum(widths[:index]), other.width)
    return to.views[node]
