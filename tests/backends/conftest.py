import pytest

from plait.backends.cpu import isa
from plait.backends.cpu.backend import CpuBackend


@pytest.fixture(scope="module", params=[choice.name for choice in isa.available()])
def cpu(request):
    """A backend for each instruction set that this processor runs."""
    backend = CpuBackend(threads=2, isa=request.param)
    yield backend
    backend.close()
