"""LoRAs and control vectors, as llama.cpp's tools write them."""

import re
from collections import defaultdict

import numpy as np

from plait.adapter import Floats, LowRank
from plait.errors import FileError, UnsupportedError
from plait.formats.checkpoint import Checkpoint
from plait.formats.settings import Settings
from plait.models.adapter_files.fitting import TABLE, check_origin, paired, values
from plait.models.description import Description
from plait.quant.tensor import Tensor

_HALVES = ("lora_a", "lora_b")
# A layer may have several, told apart by a suffix.
_DIRECTION = re.compile(r"direction\.(\d{1,9})(\..*)?", re.ASCII)


def is_control_vector(files: Checkpoint) -> bool:
    return files.kind == "gguf" and any(map(_DIRECTION.fullmatch, files.tensors))


def directions(files: Checkpoint, model: Description) -> dict[int, Floats]:
    check_origin(Settings(files.metadata).text("controlvector.model_hint", ""), model)
    found: dict[int, Floats] = defaultdict(lambda: np.zeros(model.width, np.float32))
    for name, tensor in files.tensors.items():
        if not (match := _DIRECTION.fullmatch(name)):
            raise UnsupportedError(f"tensor {name} is no part of a control vector")
        if tensor.shape != (model.width,):
            raise FileError(f"tensor {name} is {list(tensor.shape)}, but the model's rows are [{model.width}]")
        found[int(match[1])] += values(tensor)
    return dict(found)


def pairs(files: Checkpoint, model: Description) -> dict[str, LowRank]:
    settings = Settings(files.metadata)
    if (kind := settings.text("general.type", "model")) != "adapter":
        raise FileError(f"this is neither a LoRA nor a control vector: its general.type is {kind[:80]!r}")
    settings.choice("adapter.type", {"lora": None})
    if (architecture := settings.text("general.architecture")) != model.architecture:
        raise FileError(f"the adapter is for a {architecture[:80]!r} model, and this one is {model.architecture}")
    alpha = settings.number("adapter.lora.alpha", 0)
    grouped = defaultdict[str, dict[str, Tensor]](dict)
    for name, tensor in files.tensors.items():
        target, _, half = name.rpartition(".")
        if half not in _HALVES:
            raise UnsupportedError(f"tensor {name} is not half of a LoRA pair, and plait replaces no whole tensor")
        grouped[target][half] = tensor
    found = {}
    for name, halves in grouped.items():
        a, b = paired(name, halves, _HALVES)
        # The table's A has a row for each token.
        a, b = (b.T, a) if name == TABLE else (a, b)
        found[name] = LowRank(a, b, alpha / b.shape[-1] or 1.0)
    return found
