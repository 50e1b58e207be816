"""The layers that stand in for attention in hybrid models: gated DeltaNet and Mamba2."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from plait.graph.columns import Affine, Columns, Join
from plait.graph.ops import Activate, Activation, Node, Norm
from plait.graph.recurrent import Convolve, DeltaRule, Mamba2
from plait.models.blocks.linear import Pair, paired, projection, unfused
from plait.models.blocks.norm import plain_norm, rms_norm
from plait.models.family import MAX_HEAD_WIDTH, Block, Parts
from plait.quant.tensor import Tensor

_MAX_TAPS = 16
_LENGTH_EPS = 1e-6


class _Sizes(NamedTuple):
    heads: int
    values: int  # columns in all heads
    key_heads: int
    key_width: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_width

    @property
    def mixed(self) -> int:
        """The columns that are convolved: queries, keys and values."""
        return 2 * self.keys + self.values


def _sizes(parts: Parts) -> _Sizes:
    settings = parts.settings
    heads, values = settings.integer("ssm.time_step_rank"), settings.integer("ssm.inner_size")
    key_heads = settings.integer("ssm.group_count")
    if values % heads:
        settings.malformed("ssm.inner_size", f"a multiple of {heads} heads", values)
    if heads % key_heads:
        settings.malformed("ssm.group_count", f"a divisor of {heads} heads", key_heads)
    return _Sizes(heads, values, key_heads, settings.integer("ssm.state_size", high=MAX_HEAD_WIDTH))


def convolution_taps(parts: Parts, key: str = "ssm.conv_kernel") -> int:
    return parts.settings.integer(key, low=2, high=_MAX_TAPS)


def unit_lengths(size: int) -> Callable[[Node, Node], tuple[Node, Node]]:
    """Gives each head's queries a length of 1 / sqrt(size), and its keys a length of 1."""
    # An RMS norm gives a length of sqrt(size).
    first, second = (Tensor.of("length", np.full(size, size**power)) for power in (-1.0, -0.5))
    return lambda queries, keys: (Norm(queries, first, _LENGTH_EPS / size), Norm(keys, second, _LENGTH_EPS / size))


def _convolution(parts: Parts, layer: int, width: int) -> Block:
    name, taps = f"blk.{layer}.ssm_conv1d", convolution_taps(parts)
    weight = parts.weights.array(f"{name}.weight", width, taps)
    bias = parts.weights.optional_vector(f"{name}.bias", width)

    def convolve(x: Node) -> Node:
        x = Convolve(layer, x, weight)
        return Activate("silu", Affine(x, bias=bias) if bias else x)

    return convolve


def _time_steps(parts: Parts, layer: int, rates: Tensor) -> Pair:
    """Each head's time step, and how far its state decays in that time."""
    bias = parts.weights.vector(f"blk.{layer}.ssm_dt.bias", rates.width)

    def stepped(x: Node) -> tuple[Node, Node]:
        steps = Activate("softplus", Affine(x, bias=bias))
        return steps, Activate("exp", Affine(steps, rates))

    return stepped


def _two(parts: Parts, layer: int, names: tuple[str, str], fused: str, widths: tuple[int, int]) -> Pair:
    first, second, both = (f"blk.{layer}.{name}" for name in (*names, fused))
    return paired(parts.weights, (first, second), both, parts.width, widths)


def _by_key_head(parts: Parts, name: str, sizes: _Sizes, widths: tuple[int, ...]) -> Callable[[Node], list[Node]]:
    """Several projections stored as one, in which each key head has its share of them side by side."""
    whole, runs = projection(parts.weights, name, parts.width, sum(widths)), sizes.key_heads

    def parted(x: Node) -> list[Node]:
        x = whole(x)
        return [Columns(x, sum(widths[:i]) // runs, width // runs, runs) for i, width in enumerate(widths)]

    return parted


def _mixed_and_gate(parts: Parts, layer: int, sizes: _Sizes) -> Pair:
    if f"blk.{layer}.ssm_in.weight" not in parts.weights:
        return _two(parts, layer, ("attn_qkv", "attn_gate"), "attn_qkv_gate", (sizes.mixed, sizes.values))
    parted = _by_key_head(parts, f"blk.{layer}.ssm_in", sizes, (sizes.keys, sizes.keys, sizes.values, sizes.values))

    def project(x: Node) -> tuple[Node, Node]:
        queries, keys, values, gate = parted(x)
        return Join(Join(queries, keys), values), gate

    return project


def delta_net(parts: Parts, layer: int, *, tiled: bool, gating: Activation = "silu") -> Block:
    """See `Scan` for `tiled`."""
    name, weights, sizes = f"blk.{layer}.ssm", parts.weights, _sizes(parts)
    project, convolve = _mixed_and_gate(parts, layer, sizes), _convolution(parts, layer, sizes.mixed)
    controls = (
        _by_key_head(parts, f"{name}_ba", sizes, (sizes.heads, sizes.heads))
        if f"{name}_ba.weight" in weights
        else _two(parts, layer, ("ssm_beta", "ssm_alpha"), "ssm_beta_alpha", (sizes.heads, sizes.heads))
    )
    stepped = _time_steps(parts, layer, weights.vector(f"{name}_a", sizes.heads))
    norm = rms_norm(parts, f"{name}_norm", sizes.values // sizes.heads)
    output = projection(weights, f"{name}_out", sizes.values, parts.width)
    size, lengths = sizes.key_width, unit_lengths(sizes.key_width)

    def mix(x: Node) -> Node:
        (mixed, gate), (strengths, times) = project(x), controls(x)
        mixed = convolve(mixed)
        queries, keys = lengths(*(Columns(mixed, i * sizes.keys, sizes.keys) for i in range(2)))
        values, (_, decays) = Columns(mixed, 2 * sizes.keys, sizes.values), stepped(times)
        result = DeltaRule(layer, values, queries, keys, decays, Activate("sigmoid", strengths), size, tiled)
        return output(norm(result) * Activate(gating, gate))

    return mix


def mamba2(parts: Parts, layer: int) -> Block:
    name, weights, sizes = f"blk.{layer}.ssm", parts.weights, _sizes(parts)

    def flat(tensor: str, rows: int, width: int, repeats: int = 1) -> Tensor:
        stored = weights.matrix(tensor, rows, width, exact=True)
        return Tensor.of(tensor, stored.floats().repeat(repeats))

    gate, mixed, times = unfused(weights, f"{name}_in", parts.width, (sizes.values, sizes.mixed, sizes.heads))
    convolve = _convolution(parts, layer, sizes.mixed)
    stepped = _time_steps(parts, layer, flat(f"{name}_a", sizes.heads, 1))
    skip = flat(f"{name}_d", sizes.heads, 1, sizes.values // sizes.heads)
    group = sizes.values // sizes.key_heads
    scales, norm = flat(f"{name}_norm.weight", sizes.key_heads, group), plain_norm(parts, group)
    output = projection(weights, f"{name}_out", sizes.values, parts.width)

    def mix(x: Node) -> Node:
        convolved, (steps, decays) = convolve(mixed(x)), stepped(times(x))
        values = Columns(convolved, 0, sizes.values)
        keys, queries = (Columns(convolved, sizes.values + i * sizes.keys, sizes.keys) for i in range(2))
        result = Mamba2(layer, values, queries, keys, decays, steps, sizes.key_width) + Affine(values, skip)
        return output(Affine(norm(result * Activate("silu", gate(x))), scales))

    return mix
