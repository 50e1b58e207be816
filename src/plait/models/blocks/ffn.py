"""The feed-forward network."""

from collections.abc import Callable
from math import inf
from types import MappingProxyType
from typing import Literal

from plait.formats.settings import Settings
from plait.graph.columns import Clamp
from plait.graph.ops import Activate, Activation, Node
from plait.models.blocks.linear import projection, unfused
from plait.models.family import Block, Parts

# By the names that transformers gives them, which GGUF keeps.
ACTIVATIONS: MappingProxyType[str, Activation] = MappingProxyType(
    {
        "silu": "silu",
        "swish": "silu",
        "gelu": "gelu",
        "gelu_new": "gelu_tanh",
        "gelu_pytorch_tanh": "gelu_tanh",
        "relu": "relu",
        "relu2": "relu_squared",
        "tanh": "tanh",
    }
)


# A family's own way to join the gate's result and up's.
Glu = Callable[[Node, Node], Node]


def activator(parts: Parts, activation: str | Glu) -> Callable[[Node | None, Node], Node]:
    """activation(gate) * up, or activation(up) with no gate. A file may replace a named activation."""
    if not isinstance(activation, str):
        return lambda gate, up: activation(gate or up, up)
    kind = parts.settings.choice("hidden_activation", ACTIVATIONS, activation)
    return lambda gate, up: Activate(kind, gate) * up if gate else Activate(kind, up)


def clamped_swiglu(parts: Parts, layer: int, *, routed: bool, early: bool = False) -> str | Glu:
    """SwiGLU within the layer's limit, if it has one. The gate is capped after its SiLU, or before it if `early`.

    Routed experts have one limit, and shared experts and dense FFNs another.
    """
    settings, key = parts.settings, "swiglu_clamp_exp" if routed else "swiglu_clamp_shexp"
    limits = settings.get(key, 0)
    if isinstance(limits, list):
        limits = limits[layer] if layer < len(limits) else 0
    if not (limit := Settings({key: limits}, settings.label).number(key, 0)):
        return "silu"

    def glu(gate: Node, up: Node) -> Node:
        opening = Activate("silu", Clamp(gate, -inf, limit)) if early else Clamp(Activate("silu", gate), -inf, limit)
        return opening * Clamp(up, -limit, limit)

    return glu


def feed_forward(
    parts: Parts,
    layer: int,
    activation: str | Glu = "silu",
    gate: Literal["own", "fused"] | None = "own",
    *,
    suffix: str = "",
    inner: int | None = None,
) -> Block:
    """down(activation(gate(x)) * up(x)), or down(activation(up(x))). A fused gate is the first half of `ffn_up`."""
    name, weights, activate = f"blk.{layer}.ffn", parts.weights, activator(parts, activation)
    if not (inner := inner or parts.per_layer("feed_forward_length")[layer]):
        parts.settings.malformed("feed_forward_length", f"at least 1 in layer {layer}", inner)
    down = projection(weights, f"{name}_down{suffix}", inner, parts.width)
    if gate == "fused":
        opening, up = unfused(weights, f"{name}_up{suffix}", parts.width, (inner, inner))
    else:
        up = projection(weights, f"{name}_up{suffix}", parts.width, inner)
        if gate is None:
            return lambda x: down(activate(None, up(x)))
        opening = projection(weights, f"{name}_gate{suffix}", parts.width, inner)
    return lambda x: down(activate(opening(x), up(x)))
