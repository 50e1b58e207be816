from contextlib import ExitStack, closing
from functools import cache

import pytest

from plait.backends.cpu import isa
from plait.backends.cpu.backend import CpuBackend

# Sets of one vector width differ only in their products, which test_matmul.py checks on each. The best set stands for
# its width, since other tests compile its kernels too, and the oldest for each other width.
WIDTHS = {(choice.lanes, choice.fused): choice.name for choice in (*isa.available(), isa.available()[0])}


@pytest.fixture(scope="module")
def cpu_with():
    """cpu_with("avx2") is a backend with that instruction set."""
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(closing(CpuBackend(threads=2, isa=name))))


@pytest.fixture(params=WIDTHS.values())
def cpu(cpu_with, request):
    """A backend for each width of vector that this processor has."""
    return cpu_with(request.param)
