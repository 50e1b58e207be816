"""DeepSeek V4: hyper-connections, compressed attention, and first layers whose experts go by the token."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace

import numpy as np

from plait.errors import FileError
from plait.graph.choices import EMBEDDING, Marks
from plait.graph.experts import Route
from plait.graph.ops import Crop, Lookup, Node
from plait.models.blocks.compressed import compressed_attention
from plait.models.blocks.ffn import clamped_swiglu
from plait.models.blocks.moe import experts, router, shared_experts
from plait.models.blocks.norm import rms_norm
from plait.models.blocks.streams import hyper_head, hyper_layer, stream_count
from plait.models.family import Block, Family, Layer, Mtp, Network, Parts
from plait.models.hf.deepseek4 import SHARES, SOURCES
from plait.models.rows import whole_numbers
from plait.models.weights import Weights
from plait.quant.tensor import Tensor


def _listed(parts: Parts, layer: int) -> Node:
    """Each token's experts."""
    settings, vocabulary = parts.settings, parts.weights.matrix("token_embd.weight", None, parts.width).rows
    shape = vocabulary, settings.integer("expert_used_count")
    table = parts.weights.integers(f"blk.{layer}.ffn_gate_tid2eid.weight", *shape)
    numbers = whole_numbers(table)
    if numbers.min() < 0 or numbers.max() >= settings.integer("expert_count"):
        raise FileError(f"tensor {table.name} names an expert that does not exist")
    return Lookup(Tensor.of(table.name, numbers.astype(np.float32)), "token_or_first")


def _router(parts: Parts, layer: int, media: Node) -> Callable[[Node], Route]:
    by_score = router(parts, layer, score="root_softplus")
    listed = _listed(parts, layer) if layer < parts.settings.integer("hash_layer_count", low=0) else None
    bias = parts.weights.optional_vector(f"blk.{layer}.exp_probs_b_vl.bias", parts.settings.integer("expert_count"))
    if not (listed or bias):
        return by_score

    def route(x: Node) -> Route:
        own_media, own_listed = (Crop(node) if node and x.cropped else node for node in (media, listed))
        return replace(by_score(x), listed=own_listed, media=own_media, media_bias=bias)

    return route


def _feed(parts: Parts, layer: int, media: Node) -> Block:
    route = _router(parts, layer, media)
    routed = experts(parts, layer, clamped_swiglu(parts, layer, routed=True, early=True))
    one_limit = "swiglu_clamp_shexp" not in parts.settings
    shared = shared_experts(parts, layer, clamped_swiglu(parts, layer, routed=one_limit, early=True))
    return lambda x: routed(x, route(x)) + shared(x) if shared else routed(x, route(x))


def _layers(parts: Parts) -> Callable[[int], Layer]:
    attention, media = compressed_attention(parts), Marks(((EMBEDDING,),))
    return lambda i: hyper_layer(parts, i, attention(i), _feed(parts, i, media))


def _head_shares(parts: Parts, number: int) -> dict[str, Tensor]:
    """What an MTP head has in place of the `output_hc` tensors, if it is in a file beside the trunk's."""
    found = {}
    for part in SHARES:
        if (key := f"blk.{number}.nextn.output_hc_{part}") in parts.settings:
            values, count = np.array(parts.settings.items(key, float)), stream_count(parts)
            if len(values) != (size := {"fn": count * count * parts.width, "base": count, "scale": 1}[part]):
                parts.settings.malformed(key, f"a list of {size} numbers", values.tolist())
            found[f"output_hc_{part}.weight"] = Tensor.of(key, values.reshape(count, -1) if part == "fn" else values)
    return found


def build(parts: Parts) -> Network:
    streams, layer = stream_count(parts), _layers(parts)
    parts.settings.expect("embedding_length_out", streams * parts.width)
    for number in range(parts.layers, parts.blocks):
        _head_shares(parts, number)
    gather, norm = hyper_head(parts, "output_hc"), rms_norm(parts, "output_norm")
    layers = [layer(i) for i in range(parts.layers)]
    return Network(layers, streams=streams, output_norm=lambda x: norm(gather(x)), hidden_before_norm=True)


def _conclude(parts: Parts, number: int) -> Block:
    own_norm, holder = f"blk.{number}.nextn.shared_head_norm", copy(parts)
    if shares := _head_shares(parts, number):
        holder.weights = Weights(shares)
    gather = hyper_head(holder, "output_hc")
    norm = rms_norm(parts, own_norm if f"{own_norm}.weight" in parts.weights else "output_norm")
    return lambda x: norm(gather(x))


DEEPSEEK4 = Family(
    "deepseek4",
    build,
    SOURCES,
    mtp=Mtp(_layers, conclude=_conclude, outside=("output_hc_", "output_norm.")),
    notes="[DeepSeek V4](deepseek4.md), text only",
)
