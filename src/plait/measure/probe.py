"""Sums the squared inputs of a model's matrices, by making those inputs outputs of every graph that is run."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from plait.backends.base import Backend, Plan, Storage
from plait.errors import PlaitError
from plait.formats.imatrix import Sums
from plait.formats.logits import Floats
from plait.graph.choices import LinearFor
from plait.graph.columns import Columns
from plait.graph.experts import ExpertLinear, Route
from plait.graph.graph import Graph
from plait.graph.ops import Attend, Linear, Node, Remember
from plait.graph.step import Step
from plait.models.scaled import stored_name
from plait.quant.tensor import Tensor


class _Input(NamedTuple):
    x: Node
    route: Route | None
    matrices: int
    width: int
    expert: int | None = None  # of one matrix: only the rows that `route` gives to this expert count

    def sums(self, found: Mapping[Node, Floats]) -> Sums:
        x = found[self.x]
        x = x.reshape(len(x), x.shape[1] // self.width, self.width)
        if self.route and self.expert is not None:
            x = x[found[self.route][:, 1] == self.expert]
        if self.route is None or self.expert is not None:
            # One matrix may serve several slots.
            x = x.reshape(-1, 1, self.width) if self.matrices == 1 else x
            squares = np.broadcast_to(np.einsum("rsw,rsw->sw", x, x), (self.matrices, self.width))
            return Sums(squares.astype(np.float64), np.full((self.matrices, 1), float(len(x))))
        chosen = found[self.route][:, self.route.slots :]
        taken = (np.arange(self.matrices)[:, None, None] == chosen).astype(np.float32)  # [experts, rows, slots]
        if x.shape[1] == 1:
            taken = taken.sum(axis=2)
        taken = taken.reshape(self.matrices, -1)
        squares = taken @ np.square(x).reshape(-1, self.width)
        return Sums(squares.astype(np.float64), taken.sum(axis=1, keepdims=True, dtype=np.float64))


def _input_of(node: Linear | ExpertLinear, stored: Tensor) -> _Input | None:
    if isinstance(node, LinearFor):
        return _Input(node.x, node.route, 1, stored.width, node.expert)
    if isinstance(node, Linear):
        # A stack whose matrices run one by one is never quantized, and sums for it would have the wrong shape.
        return _Input(node.x, None, 1, stored.width) if len(stored.shape) == 2 else None
    if len(stored.shape) == 3:
        return _Input(node.x, node.route, stored.shape[0], stored.width)
    if (node.weight.rows, node.weight.width) == stored.shape:
        return _Input(node.x, None, 1, stored.width)
    # One stored matrix that expands a latent runs as two stacks, but as it is stored, its input is the latent.
    if isinstance(node.x, Attend) and isinstance(node.x.memory, Remember):
        return _Input(Columns(node.x.memory.keys, 0, stored.width), None, 1, stored.width)
    return None


class _Proxy:
    """Another object, with one method replaced."""

    def __init__(self, inner: object, **methods: Callable[..., object]) -> None:
        self._inner = inner
        vars(self).update(methods)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class Probe:
    """Graphs run on the tensors that `plait convert` writes, so the sums have those tensors' names and column order."""

    def __init__(self, tensors: Mapping[str, Tensor], skipped: Collection[str]) -> None:
        self._tensors = {name: tensor for name, tensor in tensors.items() if name not in skipped}
        self.sums: dict[str, Sums] = {}

    def _inputs(self, graph: Graph) -> dict[_Input, set[str]]:
        inputs: dict[_Input, set[str]] = {}
        for node in graph.nodes:
            if isinstance(node, Linear | ExpertLinear):
                name = stored_name(node.weight)
                if name in self._tensors and (found := _input_of(node, self._tensors[name])):
                    inputs.setdefault(found, set()).add(name)
        return inputs

    def row_bytes(self, graph: Graph) -> int:
        """The memory that each row of a step takes in outputs."""
        return 4 * sum(node.width for node in {found.x for found in self._inputs(graph)})

    def watching(self, backend: Backend) -> Backend:
        """The backend, such that whatever a context runs on it is added to `sums`."""

        def storage(*arguments: Any, **keywords: Any) -> object:
            inner = backend.storage(*arguments, **keywords)
            return _Proxy(inner, plan=lambda graph: self._plan(inner, graph))

        return cast(Backend, _Proxy(backend, storage=storage))

    def _plan(self, storage: Storage, graph: Graph) -> Plan:
        inputs = self._inputs(graph)
        nodes = dict.fromkeys(node for found in inputs for node in (found.x, found.route) if node is not None)
        watched = {f"input.{number}": node for number, node in enumerate(nodes)}
        plan = storage.plan(Graph(graph.outputs | watched))

        def run(step: Step) -> dict[str, Floats]:
            results = plan.run(step)
            values = {node: results.pop(name) for name, node in watched.items()}
            for found, names in inputs.items():
                with np.errstate(over="ignore", invalid="ignore"):
                    sums = found.sums(values)
                if not np.isfinite(sums.squares).all():
                    raise PlaitError(f"the inputs of {min(names)} are not finite; the model's weights may be damaged")
                self.sums.update({name: self.sums[name] + sums if name in self.sums else sums for name in names})
            return results

        return cast(Plan, _Proxy(plan, run=run))
