"""From a graph to launches. To support a new op, write its rule and name it in `RULES`."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from plait.backends.cuda.launches import Launches
from plait.backends.cuda.lower import (
    adapters,
    attention,
    choices,
    experts,
    groups,
    products,
    recurrent,
    rows,
    sparse,
    streams,
)
from plait.backends.cuda.program import Program, View
from plait.errors import UnsupportedError
from plait.graph import ops
from plait.graph.adapters import Expand, Pick, Scales, Shrink
from plait.graph.choices import Digits, Either, LinearFor, Marks
from plait.graph.columns import Affine, Clamp, Columns, Gate, Join
from plait.graph.compress import Compress
from plait.graph.experts import Blend, Chosen, ExpertLinear, Route
from plait.graph.graph import Graph
from plait.graph.ngrams import Ngrams, Tokens
from plait.graph.pooling import Pooled
from plait.graph.recurrent import Convolve, DeltaRule, Mamba2
from plait.graph.shelf import Shelved
from plait.graph.sparse import AttendChosen, Choose
from plait.graph.spatial import Depthwise
from plait.graph.streams import Mix, Shares


class Rule(NamedTuple):
    lower: Callable[[Launches, Any], View]
    honours: str  # the op's fields. Any other is refused unless it has its default.


_ROUTE_FIELDS = "logits slots score normalize scale bias scales groups groups_kept group_best listed media media_bias"
_SCAN = Rule(recurrent.scan, "layer x queries keys decays strengths key_width tiled")
RULES: Mapping[type[ops.Node], Rule] = MappingProxyType(
    {
        ops.Lookup: Rule(products.lookup, "table by scale padding"),
        ops.Linear: Rule(products.linear, "x weight bias"),
        ops.Norm: Rule(rows.norm, "x weight eps bias center"),
        ops.Activate: Rule(rows.activate, "kind x"),
        ops.Scale: Rule(rows.scale, "x factor"),
        ops.Combine: Rule(rows.combine, "kind x y"),
        ops.Crop: Rule(rows.crop, "x"),
        ops.Uncrop: Rule(rows.uncrop, "x"),
        ops.Magnitude: Rule(rows.magnitude, "x center floor reciprocal"),
        Depthwise: Rule(rows.depthwise, "x weight size side stride"),
        ops.Angles: Rule(rows.angles, "frequencies axes magnitude shift"),
        ops.Temperature: Rule(rows.temperature, "scale length offset"),
        ops.Rotate: Rule(rows.rotate, "x angles head_width adjacent"),
        ops.Largest: Rule(rows.largest, "x count"),
        Columns: Rule(rows.columns, "x start count runs"),
        Join: Rule(rows.join, "x y runs"),
        Gate: Rule(rows.gate, "x gates"),
        Affine: Rule(rows.affine, "x weight bias"),
        Clamp: Rule(rows.clamp, "x low high"),
        Mix: Rule(streams.mix, "x shares runs"),
        Shares: Rule(streams.shares, "logits streams rounds eps"),
        Route: Rule(experts.route, _ROUTE_FIELDS),
        ExpertLinear: Rule(experts.linear, "x weight route bias blank"),
        LinearFor: Rule(choices.linear_for, "x weight route expert"),
        Either: Rule(choices.either, "x y route"),
        Marks: Rule(choices.marks, "groups"),
        Digits: Rule(choices.digits, "axis"),
        Chosen: Rule(experts.chosen, "route values"),
        Blend: Rule(experts.blend, "x route"),
        Convolve: Rule(recurrent.convolve, "layer x weight name"),
        Compress: Rule(recurrent.compress, "layer x gates offsets overlap name"),
        DeltaRule: _SCAN,
        Mamba2: _SCAN,
        Pooled: Rule(groups.pooled, "memory count kind offsets"),
        Tokens: Rule(groups.tokens, "count stand_in"),
        Ngrams: Rule(groups.ngrams, "recent table multipliers sizes offsets end"),
        ops.Remember: Rule(sparse.remember, "keys values state"),
        ops.Recall: Rule(attention.recall, "state"),
        ops.Attend: Rule(
            attention.attend,
            "queries memory scale soft_cap sinks causal one_sided window skipped chunked sharpen_after",
        ),
        Choose: Rule(sparse.choose, "queries weights memory count skipped ahead"),
        AttendChosen: Rule(sparse.attend, "queries memory chosen scale span tail recent sinks skipped"),
        Shelved: Rule(attention.shelved, "memory back"),
        Scales: Rule(adapters.scales, "count"),
        Shrink: Rule(adapters.shrink, "weight terms scales route x"),
        Pick: Rule(adapters.pick, "weight terms scales route by"),
        Expand: Rule(adapters.expand, "weight terms scales route shrunk y"),
    }
)
_STATE_FIELDS = "layer heads key_width value_width window latent sparse every name size"
_LAYOUT_FIELDS = (
    "name ggml_type block block_bytes d planes zero signed_codes group scales signed_scales m mins min_sign "
    "codebook exponent scale_zero factor trits grid"
)
# These wait for their first reader, which may fuse them.
LAZY = (ops.Activate, ops.Combine, ops.Rotate, ops.Remember)


def _check_fields(described: Any, name: str, known: str) -> None:
    honoured = known.split()
    for field in fields(described):
        if field.name not in honoured and getattr(described, field.name) != field.default:
            raise UnsupportedError(f"the CUDA backend cannot honour {name}'s {field.name}")


def check(graph: Graph) -> None:
    for node in graph.nodes:
        if type(node) not in RULES:
            raise UnsupportedError(f"the CUDA backend has no kernel for {type(node).__name__}")
        _check_fields(node, type(node).__name__, RULES[type(node)].honours)
    for state in graph.states:
        _check_fields(state, type(state).__name__, _STATE_FIELDS)
    for layout in {tensor.layout for tensor in graph.matrices}:
        _check_fields(layout, layout.name, _LAYOUT_FIELDS)


def rule(launches: Launches, node: ops.Node) -> View:
    return RULES[type(node)].lower(launches, node)


def lower(graph: Graph, launches: Launches) -> Program:
    for node in graph.nodes:
        if not isinstance(node, LAZY):
            launches.view(node)
    for effect in graph.effects:
        launches.view(effect)
    results = {name: launches.plain(node, torch.float32) for name, node in graph.outputs.items()}
    return Program(launches.calls, results, launches.device.place)
