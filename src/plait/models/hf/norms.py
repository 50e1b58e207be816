"""Norms that multiply by 1 + weight. GGUF stores the sum, so that every norm is computed alike."""

import re

from plait.models.hf.source import Draft
from plait.quant.tensor import Tensor


def add_one(draft: Draft, pattern: str = r".*norm\.weight") -> None:
    """`pattern` matches the norms' GGUF names."""
    for name, tensor in draft.tensors.items():
        # Any other shape is refused when the model is built.
        if re.fullmatch(pattern, name) and len(tensor.shape) == 1:
            draft.tensors[name] = Tensor.of(name, tensor.floats() + 1)
