"""Compiling for real GPUs, and what is refused."""

import ast
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import plait
from plait.cli import main
from plait.errors import NoRoomError, PlaitError, UnsupportedError
from plait.graph import ops
from plait.quant.layouts import Q8_0, Blocks, Layout
from tests.backends.ops import rows_in, runner, tensor_of

pytestmark = pytest.mark.gpu
ROOT = Path(__file__).parents[3]
# Between them, these launch every kernel that is not compiled from a graph of its own.
COMPILED = ("qwen3",)


def python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"
    return subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)


def launched_kernels():
    """The kernels that the backend's source hands to `launch`."""
    sources = (path.read_text() for path in (Path(plait.__file__).parent / "backends/cuda").rglob("*.py"))
    calls = (node for source in sources for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    launches = (call for call in calls if getattr(call.func, "attr", "") in ("launch", "across") and call.args)
    return {call.args[0].attr for call in launches if isinstance(call.args[0], ast.Attribute)}


def test_every_kernel_compiles_for_ampere_and_hopper(tiny):
    pytest.importorskip("triton")
    from tests.backends.cuda.compiling import distinct_layouts

    folders = [tiny(name).folder for name in COMPILED]
    compilers = [python("-m", "tests.backends.cuda.compiling", capability, *folders) for capability in ("80", "90")]
    for capability, output in zip((80, 90), [compiler.communicate()[0] for compiler in compilers], strict=True):
        built = json.loads(output)
        assert built.keys() == launched_kernels()
        assert built["multiply"] == len(distinct_layouts(capability))


def test_the_cpu_path_imports_no_torch(tiny):
    code = "import sys, plait; plait.load(sys.argv[1]).generate('a', max_tokens=1)"
    code += "; print({'torch', 'triton'} & {*sys.modules})"
    assert python("-c", code, tiny("llama").folder).communicate()[0] == "set()\n"


@pytest.mark.parametrize(("name", "cause"), [("cuda:99", "is missing"), ("CUDA99", "is missing"), ("cuda:x", "cuda:N")])
def test_a_missing_device_is_named_before_the_model_is_opened(name, cause):
    pytest.importorskip("triton")
    with pytest.raises(PlaitError, match=f"'{name}'.*{cause}"):
        plait.load("no-such-file.gguf", device=name)


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(UnsupportedError, match=r"needs triton: pip install 'plait\[gpu\]'"):
        plait.load("no-such-file.gguf", device="cuda")


def test_a_model_that_cannot_fit_is_refused_with_the_numbers(gpu, tiny, monkeypatch):
    monkeypatch.setattr(type(gpu.device), "free_bytes", lambda self: 1 << 20)
    with pytest.raises(NoRoomError, match="its weights take 2 MiB, and 1 MiB can be used"):
        gpu.load(tiny("llama").description.graph())
    assert not gpu.weights.matrices


def test_the_command_line_keeps_to_its_bound_on_layers(gpu, tiny, capsys):
    def run(layers):
        arguments = ["run", str(tiny("llama").folder), "a", "--raw", "-n", "1", "--device", "cuda", "-ngl", layers]
        return main(arguments), capsys.readouterr().err

    assert run("99")[0] == run("0")[0] == 0
    status, message = run("2")
    assert status == 0 and "cuda:0: layers 1 to 2" in message


def test_running_out_of_memory_is_one_line(gpu):
    with pytest.raises(NoRoomError, match="ran out of memory"), gpu.turn():
        raise torch.OutOfMemoryError("many\nlines")


def test_an_unknown_field_is_refused_by_name_unless_it_has_its_default(gpu, monkeypatch):
    from plait.backends.cuda import lower

    @dataclass(frozen=True, eq=False)
    class Shifted(ops.Scale):
        shift: float = 0.0

    @dataclass(frozen=True)
    class Turned(Blocks):
        turn: int = 0

    monkeypatch.setattr(lower, "RULES", {**lower.RULES, Shifted: lower.RULES[ops.Scale]})
    assert runner(gpu, Shifted(rows_in(8), 2))(np.ones((1, 8))).tolist() == [[2] * 8]
    with pytest.raises(UnsupportedError, match="Shifted's shift"):
        runner(gpu, Shifted(rows_in(8), 2, shift=1))
    with pytest.raises(UnsupportedError, match="Q8_0's turn"):
        runner(gpu, ops.Lookup(tensor_of(Turned(**vars(Q8_0), turn=1), np.zeros((2, 34), np.uint8), 32)))


def test_an_unknown_op_or_type_is_refused_by_name(gpu):
    @dataclass(frozen=True, eq=False)
    class Novel(ops.Node):
        x: ops.Node

    with pytest.raises(UnsupportedError, match="no kernel for Novel"):
        runner(gpu, Novel(rows_in(8)))
    with pytest.raises(UnsupportedError, match="IQ9"):
        runner(gpu, ops.Lookup(tensor_of(Layout("IQ9", 99, 32, 8), np.zeros((2, 8), np.uint8), 32)))
