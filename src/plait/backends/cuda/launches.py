"""The list of launches for one graph and one shape, as the rules in lower/ build it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import torch

from plait.backends.cuda.device import Device
from plait.backends.cuda.inputs import Inputs
from plait.backends.cuda.kernels import rows
from plait.backends.cuda.kernels.common import compiled, covering
from plait.backends.cuda.packing import operand_type
from plait.backends.cuda.pages import Memory
from plait.backends.cuda.program import Buffer, Call, Geometry, View
from plait.backends.cuda.weights import Weights
from plait.graph import ops
from plait.graph.adapters import Shrink
from plait.graph.experts import ExpertLinear
from plait.graph.graph import Graph
from plait.quant.layouts import BF16, Layout
from plait.quant.tensor import Tensor

N = TypeVar("N", bound=ops.Node)
# A view that a kernel can do without.
ABSENT = (None, None)


def operand(layout: Layout) -> torch.dtype:
    # The interpreter has no bfloat16 arithmetic.
    return torch.float32 if layout == BF16 and not compiled() else operand_type(layout)


class Launches:
    """A node is lowered when its view is first asked for, so a reader that comes first may fuse it instead."""

    def __init__(
        self,
        graph: Graph,
        rule: Callable[["Launches", ops.Node], View],
        device: Device,
        weights: Weights,
        memory: Memory,
        inputs: Inputs,
    ) -> None:
        self.device, self.weights, self.inputs = device, weights, inputs
        self.pages, self.slots = memory
        self._rule, self._outputs = rule, set(graph.outputs.values())
        self.calls: list[Call] = []
        # For the expert cache: the rows that a route gives each expert, counted anew in every step.
        self.demands: dict[ops.Node, list[int]] = {}
        self.views: dict[ops.Node, View] = {}
        self._converted: dict[tuple[ops.Node, torch.dtype], View] = {}
        self.readers: dict[ops.Node, list[ops.Node]] = defaultdict(list)
        for node in graph.nodes:
            for source in node.inputs:
                self.readers[source].append(node)

    def view(self, node: ops.Node) -> View:
        if node not in self.views:
            self.views[node] = self._rule(self, node)
        return self.views[node]

    def pending(self, node: ops.Node, kind: type[N]) -> TypeGuard[N]:
        return isinstance(node, kind) and node not in self.views

    def only_reader(self, node: ops.Node) -> ops.Node | None:
        readers = self.readers[node]
        return readers[0] if len(readers) == 1 and node not in self._outputs else None

    def plain(self, node: ops.Node, dtype: torch.dtype) -> View:
        """The node's result in one part, and of this type."""
        view = self.view(node)
        if view.geometry.parts == 1 and view.memory.dtype == dtype:
            return view
        if (node, dtype) not in self._converted:
            self._converted[node, dtype] = self.elementwise(view, self.fresh(self.rows(node), node.width, dtype))
        return self._converted[node, dtype]

    def rows(self, node: ops.Node) -> int:
        return self.inputs.shape.outputs if node.cropped else self.inputs.shape.rows

    @staticmethod
    def fresh(count: int, width: int, dtype: torch.dtype = torch.float32, parts: int = 1) -> View:
        # Aligned rows are read 16 bytes at a time.
        stride = -(-width // 16) * 16
        return View(Buffer(count, parts * stride, dtype), Geometry(width, stride, parts=parts))

    def result(self, node: ops.Node) -> View:
        """Room for a node's result, already rounded if all its readers would round it alike."""
        wanted = {_type_read(reader) for reader in self.readers[node]}
        dtype = wanted.pop() if len(wanted) == 1 and node not in self._outputs else torch.float32
        return self.fresh(self.rows(node), node.width, dtype)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
        if all(grid):
            self.calls.append(Call(kernel, grid, arguments, {**settings, "launch_pdl": self.device.capability >= 90}))

    def across(self, kernel: Any, out: View, *arguments: Any, most: int = 2048, **settings: Any) -> View:
        """Launch a kernel over the rows of `out`, in blocks of at most `most` columns."""
        assert isinstance(out.memory, Buffer)
        count, width = out.memory.rows, out.geometry.width
        block = min(covering(width), 512 if count <= 64 else most, most)
        self.launch(kernel, (count, -(-width // block)), *arguments, *out, BLOCK=block, **settings)
        return out

    def elementwise(self, x: View, out: View, y: View | None = None, kept: View | None = None, **settings: Any) -> View:
        return self.across(rows.elementwise, out, *x, *(y or ABSENT), *(kept or ABSENT), **settings)

    def vector(self, tensor: Tensor | None) -> torch.Tensor | None:
        return None if tensor is None else self.weights.vector(tensor)


def _type_read(reader: ops.Node) -> torch.dtype:
    if isinstance(reader, ops.Linear | ExpertLinear | Shrink) and reader.weight:
        return operand(reader.weight.layout)
    return torch.float16 if isinstance(reader, ops.Attend) else torch.float32
