"""Routing, and products whose weights are chosen by row.

A *pair* is one slot of one row. Pairs are sorted by expert and cut into bands, so that an expert's weights are read
once for all its rows. The *roster* that records this is int32: for each pair, its band's first place, the band's size
and its own place; then for each place, its pair; then for each band, its expert, first place and size.
"""

import math
from dataclasses import dataclass

from plait.backends.cpu.kernel import Bytes, Float, Floats, Int, Ints, Kernel, Row, Tally, Words
from plait.backends.cpu.kernels import matmul, numerics
from plait.backends.cpu.kernels.panels import format_of
from plait.backends.cpu.kernels.rows import copy, padded
from plait.backends.cpu.simd import Index, Pointer, Value, f32, i32, i64
from plait.quant.layouts import Layout

ROSTER_BYTES = 7 * 4


@dataclass(frozen=True)
class Routing:
    """The fixed settings of a `Route`."""

    experts: int
    slots: int
    score: str
    normalize: bool
    groups: int
    groups_kept: int
    group_best: int
    listed: bool
    media: bool


def _take_best(k: Kernel, ranks: Pointer, count: int) -> tuple[Value, Value]:
    """Strike out the first of the highest ranks, and return its index and value. NaNs cannot put it out of range."""
    top, index = k.variable(k.constant(-math.inf, f32)), k.variable(k.constant(count - 1, i32))
    for start, lanes in k.chunks(count):
        top.set(ranks.load(start, lanes).reduce(Value.max).max(top))
    for start, lanes in k.chunks(count):
        numbers = k.lane_numbers(lanes) + (start.to(i32) if isinstance(start, Value) else start)
        index.set(ranks.load(start, lanes).equals(top).select(numbers, count).reduce(Value.min).min(index))
    ranks[index] = -math.inf
    return index.to(i64), top


def _score(k: Kernel, logits: Pointer, scores: Pointer, routing: Routing) -> None:
    if routing.score != "softmax":
        for start, lanes in k.chunks(routing.experts):
            x = logits.load(start, lanes)
            scores[start] = (
                numerics.sigmoid(k, x) if routing.score == "sigmoid" else numerics.softplus(k, x).math("sqrt")
            )
        return
    copy(k, logits, scores, routing.experts)
    top, total = _take_best(k, scores, routing.experts)[1], k.zeros(1)
    for start, lanes in k.chunks(routing.experts):
        scores[start] = powers = numerics.exp(k, logits.load(start, lanes) - top)
        total += powers.sum()
    for start, lanes in k.chunks(routing.experts):
        scores[start] = scores.load(start, lanes) / total


def _drop_groups(k: Kernel, ranks: Pointer, spare: Pointer, routing: Routing) -> None:
    size = routing.experts // routing.groups
    worths, members = spare, spare + routing.groups
    for group in k.range(routing.groups):
        copy(k, ranks + group * size, members, size)
        worths[group] = 0.0
        for _ in k.range(routing.group_best):
            worths[group] += _take_best(k, members, size)[1]
    for _ in k.range(routing.groups_kept):
        _take_best(k, worths, routing.groups)
    for group in k.range(routing.groups):
        with k.when(worths[group] > -math.inf):
            for start, lanes in k.chunks(size):
                ranks[group * size + start] = k.constant(-math.inf, f32, lanes)


def _follow_list(k: Kernel, listed: Pointer, scores: Pointer, ranks: Pointer, routing: Routing) -> None:
    """Rank each expert by the times that it is listed, and multiply its score by that."""
    for start, lanes in k.chunks(routing.experts):
        numbers, times = (k.lane_numbers(lanes) + (k.constant(0) + start).to(i32)).to(f32), k.zeros(lanes)
        for slot in k.range(routing.slots):
            times += numbers.equals(listed[slot]).to(f32)
        ranks[start], scores[start] = times, scores.load(start, lanes) * times


def route(
    k: Kernel, logits: Row, listed: Row, media: Row, biases: Floats, scales: Floats, scale: Float, scratch: Row,
    out: Row, *, routing: Routing,
) -> None:  # fmt: skip
    """`biases` are the usual one, then that for media. `scratch` holds four floats for each expert."""
    kind = media[0].differs(0).to(i64) if routing.media else k.constant(0)
    bias = biases + kind * routing.experts
    scores, ranks = scratch, scratch + routing.experts
    _score(k, logits, scores, routing)
    for start, lanes in k.chunks(routing.experts):
        ranks[start] = scores.load(start, lanes) + bias.load(start, lanes)
    if routing.listed:
        with k.when(kind.equals(0)):
            _follow_list(k, listed, scores, ranks, routing)
    if routing.groups_kept < routing.groups:
        _drop_groups(k, ranks, ranks + routing.experts, routing)
    total = k.variable(k.constant(1e-20 if routing.normalize else 1, f32))
    for slot in k.range(routing.slots):
        expert = _take_best(k, ranks, routing.experts)[0]
        out[slot], out[routing.slots + slot] = scores[expert] * scales[expert], expert.to(f32)
        if routing.normalize:
            total += scores[expert]
    for start, lanes in k.chunks(routing.slots):
        out[start] = out.load(start, lanes) / total * scale


def _expert(choice: Pointer, slot: Value, slots: int, routed: bool) -> Value:
    return choice[slots + slot].to(i64) if routed else slot


