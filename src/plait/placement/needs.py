"""What a model asks of memory, as the plain numbers that the planner works on."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from plait.graph.experts import ExpertLinear
from plait.graph.graph import Graph
from plait.graph.ngrams import Ngrams
from plait.graph.ops import Linear, Lookup, Norm
from plait.graph.recurrent import Recurrence
from plait.graph.state import State
from plait.placement.splitter import weights_of
from plait.quant.tensor import Tensor

_LAYER = re.compile(r"blk\.([0-9]+)\.")


class Weight(NamedTuple):
    """An op's main tensor. Its sizes count its bias too. A "table" is only looked up, a row at a time."""

    name: str
    size: int  # on the host
    packed: int  # for a GPU
    layer: int
    role: Literal["dense", "experts", "table"] = "dense"


class Needs(NamedTuple):
    layers: int
    weights: Sequence[Weight]  # in the order of their last use
    states: Sequence[State] = ()
    context_bytes: int = 0  # the room to leave for a context, over all layers
    scratch: bool = False  # the layers take turns with one state, as an encoder's do

    def layer_of(self, state: State) -> int:
        """A drafting head goes with the last layer."""
        return min(state.layer, self.layers - 1)


def weights_in(graph: Graph, packed_bytes: Callable[[Tensor], int] | None = None) -> list[Weight]:
    """A matrix outside the layers goes with the layer that runs before it, so the head goes with the last."""
    found: dict[str, Weight] = {}
    layer = 0
    for node in graph.nodes:
        if not (tensors := weights_of(node)):
            continue
        name, matrix = tensors[0].name, isinstance(node, Lookup | Ngrams | Linear | ExpertLinear)
        numbered = _LAYER.match(name)
        # A layer's norms mark where it starts. Other vectors are copied to wherever their op's input is.
        if not matrix and not (numbered and isinstance(node, Norm | Recurrence)):
            continue
        layer = int(numbered[1]) if numbered else layer
        size = sum(tensor.nbytes for tensor in tensors)
        padding = packed_bytes(tensors[0]) - tensors[0].nbytes if matrix and packed_bytes else 0
        weight = Weight(name, size, size + padding, layer)
        if isinstance(node, ExpertLinear) and node.sparse:
            weight = weight._replace(role="experts")
        elif isinstance(node, Lookup | Ngrams):
            weight = weight._replace(role="table")
        found.pop(name, None)
        found[name] = weight
    return list(found.values())


def with_head(trunk: Sequence[Weight], whole: Sequence[Weight], layers: int) -> list[Weight]:
    """The trunk's weights, and with its last layer those that only a drafting head reads."""
    known = {weight.name for weight in trunk}
    return [*trunk, *(weight._replace(layer=layers - 1) for weight in whole if weight.name not in known)]
