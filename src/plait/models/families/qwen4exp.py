"""Qwen4-Exp: Qwen3.5's layers over several streams, with sparse attention and hashed n-gram embeddings."""

from collections.abc import Callable
from functools import partial

from plait.graph.ops import Activation
from plait.models.blocks.attention import attention
from plait.models.blocks.gated_streams import gated_connection, gated_head, stream_norm
from plait.models.blocks.moe import mixture
from plait.models.blocks.ngrams import ngram_embeddings
from plait.models.blocks.pooled_index import mean_indexer
from plait.models.blocks.recurrent import delta_net
from plait.models.blocks.rope import rope
from plait.models.blocks.streams import stream_count
from plait.models.families.qwen_hybrid import recurrent_layers
from plait.models.family import Block, Family, Layer, Mtp, Network, Parts
from plait.models.hf.qwen4exp import GATE, SOURCES
from plait.models.hf.recurrent import tile_heads


def _layers(parts: Parts, *, trunk: bool = True) -> Callable[[int], Layer]:
    positions, linear = rope(parts, axes="interleaved"), recurrent_layers(parts)
    ratios = parts.per_layer("attention.compress_ratios", 0)
    gating: Activation = (
        "silu" if parts.settings.choice(GATE, {"sigmoid": False, "silu": True}, "sigmoid") else "sigmoid"
    )

    def mix(i: int) -> Block:
        if trunk and linear[i]:
            return delta_net(parts, i, tiled=True, gating=gating)
        choose = mean_indexer(parts, i, ratios[i], positions) if ratios[i] else None
        return attention(parts, i, rope=positions, qk_norm=True, gated=True, choose=choose)

    return lambda i: Layer(
        gated_connection(parts, f"blk.{i}.hc_attn", mix(i)),
        gated_connection(parts, f"blk.{i}.hc_ffn", mixture(parts, i)),
    )


def build(parts: Parts) -> Network:
    layers = list(map(_layers(parts), range(parts.layers)))
    if listed := parts.settings.items("ple.layers", int, []):
        if len(listed) > 1 or listed[0] not in range(parts.layers):
            parts.settings.malformed("ple.layers", f"one layer below {parts.layers}", listed)
        add, (mix, *_) = ngram_embeddings(parts, listed[0]), layers[listed[0]]
        assert mix
        layers[listed[0]] = layers[listed[0]]._replace(mix=lambda x: mix(add(x)))
    head, streams = gated_head(parts, "output_hc"), stream_count(parts)
    return Network(layers, streams=streams, output_norm=head, hidden_before_norm=True, multi_axis=True)


def _conclude(parts: Parts, number: int) -> Block:
    return gated_head(parts, f"blk.{number}.nextn.hc_head")


QWEN4_EXP = Family(
    "qwen4exp",
    build,
    SOURCES,
    arrange=tile_heads,
    mtp=Mtp(partial(_layers, trunk=False), hnorm=stream_norm, conclude=_conclude),
    notes="[Qwen3.8-Flash-Next](streams.md), with images",
)
