"""Ops that write and read pages."""

import numpy as np

from plait.backends.cpu.kernels import attention
from plait.backends.cpu.kernels.segments import Heads
from plait.backends.cpu.lower import sparse
from plait.backends.cpu.lower.calls import Calls, Rules
from plait.backends.cpu.program import Argument, Buffer, Call, Register
from plait.graph import ops
from plait.graph.shelf import Shelved
from plait.graph.state import Paged

_NO_WINDOW = 1 << 31


def _memory(calls: Calls, state: Paged, group: int) -> tuple[Heads, tuple[Argument, ...]]:
    pages = calls.pages[state]
    # With fewer key heads than threads, each one's queries are shared out, as long as they still fill a tile.
    choices = [1] + [parts for parts in range(2, group // calls.jit.isa.queries + 1) if group % parts == 0]
    parts = next((parts for parts in choices if state.heads * parts >= calls.weights.threads), choices[-1])
    widths = (state.key_width, state.value_width)
    heads = Heads(state.heads * parts, group // parts, *widths, pages.kv_type, state.latent, parts)
    return heads, (pages.data, pages.stride, Register.INDICES)


def _table(state: Paged) -> Register:
    return Register.WINDOW_PAGES if state.window else Register.PAGES


def _remember(calls: Calls, node: ops.Remember) -> None:
    if node.state.sparse:
        sparse.remember(calls, node)
        return
    heads, memory = _memory(calls, node.state, 1)
    new = (calls.buffers[node.keys], calls.buffers[node.values or node.keys])
    arguments = (*new, *memory, Register.RUNS, _table(node.state), Buffer(None, heads.scratch_bytes(1)))
    kernel = calls.jit.kernel(attention.remember, heads=heads)
    calls.shared[node] = calls.add(Call(kernel, arguments, None, Register.ROWS))


def _recall(calls: Calls, node: ops.Recall) -> None:
    """There is no call for attention to wait for."""
    calls.shared[node] = None


def _attend(calls: Calls, node: ops.Attend) -> None:
    state = node.memory.state
    heads, memory = _memory(calls, state, node.heads // state.heads)
    partials = Buffer(Register.PARTIALS, 4 * node.heads * heads.partial, by_row=False)
    scratch = Buffer(None, heads.scratch_bytes(calls.jit.isa.queries))
    step = (Register.ENDS, Register.RUNS, _table(state), Register.ROWS, Register.SPLITS)
    window = min(node.window or state.window or _NO_WINDOW, _NO_WINDOW)
    reach = 1 if node.causal else _NO_WINDOW if node.one_sided else window
    sight = (window, reach, node.skipped)
    arguments = (calls.buffers[node.queries], *memory, *step, *sight, float(node.scale), partials, scratch)
    options = {"soft_cap": node.soft_cap, "sharpen_after": node.sharpen_after, "chunked": node.chunked}
    kernel = calls.jit.kernel(attention.attend, heads=heads, **options)
    calls.add(Call(kernel, arguments, partials, Register.PARTIALS, heads.count, after=calls.shared[node.memory]))
    sinks = calls.weights.vector(node.sinks) if node.sinks else np.full(node.heads, -np.inf, np.float32)
    calls.row(node, attention.conclude, partials, Register.SPLITS, sinks, scratch, heads=heads)


def _shelved(calls: Calls, node: Shelved) -> None:
    state, out = node.memory.state, calls.result(node)
    heads, memory = _memory(calls, state, 1)
    kernel = calls.jit.kernel(attention.shelved, heads=heads)
    arguments = (*memory, Register.RUNS, Register.PAGES, node.back, out)
    calls.add(Call(kernel, arguments, out, Register.ROWS, gathers=True, after=calls.shared[node.memory]))


RULES: Rules = ((Shelved, _shelved), (ops.Remember, _remember), (ops.Recall, _recall), (ops.Attend, _attend))
