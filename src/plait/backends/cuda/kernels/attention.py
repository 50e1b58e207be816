"""Attention over pages.

A state's `codes` are [slots, all heads' keys, then all heads' values], where slot = page * PAGE + row. They are
float16, or int8 beside `scales`, which hold a float16 for each 32 codes.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from plait.backends.cuda.kernels.common import covering, start_of, take_turn, tanh, write
from plait.backends.cuda.kernels.rows import rotated
from plait.graph import state

PAGE = tl.constexpr(state.PAGE)
# A running maximum starts here, not at minus infinity, so that a row that sees nothing yet makes no NaN.
FLOOR = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(1.4426950408889634)


@dataclass(frozen=True)
class Heads:
    """`count` key heads, each with `group` query heads. A slot has `slot` codes, and values start at `values`."""

    count: int
    group: int
    key_width: int
    value_width: int
    values: int
    slot: int


@triton.jit
def _store(
    codes: tl.tensor, scales: tl.tensor, at: tl.tensor, live: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr
) -> None:
    COVER: tl.constexpr = covering(WIDTH)
    if scales is not None:
        blocks, block = values.reshape(COVER // 32, 32), tl.arange(0, COVER // 32)
        scale = tl.div_rn(tl.max(tl.abs(blocks), 1), 127.0)
        tl.store(scales + at // 32 + block, scale, live & (block < WIDTH // 32))
        scaled = (blocks * tl.where(scale > 0, tl.div_rn(1.0, scale), 0.0)[:, None]).reshape(COVER)
        values = (scaled + tl.where(scaled < 0, -0.5, 0.5)).to(tl.int8)
    within = tl.arange(0, COVER)
    tl.store(codes + at + within, values, live & (within < WIDTH))


@triton.jit
def remember(
    queries: tl.tensor,
    QUERIES: tl.constexpr,
    keys: tl.tensor,
    KEYS: tl.constexpr,
    values: tl.tensor,
    VALUES: tl.constexpr,
    turns: tl.tensor,
    TURNS: tl.constexpr,
    slots: tl.tensor,
    SLOTS: tl.constexpr,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    H: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> None:
    """Rotate and store a row's key head, and leave its rotated queries in `out`. Padding rows have slot -1."""
    row, head = tl.program_id(0), tl.program_id(1)
    slot = tl.load(start_of(slots, SLOTS, row)).to(tl.int64)
    take_turn()
    key, value = tl.arange(0, covering(H.key_width)), tl.arange(0, covering(H.value_width))
    new_key = rotated(keys, KEYS, turns, TURNS, ADJACENT, row, head * H.key_width, key, key < H.key_width)
    if values is not None:
        new_value = rotated(values, VALUES, None, None, False, row, head * H.value_width, value, value < H.value_width)
    if queries is not None:
        member = tl.arange(0, covering(H.group))[:, None]
        starts, mask = (head * H.group + member) * H.key_width, (member < H.group) & (key[None, :] < H.key_width)
        turned = rotated(queries, QUERIES, turns, TURNS, ADJACENT, row, starts, key[None, :], mask)
        write(out, OUT, row, starts + key[None, :], mask, turned)
    _store(codes, scales, slot * H.slot + head * H.key_width, slot >= 0, new_key, H.key_width)
    if values is not None:
        _store(codes, scales, slot * H.slot + H.values + head * H.value_width, slot >= 0, new_value, H.value_width)


