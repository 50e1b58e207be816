"""The feed-forward network."""

from types import MappingProxyType
from typing import Literal

from plait.graph.ops import Activate, Activation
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
        "tanh": "tanh",
    }
)


def feed_forward(parts: Parts, layer: int, activation: str, gate: Literal["own", "fused"] | None = "own") -> Block:
    """down(activation(gate(x)) * up(x)), or down(activation(up(x))). A fused gate is the first half of `ffn_up`.

    `activation` is the family's usual one; a file may name another.
    """
    name, weights = f"blk.{layer}.ffn", parts.weights
    kind = parts.settings.choice("hidden_activation", ACTIVATIONS, activation)
    inner = parts.settings.integer("feed_forward_length")
    down = projection(weights, f"{name}_down", inner, parts.width)
    if gate == "fused":
        opening, up = unfused(weights, f"{name}_up", parts.width, (inner, inner))
    else:
        up = projection(weights, f"{name}_up", parts.width, inner)
        if gate is None:
            return lambda x: down(Activate(kind, up(x)))
        opening = projection(weights, f"{name}_gate", parts.width, inner)
    return lambda x: down(Activate(kind, opening(x)) * up(x))
