"""Rules for the ops that write and read sparse states."""

import torch

from plait.backends.cuda import tiling
from plait.backends.cuda.kernels import attention, choosing, sparse
from plait.backends.cuda.kernels.common import covering
from plait.backends.cuda.launches import ABSENT, Launches
from plait.backends.cuda.lower import attention as dense
from plait.backends.cuda.program import View
from plait.graph import ops
from plait.graph.sparse import AttendChosen, Choose
from plait.graph.state import PAGE

# More entries than any sequence has.
_ALL = 1 << 30
# The ranks that exist at once. A step whose rows could need more chooses for some of them at a time.
_MOST_RANKS = 1 << 25
# Each part reads the tallies of all the others.
_MOST_PARTS = 32


def remember(to: Launches, node: ops.Remember) -> View:
    state, pages = node.state, to.pages[node.state]
    if state.every == 1:
        return dense.remember(to, node)
    keys, values = to.view(node.keys), to.view(node.values) if node.values else ABSENT
    arguments = (*keys, *values, *to.inputs.sight(), to.inputs.views["pages"].memory, pages.codes, pages.scales)
    grid = (to.rows(node), state.heads)
    to.launch(sparse.remember_group, grid, *arguments, H=dense.heads_of(to, state, 1), EVERY=state.every)
    return keys


def choose(to: Launches, node: Choose) -> View:
    state, pages, rows = node.memory.state, to.pages[node.memory.state], to.rows(node)
    to.view(node.memory)
    given = (*to.plain(node.queries, torch.float32), *(to.view(node.weights) if node.weights else ABSENT))
    stored, out = (to.inputs.views["pages"].memory, pages.codes, pages.scales), to.fresh(rows, node.count)
    # No sequence is longer than the pool. Kernels are compiled for this width, so it takes few values.
    longest = covering(min(len(pages.codes), to.inputs.shape.pages) * PAGE // state.every)
    together = max(min(rows, _MOST_RANKS // longest), 1)
    spread = covering(2 * to.device.processors // together + 1) // 2 or 1
    parts, sizes = min(spread, _MOST_PARTS), {"COUNT": node.count, "EVERY": state.every, "AHEAD": node.ahead}
    ranks = to.fresh(together, longest, torch.int32)
    tallies = to.fresh(together, choosing.BYTES.value * parts * choosing.BINS.value, torch.int32)
    scoring = {"HEADS": node.heads, "WIDTH": state.key_width, "SKIPPED": node.skipped, "BLOCK": 64}
    for first in range(0, rows, together):
        count, shared = min(together, rows - first), (first, *to.inputs.sight(), *ranks)
        to.launch(choosing.rank, (count, 2 * spread), *shared, *given, *stored, **scoring, **sizes)
        for known in range(choosing.BYTES.value):
            to.launch(choosing.tally, (count, parts), *shared, *tallies, KNOWN=known, PARTS=parts, BLOCK=1024, **sizes)
        to.launch(choosing.choose, (count, parts), *shared, *tallies, *out, PARTS=parts, BLOCK=1024, **sizes)
    return out


def attend(to: Launches, node: AttendChosen) -> View:
    state, count = node.memories[0].state, to.rows(node)
    stored: list[torch.Tensor | None] = []
    for memory in (node.memory, node.recent):
        if memory:
            to.view(memory)
        stored += (to.pages[memory.state].codes, to.pages[memory.state].scales) if memory else ABSENT
    heads, out = dense.heads_of(to, state, node.heads // state.heads), to.result(node)
    tile = tiling.attention_tile(to.device, heads, to.inputs.shape._replace(tile=1, tiles=count))
    parts, masses = to.fresh(count, node.width * tile.parts), to.fresh(count, node.heads * tile.parts)
    targets = (*parts, *masses) if tile.parts > 1 else (*out, *ABSENT)
    given = (*to.plain(node.queries, torch.float32), *(to.view(node.chosen) if node.chosen else ABSENT))
    arguments = (*given, *to.inputs.sight(), to.inputs.views["pages"].memory, *stored, to.vector(node.sinks), *targets)
    most, window = node.chosen.width if node.chosen else _ALL, min(node.memories[-1].state.window or 0, _ALL)
    reach = sparse.Reach(most, node.span, state.every, node.tail, window, node.skipped)
    grid = (count, state.heads * -(-heads.group // tile.members), tile.parts)
    settings = {"H": heads, "SCALE": float(node.scale), "R": reach, "T": tile, "num_warps": tile.warps}
    to.launch(sparse.attend_chosen, grid, *arguments, **settings)
    if tile.parts > 1:
        to.launch(attention.merge, (count, node.heads), *targets, *out, WIDTH=state.value_width, PARTS=tile.parts)
    return out
