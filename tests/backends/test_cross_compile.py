"""Every instruction set's kernels compile here, whether or not this processor runs them."""

import pytest

from plait.backends.cpu.isa import ISAS
from plait.backends.cpu.jit import optimise, target_machine
from plait.backends.cpu.kernel import trace
from plait.backends.cpu.kernels import adapters, attention, matmul, recurrent, segments, step
from plait.quant.layouts import F16, MXFP4, Q6_K, Q8_0

DOTS = {"avx512-vnni": "vpdpbusd\t%zmm", "avx-vnni": "vpdpbusd\t%ymm", "avx2": "vpmaddwd", "neon": "sdot"}
KERNELS = [
    (recurrent.scan, {"heads": recurrent.Heads(4, 128, 2, 128, 16, tiled=True), "delta": True}),
    (recurrent.convolve, {"width": 320, "taps": 4}),
    *((matmul.multiply, {"layout": layout}) for layout in (Q8_0, MXFP4, Q6_K)),
    (matmul.prepare, {"layout": Q6_K, "width": 256}),
    (attention.attend, {"heads": segments.Heads(2, 3, 64, 64, F16), "soft_cap": 30.0}),
    *((half, {"width": 601, "slots": adapters.Slots(2, True)}) for half in (adapters.shrink, adapters.expand)),
    (step.follow, {}),
]


@pytest.mark.parametrize("isa", [isa for isa in ISAS if isa.machine], ids=lambda isa: isa.name)
def test_kernels_use_the_sets_dot_product_and_no_library(isa):
    machine = target_machine(isa, f"{isa.machine}-unknown-linux-gnu")
    for function, settings in KERNELS:
        code = machine.emit_assembly(optimise(trace(function, settings, "kernel", isa), machine))
        assert (DOTS[isa.name] in code) == (function is matmul.multiply)
        assert function is step.follow or not {"callq", "bl", "blr"} & set(code.split())
