"""Ops that choose weights by row."""

from collections.abc import Sequence

import numpy as np

from plait.backends.cpu.kernels import experts, matmul, rows
from plait.backends.cpu.kernels.panels import format_of
from plait.backends.cpu.lower import products
from plait.backends.cpu.lower.calls import Calls, Rules, count_of
from plait.backends.cpu.program import Buffer, Call, Counter, Fetch, Register
from plait.graph.choices import LinearFor
from plait.graph.experts import Blend, Chosen, ExpertLinear, Route


def _route(calls: Calls, node: Route) -> None:
    bias = calls.weights.vector(node.bias) if node.bias else np.zeros(node.experts, np.float32)
    scales = calls.weights.vector(node.scales) if node.scales else np.ones(node.experts, np.float32)
    biases = np.stack([bias, calls.weights.vector(node.media_bias) if node.media_bias else bias])
    by_row = (bool(node.listed), bool(node.media))
    grouping = (node.groups, node.groups_kept, node.group_best)
    routing = experts.Routing(node.experts, node.slots, node.score, node.normalize, *grouping, *by_row)
    scratch = Buffer(None, 16 * node.experts)
    inputs = (node.logits, node.listed or node.logits, node.media or node.logits)
    calls.row(node, experts.route, *inputs, biases, scales, float(node.scale), scratch, routing=routing)


def _roster(calls: Calls, node: ExpertLinear | LinearFor, total: int) -> tuple[Buffer, Counter]:
    """The pairs sorted by expert, and the number of their bands."""
    count = count_of(node)
    key = (_roster, node.route or total, count)
    if key not in calls.shared:
        roster, bands = calls.shared[key] = Buffer(count, node.slots * experts.ROSTER_BYTES, by_row=False), Counter()
        kernel = calls.jit.kernel(experts.sort, experts=total, slots=node.slots, routed=bool(node.route))
        demand = calls.shared[Fetch, roster] = np.zeros(total, np.int64)
        choices = calls.buffers[node.route] if node.route else 0
        arguments = (choices, count, Buffer(None, 24 * total), demand, bands, roster)
        calls.add(Call(kernel, arguments, roster, Register.ONE, 1))
    found: tuple[Buffer, Counter] = calls.shared[key]
    return found


def _prepared(calls: Calls, node: ExpertLinear | LinearFor, roster: Buffer) -> Buffer:
    layout, width, count = node.weight.layout, node.weight.width, count_of(node)
    form = format_of(layout, calls.jit.isa)
    key = (node.x, form.activation_form, roster, width)
    if key not in calls.shared:
        size = matmul.prepared_bytes(form, width)
        out = calls.shared[key] = Buffer(count, node.slots * size, by_row=False)
        shared = node.x.width == width
        kernel = calls.jit.kernel(experts.prepare, layout=layout, width=width, slots=node.slots, shared=shared)
        calls.add(Call(kernel, (calls.buffers[node.x], roster, Buffer(None, size), out), out, count))
    buffer: Buffer = calls.shared[key]
    return buffer


def product(calls: Calls, node: ExpertLinear | LinearFor, places: Sequence[int], blank: bool = False) -> None:
    """Without the bias. `places` says which of the node's matrices is each expert's, or has -1."""
    matrix, width, slots = calls.weights.matrices[node.weight], node.weight.shape[-2], node.slots
    roster, bands = _roster(calls, node, len(places))
    x, panels, stride = _prepared(calls, node, roster), -(-width // calls.jit.isa.panel), rows.padded(width)
    out = calls.buffers[node] = Buffer(count_of(node), 4 * slots * stride)
    homes = np.array(places, np.int32)
    fetch = Fetch(node.weight, calls.shared[Fetch, roster], homes) if matrix.cached else None
    arguments = (matrix.data, homes, panels, matrix.blocks, x, x.size // slots, roster, count_of(node), slots, out)
    kernel = calls.jit.kernel(experts.multiply, layout=node.weight.layout, blank=blank)
    calls.add(Call(kernel, (*arguments, stride, products.scratch(calls)), out, bands, panels, fetch=fetch))
    if stride != width:
        # Products write whole panels, so the slots were kept apart.
        calls.row(node, rows.columns, node, 0, stride, runs=slots, count=width)


def _expert_linear(calls: Calls, node: ExpertLinear) -> None:
    total, width, _ = node.weight.shape
    product(calls, node, range(total), node.blank)
    if node.bias:
        inputs = (node, node.route or node, calls.weights.vector(node.bias))
        calls.row(node, experts.add_bias, *inputs, width=width, slots=node.slots, routed=bool(node.route))


def _blend(calls: Calls, node: Blend) -> None:
    calls.row(node, experts.blend, node.x, node.route, width=node.width, slots=node.route.slots)


def _chosen(calls: Calls, node: Chosen) -> None:
    calls.row(node, experts.chosen, node.route, calls.weights.vector(node.values), slots=node.width)


RULES: Rules = ((Route, _route), (ExpertLinear, _expert_linear), (Blend, _blend), (Chosen, _chosen))
