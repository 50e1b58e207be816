"""Rules for the ops that read packed matrices."""

from collections import defaultdict
from collections.abc import Sequence
from types import MappingProxyType

from plait.backends.cuda import tiling
from plait.backends.cuda.kernels import matmul
from plait.backends.cuda.launches import ABSENT, Launches, operand
from plait.backends.cuda.packing import format_of
from plait.backends.cuda.program import View
from plait.graph import ops
from plait.quant.layouts import Layout

_LOOKUP_COLUMNS = 1024
INDICES = MappingProxyType({"token": "tokens", "token_or_first": "tokens", "position": "positions", "tag": "tags"})


def lookup(to: Launches, node: ops.Lookup) -> View:
    form, out = format_of(node.table.layout), to.result(node)
    given = to.inputs.embeddings(node.width) if node.by == "token" else None
    arguments = (to.weights.matrices[node.table], *to.inputs.views[INDICES[node.by]], *(given or ABSENT), *out)
    grid = (to.rows(node), -(-node.width // _LOOKUP_COLUMNS))
    settings = {"F": form, "SCALE": float(node.scale), "STORED": node.table.width}
    to.launch(matmul.lookup, grid, *arguments, **settings, BLOCK=_LOOKUP_COLUMNS // form.chunk)
    return out


def linear(to: Launches, node: ops.Linear) -> View:
    """Products of one input and weight type share a launch: queries, keys and values, or a gate and its partner."""
    groups: dict[tuple[Layout, bool], list[ops.Linear]] = defaultdict(list)
    for other in to.readers[node.x]:
        if type(other) is ops.Linear:
            groups[other.weight.layout, not other.bias].append(other)
    for (layout, _), group in groups.items():
        x, heights = to.plain(node.x, operand(layout)), [other.width for other in group]
        tile = tiling.product_tile(to.device, layout, to.rows(node), heights, node.x.width)
        if not (tile.parts == 1 and _gated(to, x, group, tile)):
            _side_by_side(to, x, group, tile)
    return to.views[node]


def _side_by_side(to: Launches, x: View, group: Sequence[ops.Linear], tile: tiling.ProductTile) -> None:
    count, heights = to.rows(group[0]), tuple(node.width for node in group)
    widths = [-(-height // tile.outputs) * tile.outputs for height in heights]
    out = to.fresh(count, sum(widths), parts=tile.parts)
    weights = tuple(to.weights.matrices[node.weight] for node in group)
    biases = tuple(to.weights.vector(node.bias) for node in group if node.bias) or None
    grid = (-(-count // tile.rows), sum(widths) // tile.outputs, tile.parts)
    beside = any(call.function is matmul.multiply and call.arguments[0] is x.memory for call in to.calls[-1:])
    settings = {"F": format_of(group[0].weight.layout), "HEIGHTS": heights, "T": tile, "BESIDE": beside}
    to.launch(matmul.multiply, grid, *x, weights, biases, *out, count, **settings, num_warps=tile.warps)
    for index, node in enumerate(group):
        to.views[node] = out.columns(sum(widths[:index]), node.width)


def _gated(to: Launches, x: View, group: Sequence[ops.Linear], tile: tiling.ProductTile) -> bool:
    """If all that is wanted of the group is activation(gate) * partner, launch that."""
    if len(group) != 2 or group[0].bias:
        return False
    gate, partner = group if isinstance(to.only_reader(group[0]), ops.Activate) else reversed(group)
    activation, both = to.only_reader(gate), to.only_reader(partner)
    if not (isinstance(activation, ops.Activate) and isinstance(both, ops.Combine) and both.kind == "multiply"):
        return False
    if to.only_reader(activation) is not both:
        return False
    count, out = to.rows(both), to.result(both)
    weights = (to.weights.matrices[node.weight] for node in (gate, partner))
    grid = (-(-count // tile.rows), -(-2 * both.width // tile.outputs))
    settings = {"F": format_of(gate.weight.layout), "ACTIVATION": activation.kind, "T": tile}
    to.launch(matmul.multiply_gated, grid, *x, *weights, *out, count, **settings, num_warps=tile.warps)
    # Nothing reads the products themselves. Their entries only mark them as lowered.
    to.views |= dict.fromkeys((gate, partner, both), out)
    return True
