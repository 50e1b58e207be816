"""Compile kernels to object code, keep it in the user's cache folder, and load it."""

import contextlib
import ctypes
import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from plait.backends.cpu.isa import Isa
from plait.backends.cpu.kernel import KernelFunction, trace
from plait.backends.cpu.kernel_cache import KernelCache

NATIVE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_IN_ORDER = (ctypes.c_int64 * 32)(*range(32))


def target_machine(isa: Isa, triple: str | None = None) -> Any:
    """A code generator that uses only the set's instructions, for this machine or for `triple`."""
    if triple:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    else:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(triple or llvm.get_process_triple())
    features = ",".join(f"+{feature}" for feature in isa.features)
    return target.create_target_machine(features=features, opt=2, jit=True)


def optimise(source: str, machine: Any) -> Any:
    """Only tidying passes run: kernels are already vectorised and unrolled, in the order that fits the registers."""
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@contextlib.contextmanager
def _in_written_order() -> Iterator[None]:
    """LLVM's scheduler would reorder a tile until it spills. Its switches are process-wide, so they are put back."""
    switches = ("enable-misched", "x86-machine-combiner")
    for switch in switches:
        llvm.set_option("plait", f"-{switch}=false")
    try:
        yield
    finally:
        for switch in switches:
            llvm.set_option("plait", f"-{switch}=true")


class Native:
    """A loaded kernel."""

    def __init__(self, name: str, address: int, engine: Any) -> None:
        self.name, self.address = name, address
        self._engine = engine  # owns the code
        self._function = NATIVE(address)

    def __call__(self, *arguments: int | NDArray[Any], thread: int = 0) -> None:
        """Run item 0 on this thread, without the GIL."""
        numbers = [value.ctypes.data if isinstance(value, np.ndarray) else value for value in arguments]
        self._function(_IN_ORDER, (ctypes.c_int64 * len(numbers))(*numbers), 0, thread)


class Jit:
    def __init__(self, isa: Isa, notify: Callable[[str], None] | None = None) -> None:
        self.isa = isa
        self._notify = notify
        self._machine = target_machine(isa)
        # The engine takes over the code generator that it is given.
        empty = llvm.parse_assembly("")
        self._engine = llvm.create_mcjit_compiler(empty, target_machine(isa))
        self._cache = KernelCache()
        self._key = (llvmlite.__version__, llvm.llvm_version_info, self._machine.triple, isa.features)
        self._loaded: dict[tuple[Any, ...], Native] = {}
        self._lock = threading.Lock()

    def kernel(self, function: KernelFunction, **settings: Any) -> Native:
        """`function`, compiled with these keyword parameters. Their `repr` must tell them apart."""
        key = (function, *settings.items())
        with self._lock:
            if key not in self._loaded:
                self._loaded[key] = self._load(function, settings)
            return self._loaded[key]

    def _load(self, function: KernelFunction, settings: Mapping[str, Any]) -> Native:
        identity = repr((self._key, function.__module__, function.__name__, settings))
        name = f"{function.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
        code = self._cache.read(name)
        if code is None:
            if self._notify:
                self._notify("compiling kernels for this machine; they are kept for next time")
                self._notify = None
            module = optimise(trace(function, settings, name, self.isa), self._machine)
            with _in_written_order():
                code = self._machine.emit_object(module)
            self._cache.write(name, code)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        return Native(function.__name__, self._engine.get_function_address(name), self._engine)


@cache
def shared_jit(isa: Isa) -> Jit:
    """For kernels that belong to no backend."""
    return Jit(isa)
