"""Scales that a GGUF file keeps beside a matrix, as files made from NVFP4 and FP8 checkpoints do."""

from dataclasses import replace

import numpy as np

from plait.errors import FileError, UnsupportedError
from plait.graph.columns import Gate
from plait.graph.experts import Chosen, ExpertLinear
from plait.graph.graph import Graph
from plait.graph.ops import Linear, Node
from plait.models.weights import Weights
from plait.quant.tensor import Tensor

# These say how to round activations, keys and values to a few bits. plait does not round them so, and only keeps them.
_HINTS = ("input_scale", "k_scale", "v_scale")


def stored_name(matrix: Tensor) -> str:
    """The parts of a fused matrix are named like slices of it."""
    return matrix.name.partition("[")[0]


class Scaling:
    """Takes the scales that the family has not, and multiplies products by them, before a bias or an adapter's term."""

    def __init__(self, weights: Weights) -> None:
        self._scales: dict[str, Tensor] = {}
        self._biases: dict[Tensor, Tensor] = {}
        for name, stored in weights.stored.items():
            module, _, kind = name.rpartition(".")
            if name in weights.taken or not (matrix := weights.taken.get(f"{module}.weight")):
                continue
            if kind in _HINTS:
                weights.array(name, *stored.shape)
            # A table is looked up, not multiplied, and llama.cpp gives it no scale either.
            elif kind == "scale" and len(matrix.shape) > 1 and not module.endswith(("_embd", "token_types")):
                count = matrix.shape[0] if len(matrix.shape) == 3 and stored.shape != (1,) else 1
                sizes = np.abs(weights.vector(name, count).floats())
                if not (np.isfinite(sizes).all() and (sizes.all() or f"{module}.bias" not in weights)):
                    raise FileError(f"tensor {name} has a scale that is zero or not finite")
                self._scales[f"{module}.weight"] = weights.taken[name]

    def apply(self, graph: Graph) -> Graph:
        return graph.rewritten(self._scaled) if self._scales else graph

    def _scaled(self, node: Node) -> Node:
        if not isinstance(node, Linear | ExpertLinear) or not (scales := self._scales.get(stored_name(node.weight))):
            return node
        if node.bias:
            # The product adds its bias itself, so that is divided first. Backends key their copies on its identity.
            if node.bias not in self._biases:
                divisors = scales.floats().reshape(-1, *[1] * (len(node.bias.shape) - 1))
                self._biases[node.bias] = Tensor.of(node.bias.name, node.bias.floats() / divisors)
            node = replace(node, bias=self._biases[node.bias])
        if scales.width == 1:
            return node * float(scales.floats()[0])
        if isinstance(node, ExpertLinear) and node.route:
            return Gate(node, Chosen(node.route, scales))
        raise UnsupportedError(f"tensor {scales.name} has a scale for each head, which is not supported")
