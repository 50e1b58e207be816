"""For families that are an ordinary decoder, but whose products depend on the row: they rewrite its graph."""

from collections.abc import Callable, Hashable, Iterable
from functools import cache

from plait.graph.experts import Route
from plait.graph.ops import Crop, Linear, Node
from plait.models.blocks.attention import layer_heads, qkv_projections
from plait.models.blocks.linear import Projection, projection
from plait.models.family import Block, Parts
from plait.models.rows import Derived
from plait.quant.tensor import Tensor

# Gives what to compute in place of a product, from that and the rows' one choice each.
Change = Callable[[Linear, Route], Node]


def products(parts: Parts, layer: int, attention: str = "attn", ffn: str = "ffn") -> dict[str, Projection]:
    """A layer's seven, by their usual names. `attention` and `ffn` are what the tensors' names have in their place."""
    weights, width, heads = parts.weights, parts.width, layer_heads(parts, layer)
    inner, name = parts.per_layer("feed_forward_length")[layer], f"blk.{layer}.{attention}"
    widths = (heads.queries * heads.key_width, heads.keys * heads.key_width, heads.keys * heads.value_width)
    found = dict(zip(("attn_q", "attn_k", "attn_v"), qkv_projections(parts, name, width, widths, 3), strict=True))
    found["attn_output"] = projection(weights, f"{name}_output", heads.queries * heads.value_width, width)
    for part, sizes in (("gate", (width, inner)), ("up", (width, inner)), ("down", (inner, width))):
        found[f"ffn_{part}"] = projection(weights, f"blk.{layer}.{ffn}_{part}", *sizes)
    return found


def _identity(matrix: Tensor) -> Hashable:
    """Cutting a fused matrix twice gives two objects."""
    return (matrix.source, matrix.part) if isinstance(matrix, Derived) else matrix


def by_row(scores: Node, changes: Iterable[tuple[Tensor, Change]]) -> Block:
    """A `Network.rewrite`, which changes the products of these matrices. A row chooses its highest of `scores`."""
    known = {_identity(matrix): change for matrix, change in changes}
    route = cache(lambda cropped: Route(Crop(scores) if cropped else scores, 1))

    def rewrite(node: Node) -> Node:
        if isinstance(node, Linear) and (change := known.get(_identity(node.weight))):
            return change(node, route(node.cropped))
        return node

    return rewrite
