"""An encoder is a few graphs, with NumPy to rearrange the rows between them."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from plait.graph.graph import Graph
from plait.graph.ops import Attend, Lookup
from plait.graph.spatial import Depthwise
from plait.graph.step import Ints
from plait.models.family import Block
from plait.quant.tensor import Tensor

Floats = NDArray[np.float32]

# The arithmetic operations in one step, during which other requests wait. One of SmolVLM-256M's tiles just fits.
STEP_WORK = 250 * 10**9


class Stage:
    """A block as a graph of its own, for rows of `inputs` columns."""

    def __init__(self, inputs: int, block: Block) -> None:
        # Embedding rows pass through a lookup, whose table is then never read.
        result = block(Lookup(Tensor.of("rows", np.zeros((1, inputs)))))
        self.inputs, self.width, self.graph = inputs, result.width, Graph({"rows": result})
        self.attention = [node for node in self.graph.nodes if isinstance(node, Attend)]

    def rows_in_a_step(self, span: int) -> int:
        """How many rows fit in `STEP_WORK`, if each attends to `span` of them."""
        if any(isinstance(node, Depthwise) for node in self.graph.nodes):
            # A convolution needs the whole picture.
            return span
        products = sum(matrix.rows * matrix.width for matrix in self.graph.matrices)
        return max(STEP_WORK // (2 * products + 4 * span * sum(node.width for node in self.attention)), 1)


class Run(Protocol):
    def __call__(
        self, stage: Stage, rows: Floats, positions: Ints | None = None, spans: Sequence[int] | None = None
    ) -> Floats:
        """`positions` has up to four axes. `spans` cuts the rows into runs, each of which sees only itself."""
