"""Mixtures of experts: the router, the routed experts, and the shared ones that every row takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType

from plait.graph.columns import Columns, Gate
from plait.graph.experts import Blend, ExpertLinear, Route, Score
from plait.graph.ops import Activate, Node
from plait.models.blocks.ffn import Glu, activator, feed_forward
from plait.models.blocks.linear import projection
from plait.models.family import Block, Parts
from plait.models.rows import cut
from plait.quant.tensor import Tensor

MAX_EXPERTS = 4096

# By their numbers in `expert_gating_func`, where 0 leaves the choice to the family.
SCORES: MappingProxyType[int, Score] = MappingProxyType({1: "softmax", 2: "sigmoid", 4: "root_softplus"})


def _count(parts: Parts) -> int:
    return parts.settings.integer("expert_count", high=MAX_EXPERTS)


def router(
    parts: Parts,
    layer: int,
    *,
    score: Score = "softmax",
    normalize: bool = True,
    group_best: int = 2,
    scales: Tensor | None = None,
) -> Callable[[Node], Route]:
    """`score` and `normalize` are for files that do not say. See `Route` for the rest."""
    settings, count = parts.settings, _count(parts)
    # Rounding a router's weights would change which experts run.
    logits = projection(parts.weights, f"blk.{layer}.ffn_gate_inp", parts.width, count, exact=True)
    groups = settings.integer("expert_group_count", 1, low=0, high=count) or 1
    kept = settings.integer("expert_group_used_count", groups, low=0, high=groups) or groups
    bias = f"blk.{layer}.exp_probs_b"  # hy_v3's has no suffix
    route = partial(
        Route,
        slots=settings.integer("expert_used_count", high=count),
        score=settings.choice("expert_gating_func", {0: score, **SCORES}, 0),
        normalize=settings.flag("expert_weights_norm", normalize),
        scale=settings.number("expert_weights_scale", 1) or 1,
        bias=parts.weights.optional_vector(bias if bias in parts.weights else f"{bias}.bias", count),
        scales=scales,
        groups=groups if kept < groups else 1,
        groups_kept=kept if kept < groups else 1,
        group_best=group_best,
    )
    return lambda x: route(logits(x))


@dataclass(frozen=True)
class _Stack:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, x: Node, route: Route) -> Node:
        return ExpertLinear(x, self.weight, route, self.bias)

    def outputs(self, first: int, count: int) -> "_Stack":
        bias = self.bias and Tensor.of(self.bias.name, self.bias.floats()[:, first : first + count])
        return _Stack(cut(self.weight, first, count), bias)


def experts(
    parts: Parts,
    layer: int,
    activation: str | Glu = "silu",
    *,
    gated: bool = True,
    width: int | None = None,
    weigh_input: bool = False,
) -> Callable[[Node, Route], Node]:
    """The weighted sum of the chosen experts' FFNs. `width` is for experts that are narrower than the model.

    With `weigh_input`, a weight multiplies its expert's input, in place of its result.
    """
    weights, count, width = parts.weights, _count(parts), width or parts.width
    # Older files give the experts' width as the dense one.
    key = "expert_feed_forward_length" if "expert_feed_forward_length" in parts.settings else "feed_forward_length"
    inner = parts.per_layer(key)[layer]

    def stack(part: str, inputs: int, outputs: int) -> _Stack:
        name = f"blk.{layer}.ffn_{part}_exps"
        bias = weights.array(f"{name}.bias", count, outputs) if f"{name}.bias" in weights else None
        return _Stack(weights.stack(f"{name}.weight", count, outputs, inputs), bias)

    activate, down = activator(parts, activation), stack("down", inner, width)
    if not gated:
        up = stack("up", width, inner)
        return lambda x, route: Blend(down(activate(None, up(x, route)), route), route)
    if f"blk.{layer}.ffn_gate_up_exps.weight" in weights:
        both = stack("gate_up", width, 2 * inner)
        gate, up = both.outputs(0, inner), both.outputs(inner, inner)
    else:
        gate, up = stack("gate", width, inner), stack("up", width, inner)

    def blended(x: Node, route: Route) -> Node:
        opening = gate(x, route)
        if weigh_input:
            # All but the gate is linear, so up's share of the weight may as well come last.
            opening = Gate(opening, Columns(route, 0, route.slots))
        return Blend(down(activate(opening, up(x, route)), route), route)

    return blended


def _narrowed(
    parts: Parts, layer: int, width: int, routed: Callable[[Node, Route], Node]
) -> Callable[[Node, Route], Node]:
    """Experts that work on a projection of the row."""
    down = projection(parts.weights, f"blk.{layer}.ffn_latent_down", parts.width, width)
    up = projection(parts.weights, f"blk.{layer}.ffn_latent_up", width, parts.width)
    return lambda x, route: up(routed(down(x), route))


def shared_experts(parts: Parts, layer: int, activation: str | Glu = "silu", *, gated: bool = True) -> Block | None:
    """One FFN as wide as all the shared experts together, times a sigmoid gate if the file has one."""
    settings, weights, name = parts.settings, parts.weights, f"blk.{layer}.ffn"
    count = settings.integer("expert_shared_count", 0, low=0)
    inner = settings.integer("expert_shared_feed_forward_length", 0, low=0)
    if count and not inner:
        inner = count * parts.per_layer("expert_feed_forward_length")[layer]
    if not inner:
        return None
    shared = feed_forward(parts, layer, activation, "own" if gated else None, suffix="_shexp", inner=inner)
    if f"{name}_gate_inp_shexp.weight" not in weights:
        return shared
    opening = projection(weights, f"{name}_gate_inp_shexp", parts.width, 1, exact=True)
    return lambda x: Gate(shared(x), Activate("sigmoid", opening(x)))


def mixture(
    parts: Parts,
    layer: int,
    activation: str | Glu = "silu",
    *,
    gated: bool = True,
    score: Score = "softmax",
    normalize: bool = True,
    group_best: int = 2,
    unrouted: str | Glu | None = None,
) -> Block:
    """A layer's routed and shared experts, or a plain FFN in a dense layer or a model with no experts.

    `unrouted` is the activation of shared experts and plain FFNs, if that differs.
    """
    settings, unrouted = parts.settings, unrouted or activation
    leading = layer < settings.integer("leading_dense_block_count", 0, low=0)
    # Some files tell their dense layers only by their tensors.
    if leading or not settings.integer("expert_count", 0, low=0) or f"blk.{layer}.ffn_up.weight" in parts.weights:
        return feed_forward(parts, layer, unrouted, "own" if gated else None)
    route = router(parts, layer, score=score, normalize=normalize, group_best=group_best)
    latent = settings.integer("moe_latent_size", 0, low=0)
    routed = experts(parts, layer, activation, gated=gated, width=latent)
    if latent:
        routed = _narrowed(parts, layer, latent, routed)
    if shared := shared_experts(parts, layer, unrouted, gated=gated):
        return lambda x: routed(x, route(x)) + shared(x)
    return lambda x: routed(x, route(x))
