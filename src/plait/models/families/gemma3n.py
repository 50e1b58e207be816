"""Gemma 3n: AltUp's streams, a low-rank path beside attention (Laurel), sparse gates and per-layer embeddings."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from plait.graph.columns import Gate
from plait.graph.ops import Activate, Magnitude, Node, Norm
from plait.models.blocks.altup import AltUp
from plait.models.blocks.attention import attention, windows
from plait.models.blocks.ffn import activator, feed_forward
from plait.models.blocks.gemma import ACTIVATION, gemma_network, input_term, key_owners, layer_inputs
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import rms_norm, sandwich
from plait.models.blocks.rope import local_rope, rope
from plait.models.family import Block, Family, Layer, Network, Parts
from plait.models.hf.gemma3n import CUTOFFS, SHARED, SOURCES, UNREAD
from plait.quant.tensor import Tensor


def _with_laurel(parts: Parts, layer: int, attend: Block) -> Block:
    name = f"blk.{layer}"
    norms = ("attn_norm", "post_attention_norm", "laurel_post_norm")
    before, after, after_laurel = (rms_norm(parts, f"{name}.{norm}") for norm in norms)
    down = projection(parts.weights, f"{name}.laurel_l", parts.width, None)
    up = projection(parts.weights, f"{name}.laurel_r", down.weight.rows, parts.width)

    def mix(x: Node) -> Node:
        normed = before(x)
        return (x + after(attend(normed)) + (normed + after_laurel(up(down(normed))))) * math.sqrt(0.5)

    return mix


def _feed(parts: Parts, layer: int, cutoff: float) -> Block:
    """A gate keeps only its excess over the row's mean plus `cutoff` deviations. With -inf it stays as it is."""
    activate, inner = activator(parts, ACTIVATION), parts.per_layer("feed_forward_length")[layer]

    def sparse(gate: Node, up: Node) -> Node:
        excess = Norm(gate, ones, 1e-20, lowered, center=True)
        return activate(Gate(Activate("relu", excess), Magnitude(gate, center=True)), up)

    # This checks the width against the tensors, before vectors of it are made.
    block = feed_forward(parts, layer, sparse if math.isfinite(cutoff) else ACTIVATION)
    ones, lowered = Tensor.of("ones", np.ones(inner)), Tensor.of("cutoff", np.full(inner, -cutoff))
    return sandwich(rms_norm(parts, f"blk.{layer}.ffn_norm"), block, rms_norm(parts, f"blk.{layer}.post_ffw_norm"))


def _keep_unread(parts: Parts, layers: Iterable[int]) -> list[str]:
    """No op reads these tensors, but llama.cpp refuses a converted file that lacks them."""
    names = [f"blk.{layer}.{part}" for layer in layers for part in UNREAD]
    for name in names:
        if stored := parts.weights.stored.get(name):
            take = parts.weights.kernel if len(stored.shape) > 1 else parts.weights.array
            take(name, *stored.shape)
    return names


def build(parts: Parts) -> Network:
    settings, altup, reaches = parts.settings, AltUp(parts), windows(parts, period=5)
    input_width = settings.integer("embedding_length_per_layer_input", 256)
    # The count may be stored as a float.
    owners = key_owners(reaches, settings.choice(SHARED, {count: count for count in range(parts.layers)}))
    cutoffs = settings.items(CUTOFFS, float, count=parts.layers)
    if not all(cutoff < math.inf for cutoff in cutoffs):
        settings.malformed(CUTOFFS, "a finite number or -inf for each layer", cutoffs)
    far, near = rope(parts), local_rope(parts, parts.key_width)

    def layer(i: int, window: int | None) -> Layer:
        turn = near if window else far
        attend = attention(
            parts, i, rope=turn, window=window, scale=1.0, qk_norm=True, value_norm=True, shares=owners.get(i)
        )
        mix, feed = _with_laurel(parts, i, attend), _feed(parts, i, cutoffs[i])
        return altup.layer(i, mix, feed, input_term(parts, i, input_width))

    norm = rms_norm(parts, "output_norm")
    return replace(
        gemma_network(parts, [layer(i, window) for i, window in enumerate(reaches)], logit_cap=30),
        side=layer_inputs(parts, input_width),
        streams=altup.count,
        spread=altup.spread,
        output_norm=lambda x: norm(altup.merge(x)),
        idle=_keep_unread(parts, owners),
    )


GEMMA3N = Family("gemma3n", build, SOURCES, notes="With [vision](images.md#gemma-3n)")
