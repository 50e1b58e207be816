"""Rules for the ops that treat each row by itself."""

import math

import torch

from plait.backends.cuda.kernels import largest as selection
from plait.backends.cuda.kernels import rows
from plait.backends.cuda.kernels.common import covering
from plait.backends.cuda.launches import ABSENT, Launches
from plait.backends.cuda.program import View
from plait.graph import ops
from plait.graph.columns import Affine, Clamp, Columns, Gate, Join
from plait.graph.spatial import Depthwise


def norm(to: Launches, node: ops.Norm) -> View:
    """The residual sum before a norm is made in the same pass."""
    x, group, out = node.x, node.weight.width, to.result(node)
    addend = total = None
    if to.pending(x, ops.Combine) and x.kind == "add":
        source, addend = to.view(x.x), to.view(x.y)
        total = to.views[x] = to.fresh(to.rows(x), x.width)
    else:
        source = to.view(x)
    sources = (*source, *(addend or ABSENT), *(total or ABSENT))
    vectors = (to.vector(node.weight), to.vector(node.bias))
    # With few rows, only many threads to a row hide the wait for memory.
    warps = min(max(covering(group) // (128 if to.rows(node) <= 64 else 512), 1), 32)
    settings = {"GROUP": group, "EPS": float(node.eps), "CENTER": node.center, "num_warps": warps}
    to.launch(rows.norm, (to.rows(node), node.width // group), *sources, *vectors, *out, **settings)
    return out


def activate(to: Launches, node: ops.Activate) -> View:
    return to.elementwise(to.view(node.x), to.result(node), ACTIVATION=node.kind)


def scale(to: Launches, node: ops.Scale) -> View:
    return to.elementwise(to.view(node.x), to.result(node), FACTOR=float(node.factor))


def combine(to: Launches, node: ops.Combine) -> View:
    x, y = (node.y, node.x) if to.pending(node.y, ops.Activate) else (node.x, node.y)
    source, activation = (x.x, x.kind) if to.pending(x, ops.Activate) else (x, None)
    return to.elementwise(to.view(source), to.result(node), to.view(y), ACTIVATION=activation, COMBINE=node.kind)


def gate(to: Launches, node: Gate) -> View:
    return to.elementwise(to.view(node.x), to.result(node), to.view(node.gates), COMBINE="multiply")


def affine(to: Launches, node: Affine) -> View:
    weight, bias = ((to.vector(vector), vector and vector.width) for vector in (node.weight, node.bias))
    return to.across(rows.affine, to.result(node), *to.view(node.x), *weight, *bias)


def clamp(to: Launches, node: Clamp) -> View:
    arguments = (*to.view(node.x), *ABSENT, *ABSENT)
    return to.across(rows.affine, to.result(node), *arguments, low=float(node.low), high=float(node.high))


def columns(to: Launches, node: Columns) -> View:
    if node.runs == 1:
        return to.view(node.x).columns(node.start, node.count)
    runs = {"RUNS": node.runs, "START": node.start, "COUNT": node.count}
    return to.across(rows.rearrange, to.result(node), *to.view(node.x), *ABSENT, **runs)


def join(to: Launches, node: Join) -> View:
    runs = {"RUNS": node.runs, "START": 0, "COUNT": node.x.width // node.runs}
    return to.across(rows.rearrange, to.result(node), *to.view(node.x), *to.view(node.y), **runs)


def crop(to: Launches, node: ops.Crop) -> View:
    return to.elementwise(to.view(node.x), to.result(node), kept=to.inputs.views["outputs"])


def uncrop(to: Launches, node: ops.Uncrop) -> View:
    kept, count = to.inputs.views["outputs"], to.rows(node.x)
    return to.across(rows.uncrop, to.result(node), *to.view(node.x), *kept, COUNT=count)


def magnitude(to: Launches, node: ops.Magnitude) -> View:
    out, settings = to.result(node), {"CENTER": node.center, "FLOOR": float(node.floor), "RECIPROCAL": node.reciprocal}
    to.launch(rows.magnitude, (to.rows(node),), *to.view(node.x), *out, **settings, num_warps=8)
    return out


def depthwise(to: Launches, node: Depthwise) -> View:
    shape = {"SIZE": node.size, "SIDE": node.side, "STRIDE": node.stride, "MARGIN": node.margin}
    return to.across(rows.depthwise, to.result(node), *to.view(node.x), to.vector(node.weight), most=512, **shape)


def angles(to: Launches, node: ops.Angles) -> View:
    tables, out = (
        (to.weights.table(node.frequencies, torch.float32), to.weights.table(node.axes, torch.int32)),
        to.result(node),
    )
    positions = to.inputs.views["positions"]
    settings = {"MAGNITUDE": float(node.magnitude), "SHIFT": node.shift}
    to.launch(rows.angles, (to.rows(node),), *positions, *tables, *out, **settings, num_warps=2)
    return out


def temperature(to: Launches, node: ops.Temperature) -> View:
    out, settings = to.result(node), {"SCALE": float(node.scale), "LENGTH": node.length, "OFFSET": node.offset}
    to.launch(rows.temperature, (to.rows(node),), *to.inputs.views["positions"], *out, **settings, num_warps=1)
    return out


def rotate(to: Launches, node: ops.Rotate) -> View:
    out, grid = to.result(node), (to.rows(node), node.width // node.head_width)
    arguments = (*to.view(node.x), *to.view(node.angles), *out)
    to.launch(rows.rotate, grid, *arguments, HEAD=node.head_width, ADJACENT=node.adjacent, num_warps=1)
    return out


def largest(to: Launches, node: ops.Largest) -> View:
    x, count, out = to.view(node.x), to.rows(node), to.result(node)
    if node.x.width <= 16 * node.count:
        to.launch(selection.select, (count,), *x, *ABSENT, *out, GROUP=1)
        return out
    # Both selections are then about as wide.
    group = covering(math.isqrt(node.x.width // node.count))
    maxima, chosen = to.fresh(count, -(-node.x.width // group)), to.fresh(count, node.width)
    to.across(selection.maxima, maxima, *x, most=64, GROUP=group)
    to.launch(selection.select, (count,), *maxima, *ABSENT, *chosen, GROUP=1, num_warps=8)
    to.launch(selection.select, (count,), *x, *chosen.columns(node.count, node.count), *out, GROUP=group, num_warps=8)
    return out
