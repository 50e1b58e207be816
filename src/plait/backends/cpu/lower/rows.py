"""Ops that treat each row alone and read no matrix."""

import numpy as np

from plait.backends.cpu.kernels import rows
from plait.backends.cpu.lower.calls import Calls, Rules
from plait.backends.cpu.program import Register
from plait.graph import columns, ops
from plait.graph.spatial import Depthwise
from plait.quant.tensor import Tensor


def apply_vector(calls: Calls, node: ops.Node, kind: str, vector: Tensor | None) -> None:
    """Add a vector to the node's result so far, or multiply by it."""
    if vector:
        values = calls.weights.vector(vector)
        calls.row(node, rows.combine_vector, node, values, width=node.width, group=vector.width, kind=kind)


def _norm(calls: Calls, node: ops.Norm) -> None:
    arguments = (node.x, calls.weights.vector(node.weight), float(node.eps))
    calls.row(node, rows.norm, *arguments, width=node.width, group=node.weight.width, center=node.center)
    apply_vector(calls, node, "add", node.bias)


def _affine(calls: Calls, node: columns.Affine) -> None:
    calls.buffers[node] = calls.buffers[node.x]
    apply_vector(calls, node, "multiply", node.weight)
    apply_vector(calls, node, "add", node.bias)


def _activate(calls: Calls, node: ops.Activate) -> None:
    calls.row(node, rows.activate, node.x, width=node.width, kind=node.kind)


def _scale(calls: Calls, node: ops.Scale) -> None:
    calls.row(node, rows.scale, node.x, float(node.factor), width=node.width)


def _clamp(calls: Calls, node: columns.Clamp) -> None:
    calls.row(node, rows.clamp, node.x, float(node.low), float(node.high), width=node.width)


def _combine(calls: Calls, node: ops.Combine) -> None:
    calls.row(node, rows.combine, node.x, node.y, width=node.width, kind=node.kind)


def _gate(calls: Calls, node: columns.Gate) -> None:
    calls.row(node, rows.gate, node.x, node.gates, runs=node.gates.width, count=node.width // node.gates.width)


def _columns(calls: Calls, node: columns.Columns) -> None:
    calls.row(node, rows.columns, node.x, node.start, node.x.width // node.runs, runs=node.runs, count=node.count)


def _join(calls: Calls, node: columns.Join) -> None:
    counts = (node.x.width // node.runs, node.y.width // node.runs)
    calls.row(node, rows.join, node.x, node.y, runs=node.runs, counts=counts)


def _crop(calls: Calls, node: ops.Crop) -> None:
    calls.row(node, rows.crop, node.x, Register.KEPT, gathers=True, width=node.width)


def _uncrop(calls: Calls, node: ops.Uncrop) -> None:
    calls.row(node, rows.uncrop, node.x, Register.KEPT, Register.OUTPUTS, gathers=True, width=node.width)


def _magnitude(calls: Calls, node: ops.Magnitude) -> None:
    arguments = (node.x, float(node.floor))
    calls.row(node, rows.magnitude, *arguments, width=node.x.width, center=node.center, reciprocal=node.reciprocal)


def _depthwise(calls: Calls, node: Depthwise) -> None:
    arguments = (node.x, calls.weights.vector(node.weight), node.side, node.margin)
    calls.row(node, rows.depthwise, *arguments, gathers=True, width=node.width, size=node.size, stride=node.stride)


def _angles(calls: Calls, node: ops.Angles) -> None:
    tables = (np.array(node.frequencies, np.float32), np.array(node.axes, np.int32))
    calls.row(node, rows.angles, Register.POSITIONS, *tables, float(node.magnitude), node.shift, pairs=node.width // 2)


def _temperature(calls: Calls, node: ops.Temperature) -> None:
    calls.row(node, rows.temperature, Register.POSITIONS, float(node.scale), node.length, node.offset)


def _rotate(calls: Calls, node: ops.Rotate) -> None:
    head, pairs = node.head_width, node.angles.width // 2
    calls.row(node, rows.rotate, node.x, node.angles, width=node.width, head=head, pairs=pairs, adjacent=node.adjacent)


RULES: Rules = (
    (ops.Norm, _norm),
    (ops.Activate, _activate),
    (ops.Scale, _scale),
    (ops.Combine, _combine),
    (ops.Crop, _crop),
    (ops.Uncrop, _uncrop),
    (ops.Magnitude, _magnitude),
    (Depthwise, _depthwise),
    (ops.Angles, _angles),
    (ops.Temperature, _temperature),
    (ops.Rotate, _rotate),
    (columns.Affine, _affine),
    (columns.Clamp, _clamp),
    (columns.Gate, _gate),
    (columns.Columns, _columns),
    (columns.Join, _join),
)
