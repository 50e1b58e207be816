"""Turn each op of a graph into kernel calls."""

from collections.abc import Mapping
from functools import singledispatchmethod
from typing import Any

import numpy as np

from plait.backends.cpu.jit import Jit
from plait.backends.cpu.kernel import KernelFunction
from plait.backends.cpu.kernels import attention, matmul, rows
from plait.backends.cpu.kernels.panels import format_of
from plait.backends.cpu.pages import Pages
from plait.backends.cpu.program import Argument, Buffer, Call, Register
from plait.backends.cpu.weights import Weights
from plait.errors import UnsupportedError
from plait.graph import ops
from plait.graph.graph import Graph
from plait.graph.state import Paged
from plait.quant.layouts import Layout
from plait.quant.tensor import Tensor

_NO_WINDOW = 1 << 31


def matrices(graph: Graph) -> list[Tensor]:
    """The tensors that kernels read as panels."""
    found = (node for node in graph.nodes if isinstance(node, ops.Linear | ops.Lookup))
    return [node.weight if isinstance(node, ops.Linear) else node.table for node in found]


def _count(node: ops.Node) -> Register:
    return Register.OUTPUTS if node.cropped else Register.ROWS


def _rows_of(node: ops.Node) -> Buffer:
    return Buffer(_count(node), 4 * rows.padded(node.width))


