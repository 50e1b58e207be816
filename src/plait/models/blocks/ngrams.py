"""Hashed n-gram embeddings, which one layer adds to each stream as far as the stream agrees with them."""

import numpy as np

from plait.graph.columns import Affine
from plait.graph.ngrams import MAX_TOKEN, Ngrams, Tokens
from plait.graph.ops import Activate, Linear, Node
from plait.graph.recurrent import Convolve
from plait.graph.streams import Mix
from plait.models.blocks.gated_streams import stream_norm
from plait.models.blocks.linear import projection
from plait.models.blocks.streams import stream_count
from plait.models.family import Block, Parts
from plait.quant.tensor import Tensor

TABLE = "per_layer_token_embd"
_MAX_LENGTH, _MAX_HEADS, _MAX_TAPS = 8, 64, 8


def _embeddings(parts: Parts, layer: int, length: int) -> Node:
    settings, weights = parts.settings, parts.weights
    heads = (length - 1) * settings.integer("ple.heads_per_ngram", high=_MAX_HEADS)
    end = settings.integer("ple.eos_token_id", low=0, high=MAX_TOKEN)
    stand_in = settings.integer("ple.image_token_id", end, low=0, high=MAX_TOKEN)
    table = weights.matrix(f"{TABLE}.weight", None, settings.integer("embedding_length_per_layer_input"))
    counts = {"layer_multipliers": length, "head_vocab_sizes": heads, "head_offsets": heads}
    multipliers, sizes, offsets = (tuple(settings.items(f"ple.{key}", int, count=n)) for key, n in counts.items())
    # A convolution with one tap for each column delays it exactly. Its state starts as zeros, which must mean `end`.
    delays, before, after = (Tensor.of("delays", x) for x in (np.eye(length)[::-1], np.full(1, -end), np.full(1, end)))
    recent = Affine(Convolve(layer, Affine(Tokens(length, stand_in), bias=before), delays, "tokens"), bias=after)
    scale = weights.optional_vector(f"{TABLE}.scale", 1)
    return Ngrams(recent, table, multipliers, sizes, offsets, end) * (float(scale.floats()[0]) if scale else 1.0)


def _dilated(parts: Parts, name: str, width: int, spacing: int) -> Tensor:
    """A filter whose taps are `spacing` rows apart, with zeros between them."""
    taps = parts.settings.integer("ple.conv_kernel", low=2, high=_MAX_TAPS)
    stored = parts.weights.array(name, width, taps)
    spread = np.zeros((width, (taps - 1) * spacing + 1))
    spread[:, ::spacing] = stored.floats()
    return Tensor.of(name, spread)


def ngram_embeddings(parts: Parts, layer: int) -> Block:
    name, count = f"blk.{layer}.ple", stream_count(parts)
    length = parts.settings.integer("ple.ngram_size", low=2, high=_MAX_LENGTH)
    rows = _embeddings(parts, layer, length)
    key = projection(parts.weights, f"{name}_key", rows.width, count * parts.width)
    value = projection(parts.weights, f"{name}_value", rows.width, parts.width)
    key_norm, query_norm, norm = (stream_norm(parts, f"{name}_norm_{part}") for part in ("key", "query", "conv"))
    weight = _dilated(parts, f"{name}_conv1d.weight", count * parts.width, length)
    sums = Tensor.of(f"{name}_sums", np.eye(count).repeat(parts.width, axis=1))

    def add(x: Node) -> Node:
        agreement = Linear(query_norm(x) * key_norm(key(rows)), sums) * parts.width**-0.5
        gated = Mix(value(rows), Activate("sigmoid", Activate("signed_root", agreement)), 1)
        return x + (gated + Activate("silu", Convolve(layer, norm(gated), weight, "n-grams")))

    return add
