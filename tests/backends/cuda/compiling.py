"""Compiles kernels for a GPU that need not be here, and prints what it built.

python -m tests.backends.cuda.compiling CAPABILITY FOLDER...

It is a program of its own because a process that interprets Triton cannot also compile it.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from plait.backends.cuda.backend import CudaBackend
from plait.backends.cuda.device import Device
from plait.backends.cuda.inputs import SHORT_TILE, TALL_TILE, Shape
from plait.backends.cuda.packing import format_of
from plait.formats import open_checkpoint
from plait.graph import ops
from plait.graph.adapters import Expand, Pick, Scales, Shrink, Term
from plait.graph.choices import Digits, Either, LinearFor, Marks
from plait.graph.columns import Clamp, Columns, Join
from plait.graph.compress import Compress
from plait.graph.experts import Blend, Chosen, ExpertLinear, Route
from plait.graph.graph import Graph
from plait.graph.ngrams import Tokens
from plait.graph.recurrent import DeltaRule
from plait.graph.shelf import Shelved, shelf, shelve
from plait.graph.sparse import index_keys
from plait.graph.spatial import Depthwise
from plait.models import describe
from plait.quant.layouts import F16, FLOATS, LAYOUTS, Q8_0
from plait.quant.tensor import Tensor
from tests.adapters import random_pair
from tests.backends.ops import random_weights, rows_in
from tests.backends.sparse import Case
from tests.backends.test_groups import hashed, pool
from tests.backends.test_recurrent import convolution, scan
from tests.backends.test_streams import CASES as STREAM_CASES

# An A100's and an H100's.
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}
FEW, MANY = Shape(1, 1, SHORT_TILE, 1, 16, False), Shape(512, 512, TALL_TILE, 16, 16, True)


def distinct_layouts(capability):
    """The float types, and this GPU's half of the quantized ones that read codes or scales in a new way."""
    first = {}
    for layout in LAYOUTS[len(FLOATS) :]:
        form = format_of(layout)
        first.setdefault(("codes", form.low, form.high, len(form.codebook), form.signs >= 0), layout)
        kinds = (form.exponent, form.float_scales, form.scales >= 0, form.mins >= 0, form.scale_bits)
        first.setdefault(("scales", form.factor == 1, *kinds), layout)
    return [*FLOATS, *list(dict.fromkeys(first.values()))[capability // 10 % 2 :: 2]]


def cases(capability, folders):
    """Graphs, each with a shape, a type for its pages, and the kernels to compile even if they have been seen."""
    x = rows_in(512)
    for index, layout in enumerate(distinct_layouts(capability)):
        weight, _ = random_weights(layout, 64, 512, np.random.default_rng(0))
        # A float type gets one size of tile on one GPU, and the other size on the other.
        yield Graph({"out": ops.Linear(x, weight)}), (FEW, MANY)[(index + capability // 10) % 2], F16, {"multiply"}
    route = Route(Columns(x, 0, 16), 2, groups=4, groups_kept=2)
    stack = replace(random_weights(Q8_0, 16 * 64, 512, np.random.default_rng(0))[0], shape=(16, 64, 512))
    turned = ops.Rotate(Clamp(Join(x, x, 2), 0, 1), ops.Angles((1.0,), (0,)), 64, True)
    for shape in (FEW, MANY):
        yield Graph({"a": turned, "b": Blend(ExpertLinear(x, stack, route), route)}), shape, F16, {"multiply_experts"}
    kind = Route(Join(Marks(((), (7,))), Digits()), 1)
    either = Either(LinearFor(x, replace(stack, shape=(512, 512)), route=kind, expert=0), x, kind)
    blanked = ExpertLinear(x, stack, route, blank=True)
    yield Graph({"out": either if capability == 80 else Either(blanked, blanked, kind)}), FEW, F16, {"multiply_experts"}
    yield Graph({"out": Chosen(route, Tensor.of("scales", np.ones(16)))}), FEW, F16, set()
    yield Graph({"a": ops.Uncrop(ops.Crop(x)), "b": ops.Temperature(0.1, 8192, 1)}), FEW, F16, set()
    halved = Depthwise(x, Tensor.of("taps", np.ones(9 * 128)), 3, 1, 2)
    yield Graph({"out": ops.Magnitude(halved, center=True)}), FEW, F16, set()
    kept = shelve(x, shelf(0, 512))
    yield Graph({"out": Shelved(kept)}), FEW, (F16, Q8_0)[capability == 80], set()
    gate, partner = (ops.Linear(x, random_weights(Q8_0, 4096, 512, np.random.default_rng(0))[0]) for _ in range(2))
    yield Graph({"out": ops.Largest(ops.Activate("silu", gate) * partner, 128)}), MANY, F16, set()
    # One GPU gets a matrix's terms, and the other those of experts.
    routed = capability == 80
    pair = random_pair(np.random.default_rng(0), stack.shape[not routed :], 4)
    common = (stack if routed else None, (Term(0, pair),), Scales(1), route if routed else None)
    yield Graph({"a": Expand(*common, Shrink(*common, x), x * 2), "b": Pick(*common, "token")}), FEW, F16, set()
    for node, *_ in (
        convolution(256, 4, np.random.default_rng(0)),
        (Compress(0, x, x, Tensor.of("offsets", np.ones((4, 512))), True, "compressed"),),
        scan(DeltaRule, 2, 32, 1 + routed, 128, False, np.random.default_rng(0), by_key=routed),
    ):
        yield Graph({"out": node}), FEW._replace(runs=1), F16, set()
    # One GPU gets DeepSeek V3.2's sparse attention, and the other DeepSeek 4's.
    latent = Case(128, 1, 576, 512, count=2048, index_heads=64)
    compressed = Case(64, 1, 512, 512, every=4, count=512, window=128)
    yield (latent, compressed)[routed].graph(), (FEW, MANY)[routed], (F16, Q8_0)[routed], set()
    if not routed:
        yield Graph({"out": x}, [ops.Remember(x, None, index_keys(0, 512, 128))]), FEW, F16, set()
    for case in ("mix", "shares", "listed-experts"):
        yield Graph({"out": STREAM_CASES[case](np.random.default_rng(0))[0]}), FEW, F16, {"route"}
    grouping = {"a": pool("gated" if routed else "mean", 4, 64), "b": hashed(Q8_0, 160)[0], "c": Tokens(3, 0)}
    yield Graph(grouping), FEW, (F16, Q8_0)[routed], set()
    for index, folder in enumerate(folders):
        graph = describe(open_checkpoint(folder)).graph()
        yield graph, FEW, F16, set()
        yield (graph, MANY, F16, set()) if index else (graph, MANY, Q8_0, {"attend", "remember"})


def main(capability, folders):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    backend = CudaBackend(Device(torch.device("cpu"), "a pretence", capability, 108, SHARED_BYTES[capability]))
    built = {}
    for graph, shape, kv_type, again in cases(capability, folders):
        _, program = backend.storage(graph.states, 1, kv_type).plan(graph).lowered(shape)
        named = {call.function.__name__: call for call in program.calls if call.grid}
        program.calls = [call for name, call in named.items() if name in again or name not in built]
        for kernel in program.compile():
            kernel = kernel.result() if hasattr(kernel, "result") else kernel
            assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES[capability], kernel.name
            built[kernel.name] = built.get(kernel.name, 0) + 1
    print(json.dumps(built))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
