"""Run hand-made graphs on a backend, with no model or runtime in between."""

import gguf
import numpy as np

from plait.graph import ops
from plait.graph.graph import Graph
from plait.graph.state import PAGE
from plait.graph.step import Step
from plait.quant.layouts import F16, FLOATS
from plait.quant.tensor import Tensor


def tensor_of(layout, raw, width):
    raw = np.ascontiguousarray(raw).view(np.uint8)
    return Tensor("w", layout, (len(raw), width), lambda start, stop: raw[start:stop])


def random_weights(layout, rows, width, rng, fill=None):
    """A tensor and its values according to the gguf package. Quantized blocks are random bytes, or all `fill`."""
    kind = gguf.GGMLQuantizationType(layout.ggml_type)
    if layout in FLOATS:
        raw = gguf.quants.quantize(rng.standard_normal((rows, width), np.float32), kind)
    else:
        raw = rng.integers(0, 256, (rows, width // layout.block, layout.block_bytes), np.uint8)
        if fill is not None:
            raw[:] = fill
        for place in {layout.d, layout.m} - {None}:
            halves = rng.normal(0, 0.01, raw.shape[:2]).astype(np.float16).view(np.uint16)
            if layout.exponent:
                raw[..., place] = rng.integers(118, 124, raw.shape[:2])
            elif isinstance(place, int):
                raw[..., place : place + 2] = halves[..., None].view(np.uint8)
            else:
                for index, (byte, _, _) in enumerate(place):
                    raw[..., byte] = raw[..., byte] & 0xF | (halves >> 4 * index & 0xF) << 4
        raw = raw.reshape(rows, -1)
    return tensor_of(layout, raw, width), gguf.quants.dequantize(raw, kind)


def rows_in(width):
    """A node that passes a step's embedding rows through."""
    return ops.Lookup(Tensor.of("table", np.zeros((1, width))))


def step_of(x, spans=None, outputs=None, positions=None, tokens=None):
    """`spans` are (first index, rows, pages, causal); by default the rows are one new sequence."""
    spans = spans or [(0, len(x), range(-(-len(x) // PAGE)), True)]
    indices = np.concatenate([np.arange(first, first + count) for first, count, _, _ in spans])
    ends = [first + (i + 1 if causal else count) for first, count, _, causal in spans for i in range(count)]
    counts, tables = [span[1] for span in spans], [len(span[2]) for span in spans]
    runs = np.stack([np.cumsum([0, *counts[:-1]]), counts, np.cumsum([0, *tables[:-1]])], axis=1)
    integers = {
        "tokens": -1 - np.arange(len(x)) if tokens is None else tokens,
        "positions": np.repeat(indices[:, None], 4, axis=1) if positions is None else positions,
        "tags": np.zeros(len(x)),
        "indices": indices,
        "ends": ends,
        "runs": runs,
        "pages": [page for span in spans for page in span[2]],
        "outputs": range(len(x)) if outputs is None else outputs,
    }
    arrays = {name: np.ascontiguousarray(value, np.int32) for name, value in integers.items()}
    return Step(embeddings=np.ascontiguousarray(x, np.float32), **arrays)


def runner(backend, node, pages=1, kv_type=F16):
    graph = Graph({"out": node})
    plan = backend.storage(graph.states, pages, kv_type).plan(graph)
    return lambda x, **how: plan.run(step_of(x, **how))["out"]


def check_padded_lookup(backend, width):
    rng = np.random.default_rng(1)
    table, x = rng.standard_normal((5, width), np.float32), rng.standard_normal((3, 3 * width), np.float32)
    run = runner(backend, ops.Lookup(Tensor.of("table", table), padding=2 * width))
    # This leaves other numbers where the zeros belong.
    np.testing.assert_array_equal(run(x), x)
    padded = np.pad(table, ((0, 0), (0, 2 * width)))
    np.testing.assert_array_equal(run(x, tokens=[4, -3, 0]), [padded[4], x[2], padded[0]])
