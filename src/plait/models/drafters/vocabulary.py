"""The map from the columns of a drafter's head to its target's tokens, for a head that leaves the rare ones out."""

import numpy as np
from numpy.typing import NDArray

from plait.errors import FileError
from plait.formats.gguf_types import TENSOR_TYPES
from plait.models.weights import Weights
from plait.quant.tensor import Tensor

MAP = "d2t"


def integers(tensor: Tensor) -> NDArray[np.intp]:
    if tensor.layout.name not in ("I32", "I64") or len(tensor.shape) != 1:
        raise FileError(
            f"tensor {tensor.name} must be a list of I32 or I64, not {list(tensor.shape)} of {tensor.layout}"
        )
    return tensor.read(0, 1).view(f"<i{tensor.layout.block_bytes}").ravel().astype(np.intp)


def stored_map(tokens: NDArray[np.intp]) -> Tensor:
    layout = next(layout for layout in TENSOR_TYPES.values() if layout.name == "I64")
    raw = tokens.astype("<i8")[None].view(np.uint8)
    return Tensor(MAP, layout, tokens.shape, lambda start, stop: raw[start:stop])


def take_map(weights: Weights) -> NDArray[np.intp] | None:
    """Each column's token, or None if the columns are the tokens."""
    if MAP not in weights:
        return None
    tokens = integers(weights.taken.setdefault(MAP, weights.stored[MAP]))
    if not len(tokens) or tokens[0] < 0 or (tokens[1:] <= tokens[:-1]).any():
        raise FileError(f"tensor {MAP} must list tokens in ascending order, each once")
    return tokens
