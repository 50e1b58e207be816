"""Latent attention (MLA), in which every head's keys and values are products of one short vector.

Those products are never formed. Each head's key matrix is applied to its queries instead, and its value matrix to its
result, so all heads attend to one remembered head: the latent, followed by a rotated key that they share.
"""

from dataclasses import replace
from typing import NamedTuple

from plait.adapter import Floats, LowRank
from plait.formats.settings import Settings
from plait.graph.columns import Columns, Gate, Join
from plait.graph.experts import ExpertLinear
from plait.graph.ops import Activate, Attend, Node, Remember, require
from plait.graph.sparse import AttendChosen
from plait.graph.state import Paged
from plait.models.blocks.indexer import Chooser
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import rms_norm
from plait.models.blocks.rope import Rope
from plait.models.family import MAX_HEAD_WIDTH, Block, Parts
from plait.models.rows import cut, derived, transposed, unpacked
from plait.quant.tensor import Tensor

# plait's own key, for a model whose latents are not normalised with the epsilon of its other norms.
LATENT_EPS = "attention.latent_norm_epsilon"


class Widths(NamedTuple):
    """The latent's, and a head's: the plain and the rotated part of its keys, and its values."""

    latent: int
    plain: int
    rotated: int
    value: int


def split_heads(both: Tensor, heads: int, widths: Widths) -> tuple[Tensor, Tensor]:
    """Each head's transposed key matrix and its value matrix, from the one matrix that expands a latent."""
    height = widths.plain + widths.value
    wanted = (heads * height, widths.latent)
    require(both.shape == wanted, f"{both.name} is {list(both.shape)}, not {list(wanted)}")
    stack = replace(both, shape=(heads, height, widths.latent))
    # Quantized blocks run along rows, so they could only be transposed by rounding again. Floats lose nothing.
    keys, values = transposed(unpacked(cut(stack, 0, widths.plain))), cut(stack, widths.plain, widths.value)

    def by_head(pair: LowRank) -> Floats:
        return pair.b.reshape(heads, height, pair.rank)

    def for_keys(pair: LowRank) -> LowRank:
        return LowRank(by_head(pair)[:, : widths.plain].swapaxes(1, 2), pair.a.T, pair.gain)

    def for_values(pair: LowRank) -> LowRank:
        return replace(pair, b=by_head(pair)[:, widths.plain :])

    return derived(keys, both, "[keys]", for_keys), derived(values, both, "[values]", for_values)


def _widths(parts: Parts, layer: int, rotated: int) -> Widths:
    """Newer files give the remembered head's sizes under the usual keys, and the others' under keys of their own."""
    settings, key = parts.settings, "attention.key_length_mla"
    latent, newer = settings.integer("attention.kv_lora_rank", high=MAX_HEAD_WIDTH), key in settings
    whole = settings.integer(key, parts.key_width, high=MAX_HEAD_WIDTH)
    value = settings.integer("attention.value_length_mla", parts.value_width, high=MAX_HEAD_WIDTH)
    count = "attention.head_count_kv"
    Settings({count: parts.per_layer(count, 1)[layer]}, settings.label).expect(count, 1, parts.heads)
    require(rotated < whole, f"all {whole} columns of a head are rotated")
    # Converters differ in what they give as the values' width.
    fits = parts.key_width == latent + rotated
    require(fits or not newer, f"a latent of {latent} does not give keys of {parts.key_width}")
    return Widths(latent, whole - rotated, rotated, value)


def _head_matrices(parts: Parts, name: str, widths: Widths) -> tuple[Tensor, Tensor]:
    weights, heads = parts.weights, parts.heads
    if "attention.key_length_mla" not in parts.settings:
        both = weights.matrix(f"{name}_kv_b.weight", heads * (widths.plain + widths.value), widths.latent)
        return split_heads(both, heads, widths)
    return (
        weights.stack(f"{name}_k_b.weight", heads, widths.latent, widths.plain),
        weights.stack(f"{name}_v_b.weight", heads, widths.value, widths.latent),
    )


def _latent_norm(parts: Parts, name: str, width: int) -> Block:
    return rms_norm(parts, name, width, key=LATENT_EPS)


def _queries(parts: Parts, name: str, width: int) -> tuple[Block, Block]:
    """To the queries' own latent, which the smaller models lack, and on from there."""
    weights, rank = parts.weights, parts.settings.integer("attention.q_lora_rank", 0, low=0)
    if not rank:
        return lambda x: x, projection(weights, f"{name}_q", parts.width, width)
    down, up = projection(weights, f"{name}_q_a", parts.width, rank), projection(weights, f"{name}_q_b", rank, width)
    norm = _latent_norm(parts, f"{name}_q_a_norm", rank)
    return lambda x: norm(down(x)), up


def latent_attention(
    parts: Parts,
    layer: int,
    rope: Rope | None,
    gain: float = 1.0,
    *,
    choose: Chooser | None = None,
    head_gates: bool = False,
) -> Block:
    """Scores are multiplied by `gain`, over the root of a head's key width. With `choose`, attention is sparse.

    `head_gates` is as for `attention`.
    """
    name, heads, widths = f"blk.{layer}.attn", parts.heads, _widths(parts, layer, rope.angles.width if rope else 0)
    latent, plain, rotated, value = widths
    shorten, query = _queries(parts, name, heads * (plain + rotated))
    compress = projection(parts.weights, f"{name}_kv_a_mqa", parts.width, latent + rotated)
    norm = _latent_norm(parts, f"{name}_kv_a_norm", latent)
    key_matrices, value_matrices = _head_matrices(parts, name, widths)
    output = projection(parts.weights, f"{name}_output", heads * value, parts.width)
    gates = projection(parts.weights, f"{name}_gate", parts.width, heads) if head_gates else None
    memory = Paged(layer, 1, latent + rotated, latent, latent=True, sparse=choose is not None)
    scale = gain * (plain + rotated) ** -0.5

    def queries_and_keys(queries: Node, compressed: Node) -> tuple[Node, Node]:
        if not rope:
            return ExpertLinear(queries, key_matrices, None), norm(compressed)
        rotate = replace(rope, head_width=rotated)
        keys = Join(norm(Columns(compressed, 0, latent)), rotate(Columns(compressed, latent, rotated)))
        absorbed = ExpertLinear(Columns(queries, 0, plain, heads), key_matrices, None)
        return Join(absorbed, rotate(Columns(queries, plain, rotated, heads)), heads), keys

    def attend(x: Node) -> Node:
        short = shorten(x)
        queries, keys = queries_and_keys(query(short), compress(x))
        remembered = Remember(keys, None, memory)
        if choose:
            chosen, span, tail = choose(x, short)
            mixed: Node = AttendChosen(queries, remembered, chosen, scale, span, tail)
        else:
            mixed = Attend(queries, remembered, scale)
        result = ExpertLinear(mixed, value_matrices, None)
        return output(Gate(result, Activate("sigmoid", gates(x))) if gates else result)

    return attend
