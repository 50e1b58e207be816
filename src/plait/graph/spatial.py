"""Ops whose rows are the pixels of a picture."""

from dataclasses import dataclass
from functools import cached_property

from plait.graph.ops import Node, require, require_shape
from plait.quant.tensor import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Depthwise(Node):
    """Convolve each channel with a square kernel of its own. `weight` is flat, laid out as [size, size, channels].

    The step's rows must be a whole square of `side` by `side`, in reading order. Each row of `x` holds `stride` by
    `stride` pixels, in reading order too, and becomes one. Zeros surround the picture, with the odd one at the end.
    """

    x: Node
    weight: Tensor
    size: int
    side: int
    stride: int = 1

    def check(self) -> None:
        fits = self.x.width % self.stride**2 == 0 and self.stride <= self.size and not self.cropped
        require(fits, f"cannot convolve {self.x.width} columns with {self.weight.name} at a stride of {self.stride}")
        require_shape(self.weight, self.size**2 * self.width)

    @property
    def margin(self) -> int:
        """The zeros above the picture, and to its left."""
        return (self.size - self.stride) // 2

    @cached_property
    def width(self) -> int:
        return self.x.width // self.stride**2
