"""An encoder is a few graphs, with NumPy to rearrange the rows between them."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from plait.graph.graph import Graph
from plait.graph.ops import Lookup
from plait.graph.step import Ints
from plait.models.family import Block
from plait.quant.tensor import Tensor

Floats = NDArray[np.float32]

# A tile with more patches than this is run a layer at a time, and its scratch memory is not kept.
SMALL_TILE = 2048


class Stage:
    """A block as a graph of its own, for rows of `inputs` columns."""

    def __init__(self, inputs: int, block: Block) -> None:
        # Embedding rows pass through a lookup, whose table is then never read.
        result = block(Lookup(Tensor.of("rows", np.zeros((1, inputs)))))
        self.inputs, self.width, self.graph = inputs, result.width, Graph({"rows": result})


class Run(Protocol):
    def __call__(
        self, stage: Stage, rows: Floats, positions: Ints | None = None, spans: Sequence[int] | None = None
    ) -> Floats:
        """`positions` has up to four axes. `spans` cuts the rows into runs, each of which sees only itself."""
