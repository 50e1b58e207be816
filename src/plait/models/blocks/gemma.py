"""What the Gemmas share: a norm on both sides of each block, and token rows scaled by the root of the width."""

from collections.abc import Callable, Sequence

from plait.graph.columns import Columns
from plait.graph.ops import Lookup, Node, require
from plait.models.blocks.ffn import activator
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import rms_norm, sandwich
from plait.models.family import Block, Layer, Network, Parts

ACTIVATION = "gelu_pytorch_tanh"


def gemma_layer(parts: Parts, layer: int, mix: Block, feed: Block, *, feed_norm: bool = True) -> Layer:
    """Without `feed_norm`, `feed` normalises its own input."""
    name = f"blk.{layer}"
    before = rms_norm(parts, f"{name}.ffn_norm") if feed_norm else None
    return Layer(
        sandwich(rms_norm(parts, f"{name}.attn_norm"), mix, rms_norm(parts, f"{name}.post_attention_norm")),
        sandwich(before, feed, rms_norm(parts, f"{name}.post_ffw_norm")),
    )


def gemma_network(parts: Parts, layers: Sequence[Layer], logit_cap: float = 0.0) -> Network:
    """`logit_cap` is for files that give none."""
    return Network(
        layers,
        token_scale=parts.width**0.5,
        output_norm=rms_norm(parts, "output_norm"),
        logit_cap=parts.settings.number("final_logit_softcapping", logit_cap),
    )


def layer_inputs(parts: Parts, width: int) -> Callable[[Node], Sequence[Node]]:
    """For each layer, `width` columns that are half looked up and half computed from the input."""
    weights, whole = parts.weights, parts.layers * width
    tokens = weights.matrix("token_embd.weight", None, parts.width).rows
    table = weights.matrix("per_layer_token_embd.weight", tokens, whole)
    project = projection(weights, "per_layer_model_proj", parts.width, whole)
    norm = rms_norm(parts, "per_layer_proj_norm", width)

    def inputs(x: Node) -> list[Node]:
        both = (norm(project(x) * parts.width**-0.5) + Lookup(table, "token_or_first", width**0.5)) * 0.5**0.5
        return [Columns(both, first, width) for first in range(0, whole, width)]

    return inputs


def input_term(parts: Parts, layer: int, width: int) -> Callable[[Node, Node], Node]:
    """What a layer makes of its share of `layer_inputs`, gated by a row."""
    name, activate = f"blk.{layer}", activator(parts, ACTIVATION)
    gate = projection(parts.weights, f"{name}.inp_gate", parts.width, width)
    back, norm = projection(parts.weights, f"{name}.proj", width, parts.width), rms_norm(parts, f"{name}.post_norm")
    return lambda x, given: norm(back(activate(gate(x), given)))


def key_owners(reaches: Sequence[int | None], shared: int) -> dict[int, int]:
    """For each of the last `shared` layers, the one whose keys and values it reads: the last other with its window."""
    first = len(reaches) - shared
    last = {window: layer for layer, window in enumerate(reaches[:first])}
    require(set(reaches) == set(last), "layers share keys and values that no earlier layer of their kind has")
    return {layer: last[reaches[layer]] for layer in range(first, len(reaches))}
