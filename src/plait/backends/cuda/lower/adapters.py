"""Rules for the ops that add adapters' terms."""

import numpy as np
import torch

from plait.adapter import Floats, LowRank
from plait.backends.cuda.kernels import adapters
from plait.backends.cuda.kernels.common import covering
from plait.backends.cuda.launches import ABSENT, Launches
from plait.backends.cuda.lower.products import INDICES
from plait.backends.cuda.program import View
from plait.graph.adapters import RANK_STEP, Expand, Factor, Pick, Scales, Shrink

# The columns that a program takes at a time.
_BLOCK = 128
# A few rows' inputs are dealt to up to this many programs, or one would spend long on a wide matrix.
_MOST_PARTS = 16
_FEW_ROWS = 64


def _padded(pair: LowRank, node: Factor) -> Floats:
    """[experts, ranks, columns]."""
    factor = pair.b.swapaxes(-1, -2) if isinstance(node, Expand) else pair.a * np.float32(pair.gain)
    stack = np.pad(factor.reshape(-1, *factor.shape[-2:]), ((0, 0), (0, -pair.rank % RANK_STEP), (0, 0)))
    return np.ascontiguousarray(stack, np.float32)


def _table(to: Launches, node: Factor) -> torch.Tensor:
    """A plan holds its graph and its weights, and so keeps the memory at these addresses alive."""
    weights, place = to.weights, to.device.place
    if node not in weights.entries:
        entries = []
        for column, pair in node.terms:
            known = weights.factors.setdefault(pair, {})
            if type(node) not in known:
                known[type(node)] = torch.tensor(_padded(pair, node), device=place)
            factor = known[type(node)]
            stride = factor[0].numel() * (len(factor) > 1)
            entries += [(first.data_ptr(), stride, column) for first in factor[0, ::RANK_STEP]]
        weights.entries[node] = torch.tensor(entries, dtype=torch.int64, device=place)
    return weights.entries[node]


def _shared(to: Launches, node: Factor) -> tuple[tuple[object, ...], int, int]:
    """The first arguments of `shrink` and `expand`, the programs along their rows, and the table's entries."""
    table, count = _table(to, node), to.rows(node)
    choices = to.view(node.route).columns(node.slots, node.slots) if node.route else None
    programs = count if choices else -(-count // adapters.TILE.value)
    return (table, *to.view(node.scales), *(choices or ABSENT)), programs, len(table)


def scales(to: Launches, node: Scales) -> View:
    return to.inputs.scales(node.width)


def shrink(to: Launches, node: Shrink) -> View:
    (shared, programs, entries), count = _shared(to, node), to.rows(node)
    parts = min(covering(-(-node.columns // (2 * _BLOCK))), _MOST_PARTS if count <= _FEW_ROWS else _MOST_PARTS // 4)
    out, grid = to.fresh(count, node.width, parts=parts), (programs, node.slots * entries, parts)
    arguments = (*shared, *to.view(node.x), *out, count, entries)
    to.launch(adapters.shrink, grid, *arguments, COLUMNS=node.columns, BLOCK=_BLOCK)
    return out


def pick(to: Launches, node: Pick) -> View:
    table, out = _table(to, node), to.fresh(to.rows(node), node.width)
    arguments = (table, *to.view(node.scales), *(to.inputs.views[INDICES[node.by]] if node.by else ABSENT), *out)
    settings = {"COLUMNS": node.terms[0].pair.a.shape[1], "PASSES": node.by == "token", "num_warps": 1}
    to.launch(adapters.pick, (to.rows(node), len(table)), *arguments, **settings)
    return out


def expand(to: Launches, node: Expand) -> View:
    (shared, programs, entries), y = _shared(to, node), to.view(node.y)
    arguments = (*shared, *to.view(node.shrunk), *y, to.rows(node), entries)
    grid = (programs, -(-node.columns // _BLOCK), node.slots)
    to.launch(adapters.expand, grid, *arguments, COLUMNS=node.columns, BLOCK=_BLOCK)
    return y
