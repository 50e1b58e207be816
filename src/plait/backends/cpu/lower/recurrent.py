"""Ops that read and write slots."""

import math

import numpy as np

from plait.backends.cpu.jit import Native
from plait.backends.cpu.kernels import recurrent as kernels
from plait.backends.cpu.kernels import rows
from plait.backends.cpu.lower.calls import Calls, Rules
from plait.backends.cpu.program import Argument, Call, Register
from plait.graph.compress import Compress
from plait.graph.recurrent import Convolve, DeltaRule, Mamba2, Recurrence, Scan


def _each_run(calls: Calls, node: Recurrence, kernel: Native, parts: int, *inputs: Argument) -> None:
    out, state = calls.result(node), (calls.slots[node.state], node.state.size, Register.RUN_LIST, Register.SLOTS)
    calls.add(Call(kernel, (*inputs, *state, out), out, Register.RUN_COUNT, parts))


def _convolve(calls: Calls, node: Convolve) -> None:
    kernel = calls.jit.kernel(kernels.convolve, width=node.width, taps=node.taps)
    weight = np.ascontiguousarray(calls.weights.vector(node.weight).T)
    _each_run(calls, node, kernel, -(-node.width // kernels.SPAN), calls.buffers[node.x], weight)


def _scan(calls: Calls, node: Scan) -> None:
    decays, probes = node.decays.width // node.heads, node.keys
    heads = kernels.Heads(node.heads, node.head_width, node.key_heads, node.key_width, node.strip, node.tiled, decays)
    if decays > 1:
        probes = node.keys * node.decays
        calls.row(probes, rows.combine, node.keys, node.decays, width=probes.width, kind="multiply")
    kernel = calls.jit.kernel(kernels.scan, heads=heads, delta=isinstance(node, DeltaRule))
    inputs = (calls.buffers[x] for x in (node.x, node.queries, node.keys, probes, node.decays, node.strengths))
    _each_run(calls, node, kernel, heads.strips, *inputs)


def _compress(calls: Calls, node: Compress) -> None:
    kernel = calls.jit.kernel(kernels.compress, width=node.width, halves=node.halves)
    inputs = (calls.buffers[node.x], calls.buffers[node.gates], calls.weights.vector(node.offsets), node.offsets.rows)
    _each_run(calls, node, kernel, node.width // math.gcd(node.width, kernels.POOLED), *inputs)


RULES: Rules = ((Compress, _compress), (Convolve, _convolve), (DeltaRule, _scan), (Mamba2, _scan))
