"""Ops by which a row's token or kind chooses its weights."""

import numpy as np

from plait.backends.cpu.kernels import choices
from plait.backends.cpu.lower.calls import Calls, Rules
from plait.backends.cpu.lower.experts import product
from plait.backends.cpu.program import Register
from plait.graph.choices import Digits, Either, LinearFor, Marks


def _marks(calls: Calls, node: Marks) -> None:
    members = np.array(node.members, np.int32)
    calls.row(node, choices.marks, Register.TOKENS, members, width=node.width, depth=len(members) // node.width)


def _digits(calls: Calls, node: Digits) -> None:
    calls.row(node, choices.digits, Register.POSITIONS, axis=node.axis)


def _linear_for(calls: Calls, node: LinearFor) -> None:
    product(calls, node, node.homes)


def _either(calls: Calls, node: Either) -> None:
    calls.row(node, choices.either, node.x, node.y, node.route, width=node.width, slots=node.route.slots)


RULES: Rules = ((Marks, _marks), (Digits, _digits), (LinearFor, _linear_for), (Either, _either))
