"""Rules for the ops that sum up the last few rows of a sequence."""

import torch

from plait.backends.cuda.kernels import groups
from plait.backends.cuda.launches import Launches
from plait.backends.cuda.packing import format_of
from plait.backends.cuda.program import View
from plait.graph.ngrams import Ngrams, Tokens
from plait.graph.pooling import Pooled


def pooled(to: Launches, node: Pooled) -> View:
    state, pages = node.memory.state, to.pages[node.memory.state]
    to.view(node.memory)
    arguments = (*to.inputs.view("slots", state), pages.codes, pages.scales, to.vector(node.offsets))
    group = {"COUNT": node.count, "MEMBERS": 1 if node.kind == "first" else node.count}
    return to.across(
        groups.pooled, to.result(node), *arguments, most=128, SLOT=pages.width, VALUES=state.key_width, **group
    )


def tokens(to: Launches, node: Tokens) -> View:
    out = to.result(node)
    to.launch(groups.tokens, (to.rows(node),), *to.inputs.views["tokens"], *out, STAND_IN=node.stand_in, num_warps=1)
    return out


def ngrams(to: Launches, node: Ngrams) -> View:
    table, out = node.table, to.result(node)
    numbers = (to.weights.table(values, torch.int64) for values in (node.multipliers, node.sizes, node.offsets))
    arguments = (*to.view(node.recent), to.weights.matrices[table], *numbers, *out)
    settings = {"F": format_of(table.layout), "WIDTH": table.width, "EACH": node.each, "END": node.end}
    to.launch(groups.ngrams, (to.rows(node), len(node.sizes)), *arguments, **settings, num_warps=1)
    return out