class Lowering:
    def __init__(self, graph: Graph, jit: Jit, weights: Weights, pages: Mapping[Paged, Pages]) -> None:
        self._jit, self._weights, self._pages = jit, weights, pages
        self.calls: list[Call] = []
        self.buffers: dict[ops.Node, Buffer] = {}
        self._prepared: dict[tuple[ops.Node, tuple[int, ...]], Buffer] = {}
        self._remembered: dict[ops.Remember, Call] = {}
        self._scratch = Buffer(None, matmul.SCRATCH_BYTES)
        for node in graph.nodes:
            self._lower(node)

    def _row(self, node: ops.Node, kernel: KernelFunction, *arguments: Argument, **settings: Any) -> None:
        """Call a row kernel whose last parameter is the node's result."""
        result = self.buffers[node] = _rows_of(node)
        native = self._jit.kernel(kernel, **settings)
        self.calls.append(Call(native, (*arguments, result), result, _count(node), gathers=kernel is rows.crop))

    def _add_bias(self, node: ops.Node, bias: Tensor | None) -> None:
        if bias is not None:
            vector = self._weights.vector(bias)
            self._row(node, rows.add_bias, self.buffers[node], vector, width=node.width, group=bias.width)

    @singledispatchmethod
    def _lower(self, node: ops.Node) -> None:
        raise UnsupportedError(f"the CPU backend has no kernel for {type(node).__name__}")

    @_lower.register
    def _lookup(self, node: ops.Lookup) -> None:
        table = self._weights.matrices[node.table]
        indices = {"token": (Register.TOKENS, 1), "position": (Register.POSITIONS, 4), "tag": (Register.TAGS, 1)}
        arguments = (table.data, table.blocks, *indices[node.by], Register.EMBEDDINGS, float(node.scale))
        self._row(node, matmul.lookup, *arguments, layout=node.table.layout, width=node.width)

    @_lower.register
    def _linear(self, node: ops.Linear) -> None:
        matrix, layout = self._weights.matrices[node.weight], node.weight.layout
        x = self._prepare(node.x, layout)
        out = self.buffers[node] = _rows_of(node)
        arguments = (matrix.data, matrix.panels, matrix.blocks, x, _count(node), out, out.size // 4, self._scratch)
        bands = Register.OUTPUT_BANDS if node.cropped else Register.ROW_BANDS
        self.calls.append(Call(self._jit.kernel(matmul.multiply, layout=layout), arguments, out, bands, matrix.panels))
        self._add_bias(node, node.bias)

    def _prepare(self, x: ops.Node, layout: Layout) -> Buffer:
        """`x` as products with weights of this type read it."""
        form = format_of(layout, self._jit.isa)
        key = (x, form.activation_form)
        if key not in self._prepared:
            size = -(-x.width // matmul.CHUNK) * (matmul.CHUNK // 32) * form.activation_bytes
            out = self._prepared[key] = Buffer(_count(x), size, by_row=False)
            kernel = self._jit.kernel(matmul.prepare, layout=layout, width=x.width)
            self.calls.append(Call(kernel, (self.buffers[x], out, _count(x)), out, _count(x)))
        return self._prepared[key]

    @_lower.register
    def _norm(self, node: ops.Norm) -> None:
        arguments = (self.buffers[node.x], self._weights.vector(node.weight), float(node.eps))
        self._row(node, rows.norm, *arguments, width=node.width, group=node.weight.width, center=node.center)
        self._add_bias(node, node.bias)

    @_lower.register
    def _activate(self, node: ops.Activate) -> None:
        self._row(node, rows.activate, self.buffers[node.x], width=node.width, kind=node.kind)

    @_lower.register
    def _scale(self, node: ops.Scale) -> None:
        self._row(node, rows.scale, self.buffers[node.x], float(node.factor), width=node.width)

    @_lower.register
    def _combine(self, node: ops.Combine) -> None:
        self._row(node, rows.combine, self.buffers[node.x], self.buffers[node.y], width=node.width, kind=node.kind)

    @_lower.register
    def _crop(self, node: ops.Crop) -> None:
        self._row(node, rows.crop, self.buffers[node.x], Register.KEPT, width=node.width)

    @_lower.register
    def _angles(self, node: ops.Angles) -> None:
        tables = (np.array(node.frequencies, np.float32), np.array(node.axes, np.int32))
        self._row(node, rows.angles, Register.POSITIONS, *tables, float(node.magnitude), pairs=node.width // 2)

    @_lower.register
    def _rotate(self, node: ops.Rotate) -> None:
        shape = {"width": node.width, "head": node.head_width, "pairs": node.angles.width // 2}
        self._row(node, rows.rotate, self.buffers[node.x], self.buffers[node.angles], **shape, adjacent=node.adjacent)

    def _memory(self, state: Paged, group: int) -> tuple[attention.Heads, tuple[Argument, ...]]:
        pages = self._pages[state]
        heads = attention.Heads(state.heads, group, state.key_width, state.value_width, pages.kv_type)
        return heads, (pages.keys, pages.values, pages.capacity, Register.INDICES)

    @_lower.register
    def _remember(self, node: ops.Remember) -> None:
        heads, memory = self._memory(node.state, 1)
        new, scratch = (self.buffers[node.keys], self.buffers[node.values]), Buffer(None, heads.scratch_bytes(1))
        arguments = (*new, *memory, Register.RUNS, Register.PAGES, scratch)
        self._remembered[node] = Call(self._jit.kernel(attention.remember, heads=heads), arguments, None, Register.ROWS)
        self.calls.append(self._remembered[node])

    @_lower.register
    def _attend(self, node: ops.Attend) -> None:
        state = node.memory.state
        heads, memory = self._memory(state, node.heads // state.heads)
        partials = Buffer(Register.PARTIALS, 4 * node.heads * heads.partial, by_row=False)
        scratch = Buffer(None, heads.scratch_bytes(self._jit.isa.queries))
        step = (Register.ENDS, Register.RUNS, Register.PAGES, Register.ROWS, Register.SPLITS)
        window = min(state.window or _NO_WINDOW, _NO_WINDOW)
        arguments = (self.buffers[node.queries], *memory, *step, window, float(node.scale), partials, scratch)
        kernel, stored = self._jit.kernel(attention.attend, heads=heads), self._remembered[node.memory]
        self.calls.append(Call(kernel, arguments, partials, Register.PARTIALS, state.heads, after=stored))
        self._row(node, attention.conclude, partials, Register.SPLITS, scratch, heads=heads)
