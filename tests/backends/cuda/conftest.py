"""With no GPU, Triton's interpreter runs the kernels on CPU tensors."""

import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from plait.backends.cpu.backend import CpuBackend
from tests.backends.cuda.ptx import run_on_pairs

REAL = torch.cuda.is_available()
if not REAL:
    # Triton reads this as it is imported.
    os.environ["TRITON_INTERPRET"] = "1"


def _inline_ptx(text, constraints, arguments, dtype, is_pure, pack):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    found = run_on_pairs(text, [argument.handle.data for argument in arguments])
    return tl.tensor(TensorHandle(found, dtype), tl.block_type(dtype, list(found.shape)))


@pytest.fixture(scope="package")
def device():
    """The GPU, or a stand-in."""
    triton = pytest.importorskip("triton")
    from plait.backends.cuda import device

    if REAL:
        yield device.find("cuda")
        return
    from triton.runtime import interpreter

    # The interpreter patches Triton's language anew for every call, which takes most of its time. Once will do.
    language = interpreter._patch_lang(
        SimpleNamespace(__globals__={"tl": triton.language, "core": triton.language.core})
    )
    # Triton 3.6 takes int() of a loop's one-element bounds, which NumPy 2.4 refuses.
    language.set_attr(triton.language.tensor, "__index__", lambda self: self.handle.data.item())
    # Enough processors that small products and attention are still cut into parts.
    pretend = device.Device(torch.device("cpu"), "the interpreter", 80, 2, 163 << 10)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", lambda kernel: interpreter._LangPatchScope())
        builder = interpreter.interpreter_builder
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        # Masked lanes overflow and divide by zero, as they do on a GPU.
        quiet = np.errstate(all="ignore")(interpreter.GridExecutor.__call__)
        patch.setattr(interpreter.GridExecutor, "__call__", quiet)
        # It has no inline PTX either, so the tests run that themselves.
        patch.setattr("plait.backends.cuda.kernels.unpack.compiled", lambda: True)
        patch.setattr(triton.language, "inline_asm_elementwise", _inline_ptx)
        yield pretend
    language.restore()


@pytest.fixture
def gpu(device, monkeypatch):
    """A backend, on the device that `device="cuda"` then finds too."""
    from plait.backends.cuda.backend import CudaBackend

    monkeypatch.setattr("plait.backends.cuda.device.find", lambda name: device)
    backend = CudaBackend(device)
    yield backend
    backend.close()


@pytest.fixture(scope="module")
def cpu():
    backend = CpuBackend(threads=2)
    yield backend
    backend.close()
