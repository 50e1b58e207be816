"""Indexers that score groups of rows, each by one key that is pooled from theirs.

The rows' own keys wait in pages and not in a recurrent state, so that an MTP head can have such an indexer too.
"""

from dataclasses import replace

from plait.graph.columns import Columns, Join
from plait.graph.ops import Node, Remember, Rotate
from plait.graph.pooling import Pooled
from plait.graph.shelf import shelf, shelve
from plait.graph.sparse import Choose, index_keys
from plait.models.blocks.indexer import HEADS, KEY_WIDTH, MOST_CHOICES, TOP_K, Chooser, Selection, indexer
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import rms_norm
from plait.models.blocks.rope import Rope
from plait.models.family import MAX_HEAD_WIDTH, Parts

GROUP, TAIL = "attention.indexer.kpool", "attention.indexer.kpool_select_tail"


def _members(layer: int, x: Node) -> Remember:
    return shelve(x, replace(shelf(layer, x.width), name="members"))


def gated_indexer(parts: Parts, layer: int) -> Chooser:
    """GLM's. In each column, a group's key is its rows' keys weighted by the softmax of their gates."""
    settings, name = parts.settings, f"blk.{layer}.indexer_compressor"
    span, width = settings.integer(GROUP, low=2), settings.integer(KEY_WIDTH)
    gates = projection(parts.weights, f"{name}_gate", parts.width, width, exact=True)
    offsets = parts.weights.array(f"{name}_ape.weight", span, width)

    def pool(x: Node, keys: Node) -> Node:
        return Pooled(_members(layer, Join(keys, gates(x))), span, "gated", offsets)

    return indexer(parts, layer, None, span=span, tail=settings.flag(TAIL, True), pool=pool)


def mean_indexer(parts: Parts, layer: int, span: int, rope: Rope) -> Chooser:
    """Qwen's. A group's key is the norm of its rows' mean, rotated to its first row's position."""
    settings, weights, name = parts.settings, parts.weights, f"blk.{layer}.indexer"
    heads, width = settings.integer(HEADS), settings.integer(KEY_WIDTH, high=MAX_HEAD_WIDTH)
    count, memory = settings.integer(TOP_K, low=span, high=MOST_CHOICES) // span, index_keys(layer, width, span)
    # Rounding these would change which rows are seen.
    query = projection(weights, f"{name}.q_proj", parts.width, heads * width, exact=True)
    key = projection(weights, f"{name}.k_proj", parts.width, width, exact=True)
    query_norm, key_norm = (rms_norm(parts, f"{name}.{part}_norm", width) for part in "qk")
    rotate = replace(rope, head_width=width)

    def choose(x: Node, _: Node) -> Selection:
        # Positions may jump, or have several axes, so the first row's angles are kept and not worked out.
        members = _members(layer, Join(key(x), rope.angles))
        keys = key_norm(Columns(Pooled(members, span, "mean"), 0, width))
        angles = Columns(Pooled(members, span, "first"), width, rope.angles.width)
        remembered = Remember(Rotate(keys, angles, width, rope.adjacent), None, memory)
        return Selection(Choose(rotate(query_norm(query(x))), None, remembered, count, ahead=span > 1), span, tail=True)

    return choose
