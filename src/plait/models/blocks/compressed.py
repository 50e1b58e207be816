"""DeepSeek 4's attention: one head of keys, which are also the values, for a window of rows and for pooled groups."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from plait.graph.compress import Compress
from plait.graph.experts import ExpertLinear
from plait.graph.ops import Angles, Node, Remember
from plait.graph.sparse import AttendChosen, Choose, index_keys
from plait.graph.state import Paged
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import plain_norm, rms_norm
from plait.models.blocks.rope import Rope, base_frequencies, rope
from plait.models.family import MAX_HEAD_WIDTH, Block, Parts
from plait.models.rows import derived, unpacked

# The rows in a group. Short groups overlap, and an indexer chooses among them. Of long ones a row sees all.
SHORT, LONG = 4, 128


def _ropes(parts: Parts) -> Callable[..., Rope]:
    """RoPE on a head's last columns. Layers that compress have a base of their own, and only they are scaled."""
    for key in ("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"):
        parts.settings.expect(key, 1)
    scaled = rope(parts, base_key="attention.compress_rope_freq_base").angles.frequencies
    plain = base_frequencies(parts.settings.number("rope.freq_base", 10_000, low=1.001), 2 * len(scaled)).tolist()

    @cache
    def turning(compressed: bool, width: int, shift: int = 0, sign: int = 1) -> Rope:
        # A frequency of zero leaves its columns exactly as they are.
        frequencies = (0.0,) * (width // 2 - len(scaled)) + tuple(sign * f for f in (scaled if compressed else plain))
        return Rope(Angles(frequencies, (0,) * len(frequencies), shift=shift), width, adjacent=True)

    return turning


def _compressor(parts: Parts, layer: int, name: str, ratio: int, rotation: Rope) -> Block:
    """At a group's last row, the group's key."""
    prefix, width, overlap = f"blk.{layer}.{name}", rotation.head_width, ratio == SHORT
    wide = (1 + overlap) * width
    values, gates = (projection(parts.weights, f"{prefix}_{part}", parts.width, wide) for part in ("kv", "gate"))
    # llama.cpp's quantizer takes this table for a matrix.
    offsets = unpacked(parts.weights.matrix(f"{prefix}_ape.weight", ratio, wide, exact=True))
    norm = rms_norm(parts, f"{prefix}_norm", width)
    return lambda x: rotation(norm(Compress(layer, values(x), gates(x), offsets, overlap, name)))


def _indexer(parts: Parts, layer: int, rank: int, turning: Callable[..., Rope]) -> Callable[[Node, Node], Node]:
    """From a row and its queries' latent, the groups that it attends to."""
    heads, width, count = _indexer_sizes(parts)
    queries = projection(parts.weights, f"blk.{layer}.indexer.attn_q_b", rank, heads * width)
    weights = projection(parts.weights, f"blk.{layer}.indexer.proj", parts.width, heads, exact=True)
    keys = _compressor(parts, layer, "indexer_compressor", SHORT, turning(True, width, 1 - SHORT))
    rotation, state = turning(True, width), index_keys(layer, width, SHORT)
    return lambda x, latent: Choose(rotation(queries(latent)), weights(x), Remember(keys(x), None, state), count)


def _indexer_sizes(parts: Parts) -> tuple[int, int, int]:
    settings = parts.settings
    width = settings.integer("attention.indexer.key_length", high=MAX_HEAD_WIDTH)
    return settings.integer("attention.indexer.head_count"), width, settings.integer("attention.indexer.top_k")


def _output(parts: Parts, layer: int) -> Block:
    """Each group of heads is narrowed by a matrix of its own. The file keeps those end to end."""
    settings, name = parts.settings, f"blk.{layer}.attn_output"
    groups = settings.integer("attention.output_group_count", high=parts.heads)
    rank, inputs = settings.integer("attention.output_lora_rank"), parts.heads * parts.key_width // groups
    stored = parts.weights.matrix(f"{name}_a.weight", groups * rank, inputs)
    stack = replace(stored, shape=(groups, rank, inputs))
    narrow = derived(stack, stored, "[grouped]", lambda pair: replace(pair, b=pair.b.reshape(groups, rank, -1)))
    widen = projection(parts.weights, f"{name}_b", groups * rank, parts.width)
    return lambda x: widen(ExpertLinear(x, narrow, None))


def _ratios(parts: Parts) -> list[int]:
    """The list may go on, for an MTP head that is not in the file."""
    key = "attention.compress_ratios"
    ratios = parts.settings.items(key, int)
    if len(ratios) < parts.layers or set(ratios) - {0, SHORT, LONG}:
        parts.settings.malformed(key, f"0, {SHORT} or {LONG} for each of {parts.layers} layers", ratios)
    return ratios


def compressed_attention(parts: Parts) -> Callable[[int], Block]:
    """Makes a layer's attention, given its number."""
    settings, weights, width = parts.settings, parts.weights, parts.key_width
    settings.expect("attention.head_count_kv", 1)
    settings.expect("attention.value_length", width)
    rank, window = settings.integer("attention.q_lora_rank"), settings.integer("attention.sliding_window")
    ratios, turning, head_norm = _ratios(parts), _ropes(parts), plain_norm(parts, width)
    # Converters write these even for a model with no indexer.
    _indexer_sizes(parts)

    def layer(i: int) -> Block:
        name, ratio = f"blk.{i}.attn", ratios[i]
        narrow, latent_norm = (
            projection(weights, f"{name}_q_a", parts.width, rank),
            rms_norm(parts, f"{name}_q_a_norm", rank),
        )
        widen = projection(weights, f"{name}_q_b", rank, parts.heads * width)
        keys, key_norm = (
            projection(weights, f"{name}_kv", parts.width, width),
            rms_norm(parts, f"{name}_kv_a_norm", width),
        )
        sinks, output = weights.vector(f"{name}_sinks.weight", parts.heads), _output(parts, i)
        rotation, back = turning(ratio > 0, width), turning(ratio > 0, width, sign=-1)
        rows = Paged(i, 1, width, width, window, latent=True, sparse=True)
        groups = replace(rows, window=None, every=ratio or 1, name="compressed")
        # A group has the position of its first row.
        compress = _compressor(parts, i, "attn_compressor", ratio, turning(True, width, 1 - ratio)) if ratio else None
        choose = _indexer(parts, i, rank, turning) if ratio == SHORT else None

        def attend(x: Node) -> Node:
            latent = latent_norm(narrow(x))
            queries, recent = rotation(head_norm(widen(latent))), Remember(rotation(key_norm(keys(x))), None, rows)
            memory = Remember(compress(x), None, groups) if compress else None
            chosen = choose(x, latent) if choose else None
            # The values were turned as keys. Turning the result back leaves only their distances from this row.
            return output(back(AttendChosen(queries, memory, chosen, width**-0.5, recent=recent, sinks=sinks)))

        return attend

    return layer
