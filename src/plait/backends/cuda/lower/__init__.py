"""From a graph to launches. To support a new op, write its rule and name it in `RULES`."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from plait.backends.cuda.launches import Launches
from plait.backends.cuda.lower import attention, experts, products, recurrent, rows
from plait.backends.cuda.program import Program, View
from plait.errors import UnsupportedError
from plait.graph import ops
from plait.graph.columns import Affine, Clamp, Columns, Gate, Join
from plait.graph.experts import Blend, ExpertLinear, Route
from plait.graph.graph import Graph
from plait.graph.recurrent import Convolve, DeltaRule, Mamba2

RULES: Mapping[type[ops.Node], Callable[[Launches, Any], View]] = MappingProxyType(
    {
        ops.Lookup: products.lookup,
        ops.Linear: products.linear,
        ops.Norm: rows.norm,
        ops.Activate: rows.activate,
        ops.Scale: rows.scale,
        ops.Combine: rows.combine,
        ops.Crop: rows.crop,
        ops.Angles: rows.angles,
        ops.Rotate: rows.rotate,
        ops.Largest: rows.largest,
        Columns: rows.columns,
        Join: rows.join,
        Gate: rows.gate,
        Affine: rows.affine,
        Clamp: rows.clamp,
        Route: experts.route,
        ExpertLinear: experts.linear,
        Blend: experts.blend,
        Convolve: recurrent.convolve,
        DeltaRule: recurrent.scan,
        Mamba2: recurrent.scan,
        ops.Remember: attention.remember,
        ops.Attend: attention.attend,
    }
)
# These wait for their first reader, which may fuse them.
LAZY = (ops.Activate, ops.Combine, ops.Rotate, ops.Remember)


def check(graph: Graph) -> None:
    for node in graph.nodes:
        if type(node) not in RULES:
            raise UnsupportedError(f"the CUDA backend has no kernel for {type(node).__name__}")


def rule(launches: Launches, node: ops.Node) -> View:
    return RULES[type(node)](launches, node)


def lower(graph: Graph, launches: Launches) -> Program:
    for node in graph.nodes:
        if not isinstance(node, LAZY):
            launches.view(node)
    results = {name: launches.plain(node, torch.float32) for name, node in graph.outputs.items()}
    return Program(launches.calls, results, launches.device.place)