@triton.jit
def shelved(
    slots: tl.tensor,
    SLOTS: tl.constexpr,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The values in each row's slot, or zeros for slot -1."""
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(start_of(slots, SLOTS, row)).to(tl.int64)
    take_turn()
    at, mask = slot * H.slot + H.values + columns, columns < H.value_width
    found = tl.load(codes + at, mask & (slot >= 0), 0).to(tl.float32)
    if scales is not None:
        found *= tl.load(scales + at // 32, mask & (slot >= 0), 0.0).to(tl.float32)
    write(out, OUT, row, columns, mask, found)


@triton.constexpr_function
def _operand(width: int) -> int:
    return max(int(covering(width)), 16)


@triton.constexpr_function
def _first_piece(width: int) -> int:
    """Operands are a power of two wide, so keys such as 576 wide waste less as two pieces."""
    return width if width < 32 else int(covering(width + 1)) // 2


@triton.jit
def _queries(starts: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    within = tl.arange(0, _operand(WIDTH))[None, :]
    return tl.load(starts[:, None] + within, live[:, None] & (within < WIDTH), 0.0)


@triton.jit
def _recall(codes: tl.tensor, scales: tl.tensor, at: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """float16 [slots, columns]. Slots that are not live may hold anything, so they are never read."""
    COVER: tl.constexpr = _operand(WIDTH)
    within = tl.arange(0, COVER)[None, :]
    found = tl.load(codes + at[:, None] + within, live[:, None] & (within < WIDTH), 0).to(tl.float16)
    if scales is not None:
        block = tl.arange(0, COVER // 32)[None, :]
        scale = tl.load(scales + at[:, None] // 32 + block, live[:, None] & (block < WIDTH // 32), 0.0)
        found *= scale[:, :, None].broadcast_to(at.shape[0], COVER // 32, 32).reshape(at.shape[0], COVER)
    return found


@triton.jit
def attend(
    queries: tl.tensor,
    QUERIES: tl.constexpr,
    tiles: tl.tensor,
    TILES: tl.constexpr,
    ends: tl.tensor,
    ENDS: tl.constexpr,
    pages: tl.tensor,
    PAGES: tl.constexpr,
    codes: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    masses: tl.tensor,
    MASSES: tl.constexpr,
    H: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    SHARPNESS: tl.constexpr,
    WINDOW: tl.constexpr,
    ONE_SIDED: tl.constexpr,
    CAUSAL: tl.constexpr,
    T: tl.constexpr,
    SKIPPED: tl.constexpr,
    CHUNKED: tl.constexpr,
) -> None:
    """The grid is tiles of rows (inputs.py), key heads with blocks of their query heads, and parts of the keys.

    With several parts, `out` gets each part's result and `masses` the log2 of its softmax total, for `merge`.
    """
    BLOCKS: tl.constexpr = (H.group + T.members - 1) // T.members
    tile = start_of(tiles, TILES, tl.num_programs(0) - 1 - tl.program_id(0))  # the longest first
    first, count, table = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    first_index, high = tl.load(tile + 3), tl.load(tile + 4)
    head, part, lane = tl.program_id(1) // BLOCKS, tl.program_id(2), tl.arange(0, T.rows * T.members)
    member = tl.program_id(1) % BLOCKS * T.members + lane % T.members
    row, live = first + lane // T.members, (lane // T.members < count) & (member < H.group)
    index, query_head = first_index + lane // T.members, head * H.group + member
    end = tl.load(start_of(ends, ENDS, row), live, 0)
    if CAUSAL:
        end, high = tl.minimum(end, index + 1), first_index + count
    low = 0
    if WINDOW is not None:
        low = first_index // WINDOW * WINDOW if CHUNKED else tl.maximum(first_index - WINDOW + 1, 0)
        if not ONE_SIDED:
            high, end = tl.minimum(high, first_index + count - 1 + WINDOW), tl.minimum(end, index + WINDOW)
    share = tl.cdiv(tl.cdiv(high - low // T.keys * T.keys, T.parts), T.keys) * T.keys
    begin = low // T.keys * T.keys + part * share
    take_turn()

    FIRST: tl.constexpr = _first_piece(H.key_width)
    REST: tl.constexpr = H.key_width - FIRST
    value = tl.arange(0, _operand(H.value_width))[None, :]
    starts = start_of(queries, QUERIES, row) + query_head * H.key_width
    query = _queries(starts, live, FIRST)
    if REST:
        query_rest = _queries(starts + FIRST, live, REST)
    peak, mass = tl.full(lane.shape, FLOOR, tl.float32), tl.zeros(lane.shape, tl.float32)
    if sinks is not None:
        sunk = live & (part == 0)
        peak, mass = tl.where(sunk, LOG2_E * tl.load(sinks + query_head, sunk), FLOOR), sunk.to(tl.float32)
    total = tl.zeros((lane.shape[0], value.shape[1]), tl.float32)
    for start in tl.range(begin, tl.minimum(begin + share, high), T.keys, num_stages=T.stages):
        column = start + tl.arange(0, T.keys)
        stored = (column >= low) & (column < high)
        page = tl.load(start_of(pages, PAGES, table + column // PAGE), stored, 0)
        at = (page * PAGE + column % PAGE).to(tl.int64) * H.slot
        scores = tl.dot(query, _recall(codes, scales, at + head * H.key_width, stored, FIRST).T)
        if REST:
            scores = tl.dot(query_rest, _recall(codes, scales, at + head * H.key_width + FIRST, stored, REST).T, scores)
        scores = tanh(scores * (SCALE / CAP)) * (CAP * LOG2_E) if CAP > 0 else scores * (SCALE * LOG2_E)
        if SHARPNESS > 0:
            scores *= tl.maximum(tl.log2(index.to(tl.float32)) * SHARPNESS, 1.0)[:, None]
        seen = column[None, :] < end[:, None]
        if WINDOW is not None:
            seen &= column[None, :] >= (index // WINDOW * WINDOW if CHUNKED else index - WINDOW + 1)[:, None]
        if SKIPPED:
            seen &= column[None, :] >= tl.minimum(index, SKIPPED)[:, None]
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
        values = _recall(codes, scales, at + H.values + head * H.value_width, stored, H.value_width)
        total = tl.dot(weights.to(tl.float16), values, total * fade[:, None])

    mass = tl.where(mass == 0, 1.0, mass)
    place = query_head * T.parts + part
    mask = live[:, None] & (value < H.value_width)
    write(out, OUT, row[:, None], place[:, None] * H.value_width + value, mask, total / mass[:, None])
    if T.parts > 1:
        write(masses, MASSES, row, place, live, peak + tl.log2(mass))


@triton.jit
def merge(
    results: tl.tensor,
    RESULTS: tl.constexpr,
    masses: tl.tensor,
    MASSES: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Join the parts of one row's query head."""
    take_turn()
    row, head, value = tl.program_id(0), tl.program_id(1), tl.arange(0, covering(WIDTH))
    place = head * PARTS + tl.arange(0, PARTS)
    mass = tl.load(start_of(masses, MASSES, row) + place)
    parts = tl.load(start_of(results, RESULTS, row) + place[:, None] * WIDTH + value, value[None, :] < WIDTH, 0.0)
    weights = tl.exp2(mass - tl.max(mass))
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    write(out, OUT, row, head * WIDTH + value, value < WIDTH, merged)
