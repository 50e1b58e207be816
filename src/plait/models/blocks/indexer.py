"""Indexers, which choose the rows that sparse attention reads."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from plait.graph.graph import upstream
from plait.graph.ops import Node, Norm, Remember
from plait.graph.sparse import AttendChosen, Choose, index_keys
from plait.models.blocks.linear import projection
from plait.models.blocks.rope import Rope
from plait.models.family import MAX_HEAD_WIDTH, Block, Parts

HEADS, KEY_WIDTH, TOP_K, TYPES = (f"attention.indexer.{key}" for key in ("head_count", "key_length", "top_k", "types"))
# A row's choices are a list of this many floats, whatever the context.
MOST_CHOICES = 1 << 16
# Of the keys' norm, whatever the model's other norms have.
_EPS = 1e-6


class Selection(NamedTuple):
    """The fields of the same names in `AttendChosen`."""

    chosen: Node | None
    span: int = 1
    tail: bool = False


# Given attention's input, and the latent of its queries.
Chooser = Callable[[Node, Node], Selection]


def indexer(
    parts: Parts,
    layer: int,
    rope: Rope | None,
    *,
    span: int = 1,
    tail: bool = False,
    pool: Callable[[Node, Node], Node] | None = None,
) -> Chooser:
    """DeepSeek's. To score groups of `span` rows, `pool` makes a group's key from the input and the rows' keys."""
    settings, weights, name = parts.settings, parts.weights, f"blk.{layer}.indexer"
    heads, width = settings.integer(HEADS), settings.integer(KEY_WIDTH, high=MAX_HEAD_WIDTH)
    count, memory = settings.integer(TOP_K, low=span, high=MOST_CHOICES) // span, index_keys(layer, width, span)
    rank = settings.integer("attention.q_lora_rank")
    query = projection(weights, f"{name}.attn_q_b", rank, heads * width)
    key = projection(weights, f"{name}.attn_k", parts.width, width)
    # The publishers also scale scores, which changes no choice.
    weigh = projection(weights, f"{name}.proj", parts.width, heads, exact=True)
    gain, bias = (weights.vector(f"{name}.k_norm.{part}", width) for part in ("weight", "bias"))
    rotate: Block = replace(rope, head_width=width) if rope else lambda x: x

    def choose(x: Node, latent: Node) -> Selection:
        keys = rotate(Norm(key(x), gain, _EPS, bias, center=True))
        remembered = Remember(pool(x, keys) if pool else keys, None, memory)
        return Selection(Choose(rotate(query(latent)), weigh(x), remembered, count, ahead=span > 1), span, tail)

    return choose


def inherited(owner: int) -> Chooser:
    """The choices of an earlier layer."""

    def choose(x: Node, latent: Node) -> Selection:
        readers = (node for node in upstream(x) if isinstance(node, AttendChosen))
        reader = next(node for node in readers if node.memories[0].state.layer == owner)
        return Selection(reader.chosen, reader.span, reader.tail)

    return choose
