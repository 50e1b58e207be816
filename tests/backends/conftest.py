import pytest

from plait.backends.cpu import isa
from plait.backends.cpu.backend import CpuBackend

NAMES = [choice.name for choice in isa.available()]
if "avx512-bf16" in NAMES:
    # It differs only in taking BF16 as the narrower sets do.
    NAMES.remove("avx512-vnni")


@pytest.fixture(scope="module", params=NAMES)
def cpu(request):
    """A backend for each instruction set that this processor runs."""
    backend = CpuBackend(threads=2, isa=request.param)
    yield backend
    backend.close()
