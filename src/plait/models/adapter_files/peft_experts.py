"""PEFT adapts experts one by one, or a whole stack at once with its pairs side by side."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from plait.adapter import Floats, LowRank
from plait.errors import FileError, UnsupportedError
from plait.models.adapter_files.peft_config import PeftConfig
from plait.models.description import Description
from plait.models.families import FAMILIES

# Older releases may give A the outputs and B the inputs.
_SETTLED_IN = (0, 20)


class Stacked(NamedTuple):
    parameter: str
    a: Floats  # [experts * rank, inputs]
    b: Floats  # [outputs, rank * experts]
    shape: tuple[int, int, int]  # the model's: experts, outputs, inputs


def stack_shape(name: str, model: Description) -> tuple[int, int, int]:
    """Whether the model keeps gate and up together or apart."""
    together = re.sub("ffn_(gate|up)_exps", "ffn_gate_up_exps", name)
    for stored, share in ((name, 1), (name.replace("gate_up", "gate"), 2), (together, 0.5)):
        if tensor := model.tensors.get(stored):
            return tensor.shape[0], int(tensor.shape[1] * share), tensor.width
    raise FileError(f"the adapter changes {name}, which the model does not have")


def gathered(name: str, members: Mapping[int, LowRank], model: Description) -> LowRank:
    """One pair for a stack. Experts that are left out, or have a lower rank than others, are filled with zeros."""
    count, outputs, inputs = stack_shape(name, model)
    for expert, pair in members.items():
        if expert >= count or (len(pair.b), pair.a.shape[1]) != (outputs, inputs):
            given, own = [len(pair.b), pair.a.shape[1]], [count, outputs, inputs]
            raise FileError(f"expert {expert} of {name} is {given} in the adapter, but the model's stack is {own}")
    rank, gain = max(pair.rank for pair in members.values()), max(pair.gain for pair in members.values())
    a, b = np.zeros((count, rank, inputs), np.float32), np.zeros((count, outputs, rank), np.float32)
    for expert, pair in members.items():
        a[expert, : pair.rank], b[expert, :, : pair.rank] = pair.a, pair.b * (pair.gain / (gain or 1))
    return LowRank(a, b, gain)


def unflattened(stacks: Mapping[str, Stacked], model: Description, config: PeftConfig) -> dict[str, LowRank]:
    swapped, found = bool(stacks) and _swapped(stacks, config), {}
    for name, (parameter, a, b, (count, outputs, inputs)) in stacks.items():
        given = (a.shape[1], len(b)) if swapped else (len(b), a.shape[1])
        if given != (outputs, inputs) or len(a) % count:
            halves, own = f"{list(a.shape)} and {list(b.shape)}", [count, outputs, inputs]
            raise FileError(f"the halves of {parameter} are {halves}, which do not fit the model's stack of {own}")
        rank = len(a) // count
        a, b = a.reshape(count, rank, -1), b.reshape(-1, rank, count).transpose(2, 0, 1)
        if swapped:
            a, b = b.swapaxes(1, 2), a.swapaxes(1, 2)
        if "gate_up" in name and FAMILIES[model.architecture].alternating_experts:
            b = np.concatenate([b[:, 0::2], b[:, 1::2]], axis=1)
        found[name] = LowRank(a, b, config.gain(parameter, rank))
    return found


def _swapped(stacks: Mapping[str, Stacked], config: PeftConfig) -> bool:
    """Any stack that is not square tells."""
    for stack in stacks.values():
        if stack.shape[1] != stack.shape[2]:
            return len(stack.b) == stack.shape[2]
    version = re.findall(r"\d{1,9}", config.settings.text("peft_version", ""))
    if tuple(map(int, version[:2])) < _SETTLED_IN:
        raise UnsupportedError(
            f"{stack.parameter} is square, so PEFT before 0.20 leaves no way to tell its inputs from its outputs"
        )
    return False
