"""From `load`'s arguments about devices to a backend that holds the model."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from plait.api.loaded import CACHED_SEQUENCES, Setup, notice
from plait.backends.base import Backend
from plait.errors import InputError, UnsupportedError
from plait.graph.graph import Graph
from plait.memory.experts import automatic_budget, parse_budget
from plait.models import Description
from plait.quant.tensor import Tensor
from plait.runtime.capacity import Budget, kv_layout
from plait.runtime.checks import whole

if TYPE_CHECKING:
    from plait.backends.cpu.system import Touched
    from plait.placement.needs import Needs
    from plait.placement.placement import Placement

# Unless a size is given, weights make way for this many rows. The context then grows into whatever is left.
_LEAST_ROWS = 8192
_LEAST_SLOTS = 8


@runtime_checkable
class Spread(Protocol):
    """Devices elsewhere, which place a model for themselves. Encoders and draft models stay on this machine."""

    def backend(
        self, graph: Graph, needs: "Needs", threads: int | None, notify: Callable[[str], None] | None
    ) -> Backend: ...


class Devices:
    """Building one checks the arguments and finds the GPUs, so that a mistake shows before a model is opened."""

    def __init__(
        self,
        device: str | Sequence[str] | Spread,
        threads: int | None,
        gpu_layers: int | None,
        cpu_moe: bool | int,
        tensor_devices: Mapping[str, str] | None,
        expert_cache: int | str | None,
        setup: Setup,
        touched: "Touched | None" = None,
    ) -> None:
        self._touched = touched
        self._threads = None if threads is None else whole("threads", threads, 1)
        self._gpu_layers = None if gpu_layers is None else whole("gpu_layers", gpu_layers)
        self._cpu_moe = sys.maxsize * cpu_moe if isinstance(cpu_moe, bool) else whole("cpu_moe", cpu_moe)
        self._expert_cache = None if expert_cache is None else parse_budget(expert_cache)
        self._setup, self._notify = setup, None if setup.quiet else notice
        self._spread: Spread | None = None
        if isinstance(device, Spread):
            self._spread, device = device, "cpu"
        given = [str(name) for name in device] if isinstance(device, list | tuple) else str(device).split(",")
        names = [_canonical(name) for name in given]
        if not names or len(set(names)) < len(names):
            raise InputError(f"device must name one or more devices, each once, not {device!r}")
        gpus = {name: _gpu(spelt.strip()) for name, spelt in zip(names, given, strict=True) if name != "cpu"}
        self._names, self._gpus = ["cpu", *gpus], list(gpus.values())
        self._overrides = [(_pattern(key), self._number(name)) for key, name in (tensor_devices or {}).items()]
        if gpu_layers and self._notify and not (gpus or self._spread):
            self._notify("-ngl (gpu_layers) does nothing on the CPU; to use a GPU, add --device cuda")
        if gpu_layers == 0 and not any(number for _, number in self._overrides):
            self._names, self._gpus = ["cpu"], []
        self._used: list[Backend] = []

    def _number(self, name: str) -> int:
        if (canonical := _canonical(str(name))) not in self._names:
            raise InputError(f"a tensor override names {name!r}, which is not among the devices in use; add it there")
        return self._names.index(canonical)

    @cached_property
    def _host(self) -> Backend:
        from plait.backends.cpu.backend import CpuBackend

        backend = CpuBackend(self._threads, notify=self._notify)
        backend.weights.touched = self._touched
        return backend

    def _backend(self, number: int) -> Backend:
        return self._gpus[number - 1] if number else self._host

    def load(self, description: Description, recoded: bool = False) -> Backend:
        graph = description.loadable()
        if self._spread:
            backend = self._spread.backend(graph, self._needs(description, graph), self._threads, self._notify)
            backend.load(graph)
            return backend
        placement = self._plan(description, graph) if self._has_choices(graph) else None
        if recoded and placement and placement.parts[0].cached:
            problem = "quant with an expert cache in RAM would quantize an expert again at every miss"
            raise UnsupportedError(f"{problem}; write a file with `plait convert`, and run that")
        backend = self._placed(graph, placement) if placement else self._host
        backend.load(graph)
        return backend

    def _has_choices(self, graph: Graph) -> bool:
        """If not, the planner is not even imported. A backend itself refuses weights that do not fit."""
        if self._gpus or self._overrides or self._expert_cache:
            return True
        experts = sum(stack.nbytes for stack in graph.expert_stacks)
        others = sum(matrix.nbytes for matrix in graph.matrices) - experts
        return experts > 0 and automatic_budget(experts, others, self._host.free_bytes()) is not None

    def _plan(self, description: Description, graph: Graph) -> "Placement":
        from plait.backends.cpu.system import free_memory
        from plait.placement.placement import Device
        from plait.placement.planner import Wishes, plan

        # A model that turns out to fit on its GPUs need not start the CPU's threads.
        frees = [free_memory() if self._gpus else self._host.free_bytes(), *(gpu.free_bytes() for gpu in self._gpus)]
        devices = [Device(name, free) for name, free in zip(self._names, frees, strict=True)]
        wishes = Wishes(self._gpu_layers, self._cpu_moe, self._overrides, self._expert_cache)
        return plan(self._needs(description, graph), devices, wishes)

    def _needs(self, description: Description, graph: Graph) -> "Needs":
        from plait.placement.needs import Needs, Weight, weights_in, with_head

        setup, states, layers = self._setup, description.states, description.layers

        def weights(packed: Callable[[Tensor], int] | None = None) -> list[Weight]:
            whole = weights_in(graph, packed)
            if not description.head:
                return whole
            return with_head(weights_in(Graph(description.graph().outputs), packed), whole, layers)

        if not (self._gpus or self._spread):
            return Needs(layers, weights())
        rows = setup.context_size or min(description.usual_size, _LEAST_ROWS)
        budget = Budget(states, kv_layout(setup.kv_type, states), description.causal, setup.micro_batch)
        room = budget.least(rows, setup.max_sequences + CACHED_SEQUENCES, _LEAST_SLOTS)
        if self._spread:
            return Needs(layers, weights(), states, room, scratch=not description.causal)
        from plait.backends.cuda.weights import packed_bytes

        return Needs(layers, weights(packed_bytes), states, room, scratch=not description.causal)

    def _placed(self, graph: Graph, placement: "Placement") -> Backend:
        caching = [part for part in placement.parts.values() if part.cached]
        if self._notify and (self._gpus or caching):
            for line in placement.lines():
                self._notify(line)
        members = {number: self._backend(number) for number in placement.used}
        backend, *others = self._used = list(members.values())
        if others:
            from plait.placement.composite import Composite

            backend = Composite(members, placement)
        for part in caching:
            backend.cache_experts([stack for stack in graph.expert_stacks if stack.name in part.cached], part.budget)
        return backend

    @property
    def uses_gpu(self) -> bool:
        return any(backend.remote for backend in self._used)

    def for_encoder(self, tensors: Iterable[Tensor]) -> Backend:
        """The first of the model's GPUs that has room for a vision encoder or a draft, or else the CPU."""
        if gpus := [backend for backend in self._used if backend.remote]:
            from plait.backends.cuda.weights import packed_bytes

            size = sum(packed_bytes(tensor) if len(tensor.shape) > 1 else tensor.nbytes for tensor in tensors)
            gpus = [gpu for gpu in gpus if gpu.free_bytes() >= size]
        return gpus[0] if gpus else self._host


def _canonical(name: str) -> str:
    """llama.cpp spells the first GPU "CUDA0", and no GPU "none"."""
    plain = name.strip().lower()
    if plain in ("cpu", "none"):
        return "cpu"
    if not (match := re.fullmatch(r"cuda(?::?([0-9]{1,4}))?", plain)):
        raise UnsupportedError(f'device {name!r} is not supported; the devices are "cpu", "cuda" and "cuda:N"')
    return f"cuda:{int(match[1] or 0)}"


def _gpu(name: str) -> Backend:
    if missing := [package for package in ("torch", "triton") if find_spec(package) is None]:
        raise UnsupportedError(f"device {name!r} needs {' and '.join(missing)}: pip install 'plait[gpu]' (Linux only)")
    from plait.backends.cuda.backend import CudaBackend
    from plait.backends.cuda.device import find

    return CudaBackend(find(name))


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"the tensor override {text[:80]!r} is not a regular expression: {error}") from None
