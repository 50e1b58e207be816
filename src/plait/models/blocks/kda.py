"""Kimi delta attention (KDA): the gated delta rule, with a decay for each column of a key."""

import math

import numpy as np

from plait.graph.columns import Affine
from plait.graph.ops import Activate, Node, require
from plait.graph.recurrent import Convolve, DeltaRule
from plait.models.blocks.attention import qkv_projections
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import rms_norm
from plait.models.blocks.recurrent import convolution_taps, unit_lengths
from plait.models.family import MAX_HEAD_WIDTH, Block, Parts
from plait.quant.tensor import Tensor

LOWER_BOUND = "kda.gate_lower_bound"


def _reshaped(parts: Parts, name: str, *shape: int) -> Tensor:
    """Files differ in where they put axes of one."""
    stored = parts.weights.stored.get(name)
    tensor = parts.weights.array(name, *(stored.shape if stored else shape))
    require(math.prod(tensor.shape) == math.prod(shape), f"{name} is {list(tensor.shape)}, not {list(shape)}")
    return Tensor.of(name, tensor.floats().reshape(shape))


def _expansion(parts: Parts, name: str, rank: int, width: int) -> Block:
    """A projection, which may pass through `rank` columns."""
    if f"{name}_b.weight" not in parts.weights:
        return projection(parts.weights, f"{name}_a", parts.width, width)
    down, up = (
        projection(parts.weights, f"{name}_a", parts.width, rank),
        projection(parts.weights, f"{name}_b", rank, width),
    )
    return lambda x: up(down(x))


def _decays(parts: Parts, name: str, size: int) -> Block:
    """With a lower bound, a decay's logarithm is a sigmoid's share of it. Without, it is a softplus, as in Mamba."""
    settings, width = parts.settings, parts.heads * size
    project, bias = _expansion(parts, f"{name}_f", size, width), parts.weights.vector(f"{name}_dt.bias", width)
    # One family stores the rates negated.
    rates = np.abs(_reshaped(parts, f"{name}_a", parts.heads).floats()).repeat(size)
    if LOWER_BOUND not in settings or not settings.flag("kda.safe_gate", True):
        settings.get(LOWER_BOUND, 0)
        falling = Tensor.of(f"{name}_a", -rates)
        return lambda x: Activate("exp", Affine(Activate("softplus", Affine(project(x), bias=bias)), falling))
    if (bound := settings.number(LOWER_BOUND, low=-1e4)) >= 0:
        settings.malformed(LOWER_BOUND, "negative", bound)
    slopes, offsets = Tensor.of(f"{name}_a", rates), Tensor.of(bias.name, rates * bias.floats())
    return lambda x: Activate("exp", Activate("sigmoid", Affine(project(x), slopes, offsets)) * bound)


def kda(parts: Parts, layer: int) -> Block:
    name, weights = f"blk.{layer}.ssm", parts.weights
    size = parts.settings.integer("kda.head_dim", high=MAX_HEAD_WIDTH)
    width, taps = parts.heads * size, convolution_taps(parts)
    projections = qkv_projections(parts, f"blk.{layer}.attn", parts.width, (width, width, width), 3)
    filters = [_reshaped(parts, f"{name}_conv1d_{part}.weight", width, taps) for part in "qkv"]
    decays, gate = _decays(parts, name, size), _expansion(parts, f"{name}_g", size, width)
    strengths = projection(weights, f"{name}_beta", parts.width, parts.heads)
    norm, lengths = rms_norm(parts, f"{name}_norm", size), unit_lengths(size)
    output = projection(weights, f"blk.{layer}.attn_output", width, parts.width)

    def mix(x: Node) -> Node:
        queries, keys, values = (
            Activate("silu", Convolve(layer, project(x), weight, f"convolution {part}"))
            for part, project, weight in zip("qkv", projections, filters, strict=True)
        )
        result = DeltaRule(layer, values, *lengths(queries, keys), decays(x), Activate("sigmoid", strengths(x)), size)
        return output(norm(result) * Activate("sigmoid", gate(x)))

    return mix


def is_linear(parts: Parts, layer: int) -> bool:
    """A KDA layer remembers no keys, so files give it no key heads."""
    return not parts.per_layer("attention.head_count_kv")[layer]
