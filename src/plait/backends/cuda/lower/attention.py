"""Rules for storing keys and values, and attending to them."""

import math

import torch

from plait.backends.cuda import tiling
from plait.backends.cuda.kernels import attention
from plait.backends.cuda.launches import ABSENT, Launches
from plait.backends.cuda.program import View
from plait.graph import ops
from plait.graph.shelf import Shelved
from plait.graph.state import Paged

# Past any sequence, and small enough to add to a row's index.
_LONGEST_WINDOW = 1 << 30


def heads_of(to: Launches, state: Paged, group: int) -> attention.Heads:
    values = 0 if state.latent else state.heads * state.key_width
    return attention.Heads(state.heads, group, state.key_width, state.value_width, values, to.pages[state].width)


def _rotation(to: Launches, node: ops.Node, state: Paged) -> ops.Rotate | None:
    return node if to.pending(node, ops.Rotate) and node.head_width == state.key_width else None


def remember(to: Launches, node: ops.Remember) -> View:
    """This also rotates the keys, and the queries that will attend to them if they turn alike."""
    state, pages = node.state, to.pages[node.state]
    reader = next((reader for reader in to.readers[node] if isinstance(reader, ops.Attend)), None)
    turn, other = _rotation(to, node.keys, state), _rotation(to, reader.queries, state) if reader else None
    queries = out = None
    if turn and other and other is not turn and (turn.angles, turn.adjacent) == (other.angles, other.adjacent):
        queries, out = to.view(other.x), to.result(other)
        to.views[other] = out
    keys, turns = (to.view(turn.x), to.view(turn.angles)) if turn else (to.view(node.keys), None)
    values = to.view(node.values) if node.values else ABSENT
    sources = (*(queries or ABSENT), *keys, *values, *(turns or ABSENT), *to.inputs.view("slots", state))
    settings = {
        "H": heads_of(to, state, reader.heads // state.heads if reader else 1),
        "ADJACENT": bool(turn and turn.adjacent),
    }
    grid = (to.rows(node), state.heads)
    to.launch(attention.remember, grid, *sources, pages.codes, pages.scales, *(out or ABSENT), **settings)
    return keys


def recall(to: Launches, node: ops.Recall) -> View:
    """Attention reads the pages itself, so nothing is launched and the result has no rows."""
    return to.fresh(0, node.width)


def shelved(to: Launches, node: Shelved) -> View:
    state, pages = node.memory.state, to.pages[node.memory.state]
    to.view(node.memory)
    slots = to.inputs.earlier_slots() if node.back else to.inputs.view("slots", state)
    return to.across(attention.shelved, to.result(node), *slots, pages.codes, pages.scales, H=heads_of(to, state, 1))


def attend(to: Launches, node: ops.Attend) -> View:
    state, count, step = node.memory.state, to.rows(node), to.inputs.views
    to.view(node.memory)
    heads, pages = heads_of(to, state, node.heads // state.heads), to.pages[state]
    tile, out = tiling.attention_tile(to.device, heads, to.inputs.shape), to.result(node)
    parts, masses = to.fresh(count, node.width * tile.parts), to.fresh(count, node.heads * tile.parts)
    sources = (*to.plain(node.queries, torch.float16), *to.inputs.view("tiles", state), *step["ends"], *step["pages"])
    targets = (*parts, *masses) if tile.parts > 1 else (*out, *ABSENT)
    grid = (to.inputs.shape.tiles, state.heads * -(-heads.group // tile.members), tile.parts)
    asked = node.window or state.window
    window = asked if asked and asked < _LONGEST_WINDOW else None
    settings = {"H": heads, "SCALE": float(node.scale), "CAP": float(node.soft_cap), "WINDOW": window, "T": tile}
    settings |= {"CAUSAL": node.causal, "ONE_SIDED": node.one_sided, "SKIPPED": node.skipped, "CHUNKED": node.chunked}
    settings["SHARPNESS"] = 1 / math.log2(node.sharpen_after) if node.sharpen_after else 0.0
    stored = (pages.codes, pages.scales, to.vector(node.sinks))
    to.launch(attention.attend, grid, *sources, *stored, *targets, **settings, num_warps=tile.warps)
    if tile.parts > 1:
        to.launch(attention.merge, (count, node.heads), *targets, *out, WIDTH=state.value_width, PARTS=tile.parts)
    return out
