"""Rules for the ops that choose weights by row."""

import torch

from plait.backends.cuda import tiling
from plait.backends.cuda.kernels import experts
from plait.backends.cuda.kernels.common import covering
from plait.backends.cuda.launches import ABSENT, Launches, operand
from plait.backends.cuda.packing import format_of
from plait.backends.cuda.program import View
from plait.graph.choices import LinearFor
from plait.graph.experts import Blend, Chosen, ExpertLinear, Route

# The rows among which a program looks for its expert's.
_MOST_SEARCHED = 512


def route(to: Launches, node: Route) -> View:
    out = to.fresh(to.rows(node), node.width)
    listed, media = (to.view(given) if given else ABSENT for given in (node.listed, node.media))
    vectors = map(to.vector, (node.bias, node.media_bias, node.scales))
    arguments = (*to.view(node.logits), *listed, *media, *vectors, *out)
    weighing = {"SCORE": node.score, "NORMALIZE": node.normalize, "SCALE": float(node.scale)}
    grouping = {"GROUPS": node.groups, "KEPT": node.groups_kept, "BEST": node.group_best}
    to.launch(experts.route, (to.rows(node),), *arguments, **weighing, **grouping, num_warps=1)
    return out


def product(
    to: Launches, node: ExpertLinear | LinearFor, stacked: int, homes: torch.Tensor | None = None, blank: bool = False
) -> View:
    """`stacked` counts the experts. `homes` says which of the node's matrices is each one's, or has -1."""
    (height, width), layout, count = node.weight.shape[-2:], node.weight.layout, to.rows(node)
    x, block = to.plain(node.x, operand(layout)), min(covering(count), _MOST_SEARCHED)
    choices = to.view(node.route).columns(node.slots, node.slots) if node.route else None
    by_choice = count * node.slots < stacked and count <= block
    active = min(count * node.slots, stacked) if by_choice else stacked
    # Half as many again as an expert's share of the rows, since they do not divide evenly.
    share = min(-(-3 * block * node.slots // (2 * stacked)), block, 64)
    tile = tiling.product_tile(to.device, layout, share, (height,) * max(active, 1), width)
    out = to.fresh(count, node.width, parts=tile.parts)
    arguments = (*x, *(choices or ABSENT), to.weights.matrices[node.weight], to.vector(node.bias), *out, count)
    grid = (-(-height // tile.outputs) * tile.parts, active, -(-count // block))
    sizes = {"HEIGHT": height, "WIDTH": width, "BLOCK": block, "BY_CHOICE": by_choice, "homes": homes, "BLANK": blank}
    to.launch(experts.multiply_experts, grid, *arguments, F=format_of(layout), T=tile, **sizes, num_warps=tile.warps)
    return out


def linear(to: Launches, node: ExpertLinear) -> View:
    stacked = node.weight.shape[0]
    out = product(to, node, stacked, blank=node.blank)
    if (cached := to.weights.experts) and node.weight in cached.matrices and node.route and to.rows(node):
        launch, choices = to.calls.pop(), to.view(node.route).columns(node.slots, node.slots)
        if node.route not in to.demands:
            to.calls.append(cached.counting(choices, to.demands.setdefault(node.route, [0] * stacked)))
        to.calls.append(cached.in_groups(launch, node.weight, to.demands[node.route]))
    return out


def blend(to: Launches, node: Blend) -> View:
    weights, out = to.view(node.route).columns(0, node.route.slots), to.result(node)
    to.across(experts.blend, out, *to.view(node.x), *weights, most=256)
    return out


def chosen(to: Launches, node: Chosen) -> View:
    choices = to.view(node.route).columns(node.width, node.width)
    return to.across(experts.chosen, to.result(node), *choices, to.vector(node.values))
