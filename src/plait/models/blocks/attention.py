"""Attention with grouped heads, and all the variations on it that families choose from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from plait.graph.columns import Columns, Gate
from plait.graph.graph import upstream
from plait.graph.ops import Activate, Attend, Node, Recall, Remember, require
from plait.graph.sparse import AttendChosen
from plait.graph.state import Paged
from plait.models.blocks.indexer import Chooser
from plait.models.blocks.linear import Projection, projection, unfused
from plait.models.blocks.norm import plain_norm, rms_norm
from plait.models.family import MAX_HEAD_WIDTH, MAX_LAYERS, Block, Parts


class Heads(NamedTuple):
    queries: int
    keys: int
    key_width: int
    value_width: int


@dataclass(frozen=True)
class Attention:
    """A block. `remember` only stores its input's keys and values."""

    attend: Block
    remember: Callable[[Node], Remember]

    def __call__(self, x: Node) -> Node:
        return self.attend(x)


def layer_heads(parts: Parts, layer: int, window: int | None = None) -> Heads:
    """A file may count heads layer by layer, and give the layers with a window widths of their own."""
    settings, key = parts.settings, "attention.head_count_kv"
    queries, keys = parts.per_layer("attention.head_count")[layer], parts.per_layer(key, parts.heads)[layer]
    if not keys or not queries or queries % keys:
        settings.malformed(key, f"a divisor of {queries}", keys)
    key_width, value_width = parts.key_width, parts.value_width
    if window:
        key_width = settings.integer("attention.key_length_swa", key_width, high=MAX_HEAD_WIDTH)
        value_width = settings.integer("attention.value_length_swa", value_width, high=MAX_HEAD_WIDTH)
    return Heads(queries, keys, key_width, value_width)


def windows(parts: Parts, *, period: int = 0, full_first: bool = False, size: int = 0) -> list[int | None]:
    """Each layer's window. Unless the file says otherwise, all have one of `size` but for one layer in `period`."""
    settings, key = parts.settings, "attention.sliding_window_pattern"
    size = settings.integer("attention.sliding_window", size, low=0)
    if isinstance(settings.get(key, period), list):
        # Blocks that predict further tokens have no window unless the list goes on to them.
        listed = len(settings.get(key))
        sliding = [layer < listed and bool(flag) for layer, flag in enumerate(parts.per_layer(key))]
    else:
        period = settings.integer(key, period, low=0)
        full = 0 if full_first else period - 1
        sliding = [not period or layer % period != full for layer in range(parts.layers)]
    # Without causality, the file's number is the whole width, half of it on each side of the row.
    window = size if parts.causal else size // 2 + 1
    return [window if size and slides else None for slides in sliding]


def state(parts: Parts, layer: int, window: int | None = None) -> Paged:
    """An encoder reads a whole sequence in one step and keeps nothing, so its layers take turns at the same pages."""
    heads = layer_heads(parts, layer, window)
    return Paged(layer if parts.causal else 0, heads.keys, heads.key_width, heads.value_width, window)


def qkv_projections(parts: Parts, name: str, inputs: int, widths: tuple[int, int, int], count: int) -> list[Projection]:
    """The first `count` of queries, keys and values."""
    weights = parts.weights
    if f"{name}_qkv.weight" in weights:
        return unfused(weights, f"{name}_qkv", inputs, widths)[:count]
    named = zip("qkv"[:count], widths, strict=False)
    return [projection(weights, f"{name}_{part}", inputs, width) for part, width in named]


def _remembered(x: Node, memory: Paged) -> Remember:
    """The nearest node before `x` that wrote to `memory`."""
    found = next((node for node in upstream(x) if isinstance(node, Remember) and node.state == memory), None)
    require(bool(found), f"layer {memory.layer} has no keys and values of the shape that a later layer shares")
    assert found
    return found


