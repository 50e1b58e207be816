"""Gemma 4. Small models add an embedding to each layer and share keys and values; a large one has experts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from plait.graph.columns import Columns
from plait.graph.ops import Lookup, Node, Norm, require
from plait.models import keys
from plait.models.blocks.attention import attention, layer_heads, windows
from plait.models.blocks.ffn import activator, feed_forward
from plait.models.blocks.gemma import ACTIVATION, gemma_layer, gemma_network
from plait.models.blocks.linear import projection
from plait.models.blocks.moe import experts, router
from plait.models.blocks.norm import rms_norm
from plait.models.blocks.rope import local_rope, rope
from plait.models.family import Block, Family, Layer, Network, Parts
from plait.models.hf.gemma4 import SOURCES


def _layer_inputs(parts: Parts, width: int) -> Callable[[Node], Sequence[Node]]:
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


def _take_input(parts: Parts, layer: int, width: int) -> Callable[[Node, Node], Node]:
    name, activate = f"blk.{layer}", activator(parts, ACTIVATION)
    gate = projection(parts.weights, f"{name}.inp_gate", parts.width, width)
    back, norm = projection(parts.weights, f"{name}.proj", width, parts.width), rms_norm(parts, f"{name}.post_norm")
    return lambda x, given: x + norm(back(activate(gate(x), given)))


def _with_experts(parts: Parts, layer: int, dense: Block) -> Block:
    """The dense FFN and the experts run side by side, each between norms of its own."""
    name, weights, settings = f"blk.{layer}", parts.weights, parts.settings
    norms = ("ffn_norm", "post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2")
    before, after, before_experts, after_experts = (rms_norm(parts, f"{name}.{norm}") for norm in norms)
    scale = weights.vector(f"{name}.ffn_gate_inp.scale", parts.width)
    scales = weights.optional_vector(f"{name}.ffn_down_exps.scale", settings.integer("expert_count"))
    route, routed = router(parts, layer, scales=scales), experts(parts, layer, ACTIVATION)
    eps = settings.number("attention.layer_norm_rms_epsilon")

    def feed(x: Node) -> Node:
        chosen = route(Norm(x, scale, eps) * parts.width**-0.5)
        return after(dense(before(x))) + after_experts(routed(before_experts(x), chosen))

    return feed


def gemma4_layer(parts: Parts, layer: int, mix: Block, input_width: int = 0) -> Layer:
    dense, sparse = feed_forward(parts, layer, ACTIVATION), parts.settings.integer("expert_count", 0, low=0) > 0
    feed = _with_experts(parts, layer, dense) if sparse else dense
    built = gemma_layer(parts, layer, mix, feed, feed_norm=not sparse)
    stored = parts.weights.optional_vector(f"blk.{layer}.layer_output_scale.weight", 1)
    scale = float(stored.floats()[0]) if stored else 1.0
    if input_width:
        take = _take_input(parts, layer, input_width)
        return built._replace(finish=lambda x, given: take(x, given) * scale)
    unscaled = built.feed
    assert unscaled
    return built._replace(feed=lambda x: unscaled(x) * scale)


def build(parts: Parts) -> Network:
    settings, weights, reaches = parts.settings, parts.weights, windows(parts, period=6)
    input_width = settings.integer("embedding_length_per_layer_input", 0, low=0)
    # llama.cpp's files do not say, but the models with per-layer embeddings are the ones that stay causal.
    bidirectional = settings.flag(keys.BIDIRECTIONAL_SPANS, not input_width)
    owners = parts.layers - settings.integer("attention.shared_kv_layers", 0, low=0, high=parts.layers - 1)
    last_owner = {window: i for i, window in enumerate(reaches[:owners])}
    require(set(reaches) == set(last_owner), "layers share keys and values that no earlier layer of their kind has")
    far, near = rope(parts), local_rope(parts, layer_heads(parts, 0, window=1).key_width)

    def mix(i: int, window: int | None) -> Block:
        return attention(
            parts,
            i,
            rope=near if window else far,
            window=window,
            scale=1.0,
            qk_norm=True,
            value_norm=True,
            keys_as_values=not window and not any(f"blk.{i}.attn_{part}.weight" in weights for part in ("v", "qkv")),
            shares=last_owner[window] if i >= owners else None,
            causal=parts.causal and not (window and bidirectional),
        )

    layers = [gemma4_layer(parts, i, mix(i, window), input_width) for i, window in enumerate(reaches)]
    return replace(
        gemma_network(parts, layers),
        side=_layer_inputs(parts, input_width) if input_width else None,
        idle=[f"blk.{i}.attn_{part}." for i in range(owners, parts.layers) for part in ("k", "v", "k_norm")],
    )


GEMMA4 = Family("gemma4", build, SOURCES, notes="The text side; with per-layer embeddings or experts too")
