"""Rules for the ops by which a row's token or kind chooses its weights."""

import torch

from plait.backends.cuda.kernels import choices
from plait.backends.cuda.launches import Launches
from plait.backends.cuda.lower.experts import product
from plait.backends.cuda.program import View
from plait.graph.choices import Digits, Either, LinearFor, Marks


def marks(to: Launches, node: Marks) -> View:
    arguments = (*to.inputs.views["tokens"], to.weights.table(node.members, torch.int32))
    return to.across(choices.marks, to.result(node), *arguments, DEPTH=len(node.members) // node.width)


def digits(to: Launches, node: Digits) -> View:
    return to.across(choices.digits, to.result(node), *to.inputs.views["positions"], AXIS=node.axis)


def linear_for(to: Launches, node: LinearFor) -> View:
    return product(to, node, len(node.homes), homes=to.weights.table(node.homes, torch.int32))


def either(to: Launches, node: Either) -> View:
    choice = to.view(node.route).columns(node.route.slots, 1)
    return to.across(choices.either, to.result(node), *to.view(node.x), *to.view(node.y), *choice)
