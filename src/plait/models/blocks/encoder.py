"""What encoders share: BERT's stack, with a layer norm after each residual, and a reranker's head."""

from typing import Literal

from plait.graph.ops import Activate, Attend, Node, Remember
from plait.models.blocks.attention import attention, state
from plait.models.blocks.ffn import ACTIVATIONS, feed_forward
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import layer_norm, post_norm
from plait.models.family import Block, Layer, Network, Parts
from plait.quant.tensor import Tensor


def scorer(parts: Parts, activation: str) -> Block | None:
    """A row's scores, if the file has a classifier: a dense layer and a norm, where present, then a product."""
    weights = parts.weights
    kind = parts.settings.choice("classifier.activation", ACTIVATIONS, activation)
    if "cls.output.weight" not in weights:
        return None
    dense = projection(weights, "cls", parts.width, parts.width, exact=True) if "cls.weight" in weights else None
    norm = layer_norm(parts, "cls.norm") if "cls.norm.weight" in weights else None
    output = projection(weights, "cls.output", parts.width, None, exact=True)

    def score(x: Node) -> Node:
        x = Activate(kind, dense(x)) if dense else x
        return output(norm(x) if norm else x)

    return score


def mean_of_sequence(parts: Parts) -> Block:
    """Give every row its sequence's mean. That is attention with equal scores, so it needs no op of its own."""
    return lambda x: Attend(x * 0.0, Remember(x, x, state(parts, 0)), 1.0)


def encoder(
    parts: Parts, activation: str, gate: Literal["own"] | None, rope: Block | None, positions: Tensor | None
) -> Network:
    layers = [
        Layer(
            post_norm(attention(parts, i, rope=rope), layer_norm(parts, f"blk.{i}.attn_output_norm")),
            post_norm(feed_forward(parts, i, activation, gate), layer_norm(parts, f"blk.{i}.layer_output_norm")),
        )
        for i in range(parts.layers)
    ]
    types = "token_types.weight"
    return Network(
        layers,
        positions=positions,
        tags=parts.weights.matrix(types, None, parts.width, exact=True) if types in parts.weights else None,
        input_norm=layer_norm(parts, "token_embd_norm"),
        scorer=scorer(parts, "tanh"),
    )