def _sections(roster: Pointer, pairs: Value) -> tuple[Pointer, Pointer, Pointer]:
    return roster, roster + 3 * pairs, roster + 4 * pairs


def _fields(table: Pointer, index: Index) -> list[Value]:
    return [table[3 * index + field].to(i64) for field in range(3)]


def sort(
    k: Kernel,
    choices: Floats,
    rows: Int,
    scratch: Row,
    demand: Words,
    tally: Tally,
    roster: Ints,
    *,
    experts: int,
    slots: int,
    routed: bool,
) -> None:
    """Write the roster, and count its bands and each expert's pairs. `scratch` holds three int64 for each expert."""
    placings, occupants, bands = _sections(roster, rows * slots)
    starts, ends, nexts = (scratch.view(i64) + part * experts for part in range(3))

    def expert_of(pair: Value) -> Value:
        return _expert(choices + pair // slots * padded(2 * slots), pair % slots, slots, routed)

    def record(table: Pointer, index: Value, *fields: Value) -> None:
        for offset, field in enumerate(fields):
            table[3 * index + offset] = field.to(i32)

    for expert in k.range(experts):
        ends[expert] = 0
    for pair in k.range(rows * slots):
        ends[expert_of(pair)] += 1
    filled, count = k.variable(0), k.variable(0)
    for expert in k.range(experts):
        starts[expert] = nexts[expert] = filled
        demand[expert] = ends[expert]
        filled += ends[expert]
        ends[expert] = filled
        for first in k.range(starts[expert], filled, matmul.BAND):
            record(bands, count, expert, first, (filled - first).min(matmul.BAND))
            count += 1
    tally[0] = count
    for pair in k.range(rows * slots):
        expert = expert_of(pair)
        place = nexts[expert]
        first = place - (place - starts[expert]) % matmul.BAND
        record(placings, pair, first, (ends[expert] - first).min(matmul.BAND), place)
        occupants[place], nexts[expert] = pair.to(i32), place + 1


def prepare(
    k: Kernel, x: Row, roster: Ints, scratch: Row, out: Bytes, *, layout: Layout, width: int, slots: int, shared: bool
) -> None:
    """Put each of a row's inputs in its band. A `shared` one is prepared once, in `scratch`, and copied."""
    form = format_of(layout, k.isa)
    chunk_bytes, row_bytes = matmul.prepared_bytes(form, 1), matmul.prepared_bytes(form, width)
    if shared:
        matmul.prepare_row(k, form, x, scratch.view(out.type), chunk_bytes, width)
    for slot in k.range(slots):
        first, size, place = _fields(roster, k.item * slots + slot)
        target = out + first * row_bytes + (place - first) * chunk_bytes
        if shared:
            for chunk in k.range(row_bytes // chunk_bytes):
                source = scratch + chunk * (chunk_bytes // 4)
                copy(k, source, (target + chunk * size * chunk_bytes).view(f32), chunk_bytes // 4)
        else:
            matmul.prepare_row(k, form, x + slot * width, target, size * chunk_bytes, width)


def multiply(
    k: Kernel,
    weights: Bytes,
    homes: Ints,
    panels: Int,
    blocks: Int,
    x: Bytes,
    row_bytes: Int,
    roster: Ints,
    rows: Int,
    slots: Int,
    out: Floats,
    stride: Int,
    scratch: Row,
    *,
    layout: Layout,
    blank: bool,
) -> None:
    """One panel of an expert times one band. `out` is [pairs, stride].

    `weights` are matrices of `panels` panels. `homes` says which is each expert's; one with -1 is left out.
    With `blank`, expert 0's results are zeros.
    """
    form, index = format_of(layout, k.isa), k.item % panels
    _, occupants, bands = _sections(roster, rows * slots)
    expert, first, size = _fields(bands, k.item // panels)

    def target(row: Index) -> Pointer:
        return out + occupants[first + row].to(i64) * stride + index * k.isa.panel

    home, band = homes[expert].to(i64), x + first * row_bytes
    if blank:
        with k.when(expert.equals(0)):
            for row in k.range(size):
                target(row)[0] = k.constant(0, f32, k.isa.panel)
        home = expert.differs(0).select(home, -1)
    with k.when(home >= 0):
        matmul.multiply_band(k, form, weights, home * panels + index, blocks, band, size, scratch, target)


def add_bias(k: Kernel, x: Row, choice: Row, bias: Floats, out: Row, *, width: int, slots: int, routed: bool) -> None:
    for slot in k.range(slots):
        own = bias + _expert(choice, slot, slots, routed) * width
        for column, lanes in k.chunks(width):
            out[slot * width + column] = x.load(slot * width + column, lanes) + own.load(column, lanes)


def blend(k: Kernel, x: Row, choice: Row, out: Row, *, width: int, slots: int) -> None:
    for column, lanes in k.chunks(width):
        total = k.zeros(lanes)
        for slot in k.range(slots):
            total.set(k.fma(x.load(slot * width + column, lanes), choice[slot], total))
        out[column] = total


def chosen(k: Kernel, choice: Row, values: Floats, out: Row, *, slots: int) -> None:
    for slot in k.range(slots):
        out[slot] = values[_expert(choice, slot, slots, True)]
