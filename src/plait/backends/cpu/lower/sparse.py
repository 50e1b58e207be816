"""Ops that write and read sparse states."""

import numpy as np

from plait.backends.cpu.kernels import sparse
from plait.backends.cpu.kernels.entries import Form
from plait.backends.cpu.kernels.rows import padded
from plait.backends.cpu.kernels.segments import SEGMENT
from plait.backends.cpu.lower.calls import Calls, Rules
from plait.backends.cpu.program import Argument, Buffer, Call, Register
from plait.graph.ops import Remember
from plait.graph.sparse import AttendChosen, Choose
from plait.graph.state import PAGE, Paged

_STEP = (Register.INDICES, Register.ENDS, Register.RUNS, Register.PAGES)
_ALL = 1 << 31
# The panels that share one widening of their entries. More would not stay in the cache.
_MOST_PANELS = 4


def _form(calls: Calls, state: Paged, heads: int) -> Form:
    return Form.of(state, calls.pages[state].kv_type, heads, calls.jit.isa)


def _memory(calls: Calls, state: Paged) -> tuple[Argument, Argument]:
    return calls.pages[state].data, calls.pages[state].stride


def remember(calls: Calls, node: Remember) -> None:
    state, new = node.state, (calls.buffers[node.keys], calls.buffers[node.values or node.keys])
    step = (Register.INDICES, Register.RUNS, Register.WINDOW_PAGES if state.window else Register.PAGES)
    kernel = calls.jit.kernel(sparse.remember, form=_form(calls, state, state.heads))
    calls.shared[node] = calls.add(Call(kernel, (*new, *_memory(calls, state), *step), None, Register.ROWS))


def _choose(calls: Calls, node: Choose) -> None:
    state, jit = node.memory.state, calls.jit
    form, given = (
        _form(calls, state, node.heads),
        [calls.buffers[x] for x in (node.queries, node.weights or node.queries)],
    )
    questions = Buffer(Register.ROWS, 4 * sparse.question_floats(form))
    kernel = jit.kernel(sparse.ask, form=form, weighted=node.weights is not None)
    calls.add(Call(kernel, (*given, questions), questions, Register.ROWS))
    ranks = Buffer(Register.PARTIALS, 4 * SEGMENT, by_row=False)
    # No sequence is longer than the pool.
    scratch = Buffer(None, 4 * (form.block_floats + padded(len(calls.pages[state].data) * PAGE // state.every)))
    shared = (questions, *_memory(calls, state), *_STEP)
    arguments: tuple[Argument, ...] = (*shared, Register.ROWS, Register.SPLITS, node.count, ranks, scratch)
    kernel = jit.kernel(sparse.rank, form=form, ahead=node.ahead)
    calls.add(Call(kernel, arguments, ranks, Register.PARTIALS, 1, after=calls.shared[node.memory]))
    arguments = (*shared, Register.SPLITS, node.count, node.skipped, ranks, scratch)
    calls.row(node, sparse.choose, *arguments, form=form, ahead=node.ahead)


def _attend(calls: Calls, node: AttendChosen) -> None:
    far, near = node.memories[0], node.memories[-1]
    form, out = _form(calls, far.state, node.heads), calls.result(node)
    total = far.state.heads * form.panels
    shares = (n for n in range(_MOST_PANELS, 1, -1) if form.panels % n == 0 and total // n >= calls.weights.threads)
    panels = next(shares, 1)
    count = node.chosen.width if node.chosen else _ALL if node.memory else 0
    sinks = calls.weights.vector(node.sinks) if node.sinks else np.full(node.heads, -np.inf, np.float32)
    scratch = Buffer(None, 4 * (form.block_floats + panels * sparse.panel_floats(form)))
    given = (calls.buffers[node.queries], calls.buffers[node.chosen or node.queries])
    step = (*_memory(calls, far.state), *_memory(calls, near.state), *_STEP, Register.WINDOW_PAGES, Register.ROWS)
    sight = (count, min(near.state.window or 0, _ALL), node.skipped)
    arguments = (*given, *step, panels, *sight, float(node.scale), sinks, out, scratch)
    settings = {"listed": bool(node.chosen), "span": node.span, "tail": node.tail, "windowed": bool(node.recent)}
    kernel = calls.jit.kernel(sparse.attend, form=form, **settings)
    calls.add(
        Call(kernel, arguments, out, Register.ROWS, total // panels, after=calls.shared[far], also=calls.shared[near])
    )


RULES: Rules = ((Choose, _choose), (AttendChosen, _attend))
