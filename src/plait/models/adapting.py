"""Put adapters into any family's graph, by the names of its weights. No family or block knows of them."""

from collections.abc import Collection, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from plait.adapter import Changes, LowRank
from plait.errors import FileError
from plait.graph.adapters import Expand, Pick, Scales, Shrink, Term
from plait.graph.experts import ExpertLinear
from plait.graph.graph import Graph
from plait.graph.ops import Crop, Linear, Lookup, Node, Scale
from plait.models.rows import Derived
from plait.quant.tensor import Tensor

# Where a term can go: a matrix and whether it is looked up, or the output of a layer.
Site = tuple[Tensor, bool] | int
Fitted = Mapping[Site, Sequence[LowRank]]


def _site(node: Node) -> tuple[Tensor, bool] | None:
    if isinstance(node, Lookup):
        return node.table, True
    return (node.weight, False) if isinstance(node, Linear | ExpertLinear) else None


class Sites:
    """The places in a model that adapters can change. Pairs for `skipped` tensors, which never run, are let pass."""

    def __init__(
        self,
        graph: Graph,
        tensors: Mapping[str, Tensor],
        skipped: Collection[str],
        layers: int,
        width: int,
        streams: int = 1,
    ) -> None:
        self._skipped, self._layers, self._width, self._streams = skipped, layers, width, streams
        self._fitted: WeakKeyDictionary[Changes, Fitted] = WeakKeyDictionary()
        # For each name, the tensor that it stands for, and the nodes that read that or a part of it.
        self._named: dict[str, tuple[Tensor, dict[Site, Node]]] = {}
        names = {tensor: name for name, tensor in tensors.items()}
        for node in graph.nodes:
            if not (site := _site(node)):
                continue
            tensor, looked_up = site
            if tensor not in names and isinstance(tensor, Derived) and tensor.source in names:
                self._name(names[tensor.source], tensor.source, site, node)
                self._name(names[tensor.source] + tensor.part, tensor, site, node)
            elif names.get(tensor) == "token_embd.weight" and not looked_up:
                self._name("output.weight", tensor, site, node)
            elif tensor in names:
                self._name(names[tensor], tensor, site, node)

    def _name(self, name: str, tensor: Tensor, site: Site, node: Node) -> None:
        self._named.setdefault(name, (tensor, {}))[1][site] = node

    def fit(self, changes: Changes) -> Fitted:
        """An adapter's terms as the ops take them. They are the same objects each time, so backends pack them once."""
        if changes not in self._fitted:
            self._fitted[changes] = self._fit(changes)
        return self._fitted[changes]

    def _fit(self, changes: Changes) -> Fitted:
        fitted: dict[Site, list[LowRank]] = {}
        for name, pair in sorted(changes.pairs.items()):
            if name in self._skipped:
                continue
            if name not in self._named:
                raise FileError(f"the adapter changes {name}, and the model has no such matrix")
            tensor, readers = self._named[name]
            _check(name, pair, tensor.shape)
            for site, node in readers.items():
                fitted.setdefault(site, []).append(_as_read(pair, tensor, node))
        for layer, direction in changes.directions.items():
            if layer not in range(self._layers):
                raise FileError(f"the adapter steers layer {layer}, and the model's are 0 to {self._layers - 1}")
            if direction.shape != (self._width,):
                raise FileError(f"the adapter's direction.{layer} is {list(direction.shape)}, not [{self._width}]")
            if not np.isfinite(direction).all():
                raise FileError(f"the adapter's direction.{layer} has a value that is not finite")
            fitted[layer] = [LowRank(np.ones((1, 1), np.float32), np.tile(direction, self._streams)[:, None])]
        return fitted


def _check(name: str, pair: LowRank, shape: tuple[int, ...]) -> None:
    *stack, outputs, inputs = shape
    rank = pair.rank if pair.b.ndim else 0
    halves = ((pair.a, (rank, inputs)), (pair.b, (outputs, rank)))
    if not rank or any(half.shape not in (wanted, (*stack, *wanted)) for half, wanted in halves):
        found = f"{list(pair.b.shape)} times {list(pair.a.shape)}"
        raise FileError(f"the adapter's change to {name} is {found}, and the model's matrix is {list(shape)}")
    if not (np.isfinite(pair.gain) and np.isfinite(pair.a).all() and np.isfinite(pair.b).all()):
        raise FileError(f"the adapter's change to {name} has a value that is not finite")


def _as_read(pair: LowRank, tensor: Tensor, node: Node) -> LowRank:
    """What a change to `tensor` does to the map that a node applies."""
    if isinstance(node, Lookup):
        return LowRank(pair.b.T, pair.a.T, pair.gain * node.scale)
    assert isinstance(node, Linear | ExpertLinear)
    return node.weight.follow(pair) if node.weight is not tensor and isinstance(node.weight, Derived) else pair


class Rewrite:
    """Adds adapters' terms to one graph. Adapter i takes column i of `Step.scales`."""

    def __init__(self, adapters: Sequence[Fitted]) -> None:
        self._terms: dict[Site | None, tuple[Term, ...]] = {}
        for column, fitted in enumerate(adapters):
            for site, pairs in fitted.items():
                self._terms[site] = (*self._terms.get(site, ()), *(Term(column, pair) for pair in pairs))
        scales = Scales(len(adapters))
        self._scales = {False: scales, True: Crop(scales)}

    def after_layer(self, layer: int, x: Node) -> Node:
        if not (terms := self._terms.get(layer)):
            return x
        common = (None, terms, self._scales[x.cropped], None)
        # Others may read x, so the directions are added to a copy.
        return Expand(*common, Pick(*common, None), Scale(x, 1.0))

    def __call__(self, node: Node) -> Node:
        site = _site(node)
        if not site or not (terms := self._terms.get(site)):
            return node
        common = (site[0], terms, self._scales[node.cropped], node.route if isinstance(node, ExpertLinear) else None)
        if isinstance(node, Lookup):
            return Expand(*common, Pick(*common, node.by), node)
        assert isinstance(node, Linear | ExpertLinear)
        return Expand(*common, Shrink(*common, node.x), node)
