"""Instruction sets. Each gives a vector width, tile shapes and an integer dot product; the kernels are shared."""

import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from plait.backends.cpu.dots import Avx2Dot, Dot, NeonDot, VnniDot
from plait.errors import UnsupportedError


@dataclass(frozen=True)
class Isa:
    name: str
    machine: str  # how a target triple starts
    features: tuple[str, ...]
    dot: type[Dot]
    lanes: int  # 32-bit lanes in a register
    panel: int  # weight rows in a tile
    integer_rows: int  # activation rows in a tile, for quantized weights
    float_rows: int  # and for float weights
    queries: int  # queries in an attention tile, which is a page of keys wide

    @property
    def fused(self) -> bool:
        """Whether there are instructions for multiply-add and for float16 conversion."""
        return bool(self.features)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
# Best first.
ISAS = (
    Isa("avx512-bf16", "x86_64", (*_AVX512, "avx512bf16"), VnniDot, 16, 32, 6, 8, 8),
    Isa("avx512-vnni", "x86_64", _AVX512, VnniDot, 16, 32, 6, 8, 8),
    Isa("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), VnniDot, 8, 16, 5, 6, 3),
    Isa("avx2", "x86_64", _AVX2, Avx2Dot, 8, 16, 5, 6, 3),
    Isa("neon", "aarch64", ("neon", "dotprod"), NeonDot, 4, 16, 3, 6, 3),
    Isa("portable", "", (), Dot, 4, 8, 2, 4, 1),
)


def host_machine() -> str:
    return str(llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64"))


def host_features() -> frozenset[str]:
    if host_machine() == "aarch64":
        # LLVM's report leaves out the dot product, on the systems where it gives one at all.
        from numpy._core._multiarray_umath import __cpu_features__

        return frozenset(("neon", "dotprod") if __cpu_features__.get("ASIMDDP") else ())
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


def available() -> list[Isa]:
    """The sets that this processor runs, best first."""
    features = host_features() if host_machine() in {isa.machine for isa in ISAS} else frozenset()
    return [isa for isa in ISAS if features.issuperset(isa.features)]


def choose(name: str | None = None) -> Isa:
    """The set with this name, or the one in PLAIT_ISA, or the best."""
    name = name or os.environ.get("PLAIT_ISA")
    choices = available()
    for isa in choices:
        if not name or isa.name == name.strip().lower():
            return isa
    names = ", ".join(isa.name for isa in choices)
    raise UnsupportedError(f"this processor has no instruction set named {name!r}; it runs {names}")
