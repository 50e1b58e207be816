"""Matrix products, with a bias if the file has one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from plait.graph.ops import Linear, Node
from plait.models.rows import cut
from plait.models.weights import Weights
from plait.quant.tensor import Tensor


@dataclass(frozen=True)
class Projection:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Node) -> Node:
        return Linear(x, self.weight, self.bias)


def projection(weights: Weights, name: str, inputs: int, outputs: int | None, *, exact: bool = False) -> Projection:
    weight = weights.matrix(f"{name}.weight", outputs, inputs, exact=exact)
    return Projection(weight, weights.optional_vector(f"{name}.bias", weight.rows))


def unfused(weights: Weights, name: str, inputs: int, outputs: Sequence[int]) -> list[Projection]:
    """Several projections that are stored as one, end to end."""
    whole = projection(weights, name, inputs, sum(outputs))
    return [
        Projection(cut(whole.weight, first, count), cut(whole.bias, first, count) if whole.bias else None)
        for first, count in zip(accumulate(outputs, initial=0), outputs, strict=False)
    ]


Pair = Callable[[Node], tuple[Node, Node]]


def paired(weights: Weights, names: tuple[str, str], fused: str, inputs: int, widths: tuple[int, int]) -> Pair:
    """Two projections, which newer files store as one."""
    if f"{fused}.weight" in weights:
        first, second = unfused(weights, fused, inputs, widths)
    else:
        first, second = (projection(weights, name, inputs, width) for name, width in zip(names, widths, strict=True))
    return lambda x: (first(x), second(x))