def attention(
    parts: Parts,
    layer: int,
    *,
    rope: Block | None = None,
    window: int | None = None,
    scale: float | None = None,
    qk_norm: bool = False,
    value_norm: bool = False,
    keys_as_values: bool = False,
    shares: int | Paged | None = None,
    sinks: bool = False,
    gated: bool = False,
    soft_cap: float = 0.0,
    causal: bool = False,
    inputs: int | None = None,
    guest: bool = False,
    skipped: int = 0,
    chunked: bool = False,
    sharpen_after: int = 0,
    temperature: Node | None = None,
    head_gates: bool = False,
    choose: Chooser | None = None,
) -> Attention:
    """`scale` is for files that give none, and is 1 / sqrt(key width) unless given.

    value_norm: each head's values get an RMS norm that has no weights.
    keys_as_values: the key projection gives the values too, before its norm and rotation.
    shares: the earlier layer, or another model's state, whose keys and values this one reads, having none of its own.
    gated: each head's queries are followed by as many gates, whose sigmoids multiply its result.
    causal: rows see no later rows, even in a bidirectional span.
    inputs: the width of the rows that it is given, if that is not the model's.
    guest: the state lies among another model's, so it is numbered past any of those, and keeps every row.
    skipped: how many of a sequence's first rows no row sees.
    chunked: the window does not slide, but starts again at each multiple of its size.
    sharpen_after: past this row, capped scores grow with the logarithm of the row's number.
    temperature: a column that multiplies each row's queries.
    head_gates: a projection of the row gives each head one gate, whose sigmoid multiplies its result.
    choose: an indexer, whose choices stand in for every other rule about which rows are seen.
    """
    name, weights, heads = f"blk.{layer}.attn", parts.weights, layer_heads(parts, layer, window)
    own, size = shares is None, heads.key_width
    widths = (heads.queries * size * (2 if gated else 1), heads.keys * size, heads.keys * heads.value_width)
    count = 1 if not own else 2 if keys_as_values else 3
    query, *key_and_value = qkv_projections(parts, name, inputs or parts.width, widths, count)
    output = projection(weights, f"{name}_output", heads.queries * heads.value_width, parts.width)
    query_norm = rms_norm(parts, f"{name}_q_norm", size) if qk_norm else None
    key_norm = rms_norm(parts, f"{name}_k_norm", size) if qk_norm and own else None
    norm_values = plain_norm(parts, heads.value_width) if value_norm else None
    sink_scores = weights.vector(f"{name}_sinks.weight", heads.queries) if sinks else None
    gates = projection(weights, f"{name}_gate", inputs or parts.width, heads.queries) if head_gates else None
    memory = shares if isinstance(shares, Paged) else state(parts, layer if shares is None else shares, window)
    if choose:
        memory = replace(memory, sparse=True)
    if guest:
        memory = replace(memory, layer=MAX_LAYERS + layer, window=None)
    factor = parts.settings.number("attention.scale", 0) or scale or size**-0.5

    def positioned(x: Node, norm: Block | None) -> Node:
        x = norm(x) if norm else x
        return rope(x) if rope else x

    def remember(x: Node) -> Remember:
        keys = key_and_value[0](x)
        values = keys if keys_as_values else key_and_value[1](x)
        return Remember(positioned(keys, key_norm), norm_values(values) if norm_values else values, memory)

    def attend(x: Node) -> Node:
        projected = query(x)
        queries = positioned(Columns(projected, 0, size, heads.queries) if gated else projected, query_norm)
        queries = Gate(queries, temperature) if temperature else queries
        remembered = remember(x) if own else Recall(memory) if memory is shares else _remembered(x, memory)
        # A decoder's window looks back only, so a row of an image sees all the rest of it.
        sight = (causal, parts.causal, window, skipped, chunked, sharpen_after)
        if choose:
            chosen, span, tail = choose(x, x)
            result: Node = AttendChosen(queries, remembered, chosen, factor, span, tail)
        else:
            result = Attend(queries, remembered, factor, soft_cap, sink_scores, *sight)
        if gated:
            result *= Activate("sigmoid", Columns(projected, size, size, heads.queries))
        return output(Gate(result, Activate("sigmoid", gates(x))) if gates else result)

    return Attention(attend, remember)
