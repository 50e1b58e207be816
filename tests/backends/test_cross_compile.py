"""Every instruction set's kernels compile here, whether or not this processor runs them."""

import pytest

from plait.backends.cpu.isa import ISAS
from plait.backends.cpu.jit import optimise, target_machine
from plait.backends.cpu.kernel import trace
from plait.backends.cpu.kernels import adapters, attention, matmul, recurrent, segments, step
from plait.quant.layouts import BF16, F16, MXFP4, Q6_K, Q8_0

DOTS = {"avx512-vnni": "vpdpbusd\t%zmm", "avx-vnni": "vpdpbusd\t%ymm", "avx2": "vpmaddwd", "neon": "sdot"}
KERNELS = [
    (recurrent.scan, {"heads": recurrent.Heads(4, 128, 2, 128, 16, tiled=True, decays=1), "delta": True}),
    (recurrent.convolve, {"width": 320, "taps": 4}),
    *((matmul.multiply, {"layout": layout}) for layout in (Q8_0, MXFP4, Q6_K)),
    (matmul.prepare, {"layout": Q6_K, "width": 256}),
    (
        attention.attend,
        {"heads": segments.Heads(2, 3, 64, 64, F16), "soft_cap": 30.0, "sharpen_after": 8, "chunked": False},
    ),
    *((half, {"width": 601, "slots": adapters.Slots(2, True)}) for half in (adapters.shrink, adapters.expand)),
    (step.follow, {}),
]


def assembly(isa, function, settings):
    machine = target_machine(isa, f"{isa.machine}-unknown-linux-gnu")
    return machine.emit_assembly(optimise(trace(function, settings, "kernel", isa), machine))


def test_bf16_weights_meet_the_pair_instruction():
    assert "vdpbf16ps" in assembly(ISAS[0], matmul.multiply, {"layout": BF16})


@pytest.mark.parametrize("isa", ISAS[1:-1], ids=lambda isa: isa.name)
def test_kernels_use_the_sets_dot_product_and_no_library(isa):
    for function, settings in KERNELS:
        code = assembly(isa, function, settings)
        assert (DOTS[isa.name] in code) == (function is matmul.multiply)
        assert function is step.follow or not {"callq", "bl", "blr"} & set(code.split())
