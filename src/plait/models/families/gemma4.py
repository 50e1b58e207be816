"""Gemma 4. Small models add an embedding to each layer and share keys and values; a large one has experts."""

from dataclasses import replace

from plait.graph.ops import Node, Norm
from plait.models import keys
from plait.models.blocks.attention import attention, layer_heads, windows
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.gemma import ACTIVATION, gemma_layer, gemma_network, input_term, key_owners, layer_inputs
from plait.models.blocks.moe import experts, router
from plait.models.blocks.norm import rms_norm
from plait.models.blocks.rope import local_rope, rope
from plait.models.family import Block, Family, Layer, Network, Parts
from plait.models.hf.gemma4 import SOURCES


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
        term = input_term(parts, layer, input_width)
        return built._replace(finish=lambda x, given: (x + term(x, given)) * scale)
    unscaled = built.feed
    assert unscaled
    return built._replace(feed=lambda x: unscaled(x) * scale)


def build(parts: Parts) -> Network:
    settings, weights, reaches = parts.settings, parts.weights, windows(parts, period=6)
    input_width = settings.integer("embedding_length_per_layer_input", 0, low=0)
    # llama.cpp's files do not say, but the models with per-layer embeddings are the ones that stay causal.
    bidirectional = settings.flag(keys.BIDIRECTIONAL_SPANS, not input_width)
    owners = key_owners(reaches, settings.integer("attention.shared_kv_layers", 0, low=0, high=parts.layers - 1))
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
            shares=owners.get(i),
            causal=parts.causal and not (window and bidirectional),
        )

    layers = [gemma4_layer(parts, i, mix(i, window), input_width) for i, window in enumerate(reaches)]
    return replace(
        gemma_network(parts, layers),
        side=layer_inputs(parts, input_width) if input_width else None,
        idle=[f"blk.{i}.attn_{part}." for i in owners for part in ("k", "v", "k_norm")],
    )


GEMMA4 = Family(
    "gemma4", build, SOURCES, notes="With per-layer embeddings or experts too, and [vision](images.md#gemma-4)"
)
