"""Ops that read one packed matrix."""

from plait.backends.cpu.kernels import matmul
from plait.backends.cpu.kernels.panels import format_of
from plait.backends.cpu.lower.calls import Calls, Rules, count_of
from plait.backends.cpu.lower.rows import apply_vector
from plait.backends.cpu.program import Buffer, Call, Register
from plait.graph import ops
from plait.quant.layouts import Layout


def scratch(calls: Calls) -> Buffer:
    """All products work in the same space."""
    buffer: Buffer = calls.shared.setdefault(scratch, Buffer(None, matmul.SCRATCH_BYTES))
    return buffer


def bands_of(node: ops.Node) -> Register:
    return Register.OUTPUT_BANDS if node.cropped else Register.ROW_BANDS


def indices_of(by: str | None) -> tuple[Register, int]:
    """The array that a lookup takes its indices from, and their stride."""
    return (Register.POSITIONS, 4) if by == "position" else (Register.TAGS if by == "tag" else Register.TOKENS, 1)


def _lookup(calls: Calls, node: ops.Lookup) -> None:
    table = calls.weights.matrices[node.table]
    arguments = (table.data, table.blocks, *indices_of(node.by), Register.EMBEDDINGS, float(node.scale))
    layout, passes = node.table.layout, node.by != "token_or_first"
    calls.row(node, matmul.lookup, *arguments, layout=layout, width=node.width, padding=node.padding, passes=passes)


def _prepared(calls: Calls, x: ops.Node, layout: Layout) -> Buffer:
    """`x` as products with weights of this type read it."""
    form, count = format_of(layout, calls.jit.isa), count_of(x)
    key = (x, form.activation_form)
    if key not in calls.shared:
        out = calls.shared[key] = Buffer(count, matmul.prepared_bytes(form, x.width), by_row=False)
        kernel = calls.jit.kernel(matmul.prepare, layout=layout, width=x.width)
        calls.add(Call(kernel, (calls.buffers[x], out, count), out, count))
    buffer: Buffer = calls.shared[key]
    return buffer


def _linear(calls: Calls, node: ops.Linear) -> None:
    matrix, layout = calls.weights.matrices[node.weight], node.weight.layout
    x, out = _prepared(calls, node.x, layout), calls.result(node)
    arguments = (matrix.data, matrix.panels, matrix.blocks, x, x.size, count_of(node), out, out.size // 4)
    kernel = calls.jit.kernel(matmul.multiply, layout=layout)
    calls.add(Call(kernel, (*arguments, scratch(calls)), out, bands_of(node), matrix.panels))
    apply_vector(calls, node, "add", node.bias)


RULES: Rules = ((ops.Lookup, _lookup), (ops.Linear, _linear))
