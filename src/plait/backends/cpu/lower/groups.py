"""Ops that sum up the last few rows of a sequence."""

from typing import Any

import numpy as np

from plait.backends.cpu.kernels import groups
from plait.backends.cpu.kernels.segments import Heads
from plait.backends.cpu.lower.calls import Calls, Rules
from plait.backends.cpu.program import Argument, Call, Register
from plait.graph.ngrams import Ngrams, Tokens
from plait.graph.pooling import Pooled


def _pooled(calls: Calls, node: Pooled) -> None:
    state, pages, out = node.memory.state, calls.pages[node.memory.state], calls.result(node)
    heads = Heads(1, 1, state.key_width, state.value_width, pages.kv_type, False, 1)
    kernel = calls.jit.kernel(groups.pooled, heads=heads, width=node.width, count=node.count, kind=node.kind)
    offsets = calls.weights.vector(node.offsets) if node.offsets else 0
    arguments = (pages.data, pages.stride, Register.INDICES, Register.RUNS, Register.PAGES, offsets, out)
    calls.add(Call(kernel, arguments, out, Register.ROWS, gathers=True, after=calls.shared[node.memory]))


def _tokens(calls: Calls, node: Tokens) -> None:
    calls.row(node, groups.tokens, Register.TOKENS, node.stand_in, count=node.count)


def _ngrams(calls: Calls, node: Ngrams) -> None:
    table = calls.weights.matrices[node.table]
    numbers = (np.array(values, np.int64) for values in (node.multipliers, node.sizes, node.offsets))
    settings: dict[str, Any] = {"width": node.table.width, "length": node.recent.width, "each": node.each}
    arguments: tuple[Argument, ...] = (table.data, table.blocks, *numbers, node.end)
    calls.row(node, groups.ngrams, node.recent, *arguments, layout=node.table.layout, **settings)


RULES: Rules = ((Pooled, _pooled), (Tokens, _tokens), (Ngrams, _ngrams))
