"""Gives a model's matrices the types of a mix, as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.convert.mixes import Mix, Shape, mix_named
from plait.errors import InputError, UnsupportedError
from plait.formats import Checkpoint
from plait.models import describe
from plait.quant.layouts import FLOATS, MXFP4, Layout
from plait.quant.tensor import Tensor


@dataclass
class Recoder:
    """A `Recode`. Rows that are no whole number of blocks are stored as `leftover`, or stay as they are."""

    mix: Mix
    shape: Shape = field(default_factory=Shape)
    importance: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    requantize: bool = False
    leftover: Layout | None = None
    # The matrices that it was given, and whether each was quantized anew.
    seen: dict[str, bool] = field(default_factory=dict)

    def __call__(self, tensor: Tensor) -> Tensor:
        from plait.backends.cpu.decode import decoded
        from plait.backends.cpu.encode import encoded

        fitting = self.mix.layout(tensor.name, tensor.width, self.shape, bool(self.importance))
        wanted = fitting or self.leftover or tensor.layout
        # Models are published with their experts in MXFP4, so those are the originals.
        kept = tensor.layout in (wanted, MXFP4)
        self.seen[tensor.name] = not kept and wanted not in FLOATS
        if kept:
            return tensor
        if tensor.layout not in FLOATS and not self.requantize:
            raise UnsupportedError(
                f"its weights are already quantized ({tensor.layout}), and making them {self.mix.name} cannot undo "
                "that loss; start from the original, or convert with --allow-requantize (requantize=True)"
            )
        return encoded(decoded(tensor), wanted, self._importance_of(tensor))

    def _importance_of(self, tensor: Tensor) -> NDArray[np.float32] | None:
        if (found := self.importance.get(tensor.name)) is None:
            return None
        if found.size != (needed := tensor.rows // tensor.shape[-2] * tensor.width):
            raise InputError(
                f"the importance matrix is for another model: {tensor.name} has {found.size} numbers, not {needed}"
            )
        return found.reshape(-1, tensor.width)


def quantizer(name: str, checkpoint: Checkpoint | None = None, overrides: Mapping[str, Any] | None = None) -> Recoder:
    """What `describe` needs to quantize matrices as they are read. Without `checkpoint`, no layer is favoured."""
    mix = mix_named(name)
    if checkpoint is None or mix.base in FLOATS:
        return Recoder(mix)
    plain = describe(checkpoint, overrides=overrides)
    return Recoder(mix, Shape.of(plain.metadata, plain.tensors | plain.skipped))
