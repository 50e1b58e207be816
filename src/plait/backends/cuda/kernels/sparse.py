"""Storing groups' entries, and attending to chosen ones.

A sparse state is laid out as attention.py says, with a slot for each entry. `sight` is from inputs.py.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from plait.backends.cuda.kernels.attention import FLOOR, LOG2_E, PAGE, _first_piece, _operand, _queries, _recall, _store
from plait.backends.cuda.kernels.common import covering, read, start_of, take_turn, write


@dataclass(frozen=True)
class Reach:
    """A row reads at most `count` choices of `span` entries, each for `every` rows; then any tail, and its window."""

    count: int
    span: int
    every: int
    tail: bool
    window: int
    skipped: int


@triton.jit
def in_sight(own: tl.tensor, EVERY: tl.constexpr, AHEAD: tl.constexpr) -> tl.tensor:
    """How many single rows, or whole groups, the row with this sight sees."""
    return (tl.load(own + 1) if AHEAD or EVERY == 1 else tl.load(own) + 1) // EVERY


@triton.jit
def entry_at(table: tl.tensor, last: tl.tensor, live: tl.tensor, EVERY: tl.constexpr) -> tl.tensor:
    """The slots of the entries that end at these rows of a sequence."""
    SPAN: tl.constexpr = EVERY if EVERY < PAGE else PAGE
    return ((tl.load(table + last // PAGE, live, 0) * PAGE + last % PAGE) // SPAN).to(tl.int64)


@triton.jit
def remember_group(
    keys: tl.tensor,
    KEYS: tl.constexpr,
    values: tl.tensor,
    VALUES: tl.constexpr,
    sight: tl.tensor,
    SIGHT: tl.constexpr,
    pages: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    H: tl.constexpr,
    EVERY: tl.constexpr,
) -> None:
    """Store a key head of a row that ends a group. A padding row has index 0, and so ends none."""
    row, head = tl.program_id(0), tl.program_id(1)
    own = start_of(sight, SIGHT, row)
    index = tl.load(own)
    last = (index + 1) % EVERY == 0
    at = entry_at(pages + tl.load(own + 2), index, last, EVERY) * H.slot
    take_turn()
    key, value = tl.arange(0, covering(H.key_width)), tl.arange(0, covering(H.value_width))
    new_key = read(keys, KEYS, row, head * H.key_width + key, key < H.key_width)
    _store(codes, scales, at + head * H.key_width, last, new_key, H.key_width)
    if values is not None:
        new_value = read(values, VALUES, row, head * H.value_width + value, value < H.value_width)
        _store(codes, scales, at + H.values + head * H.value_width, last, new_value, H.value_width)


@triton.jit
def _absorbed(
    running: tl.tuple,
    query: tl.tensor,
    query_rest: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    H: tl.constexpr,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A running softmax's top scores, sums of weights and weighted sums, after these entries."""
    FIRST: tl.constexpr = _first_piece(H.key_width)
    peak, mass, total = running
    at = slots * H.slot + head * H.key_width
    stored = _recall(codes, scales, at, live, FIRST)
    scores = tl.dot(query, stored.T)
    if H.key_width > FIRST:
        scores = tl.dot(query_rest, _recall(codes, scales, at + FIRST, live, H.key_width - FIRST).T, scores)
    scores = tl.where(live[None, :], scores * (SCALE * LOG2_E), float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    # The usual latent's values are just the first piece of its keys.
    if H.values != 0 or H.value_width != FIRST:
        stored = _recall(codes, scales, slots * H.slot + H.values + head * H.value_width, live, H.value_width)
    return higher, mass * fade + tl.sum(weights, 1), tl.dot(weights.to(tl.float16), stored, total * fade[:, None])


@triton.jit
def attend_chosen(
    queries: tl.tensor,
    QUERIES: tl.constexpr,
    chosen: tl.tensor,
    CHOSEN: tl.constexpr,
    sight: tl.tensor,
    SIGHT: tl.constexpr,
    pages: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    recent_codes: tl.tensor,
    recent_scales: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    masses: tl.tensor,
    MASSES: tl.constexpr,
    H: tl.constexpr,
    SCALE: tl.constexpr,
    R: tl.constexpr,
    T: tl.constexpr,
) -> None:
    """The grid and the results are those of dense attention, with one row in a tile: no two rows read the same list."""
    BLOCKS: tl.constexpr = (H.group + T.members - 1) // T.members
    row, head, part = tl.program_id(0), tl.program_id(1) // BLOCKS, tl.program_id(2)
    member, own = tl.program_id(1) % BLOCKS * T.members + tl.arange(0, T.members), start_of(sight, SIGHT, row)
    real, query_head, index = member < H.group, head * H.group + member, tl.load(own)
    end, hidden = tl.load(own + 1), tl.minimum(index, R.skipped)
    take_turn()

    FIRST: tl.constexpr = _first_piece(H.key_width)
    starts = start_of(queries, QUERIES, row) + query_head * H.key_width
    query = _queries(starts, real, FIRST).to(tl.float16)
    query_rest = _queries(starts + FIRST, real, H.key_width - FIRST).to(tl.float16)
    value = tl.arange(0, _operand(H.value_width))[None, :]
    peak, mass = tl.full(member.shape, FLOOR, tl.float32), tl.zeros(member.shape, tl.float32)
    if sinks is not None:
        sunk = real & (part == 0)
        peak, mass = tl.where(sunk, LOG2_E * tl.load(sinks + query_head, sunk), FLOOR), sunk.to(tl.float32)
    total = tl.zeros((member.shape[0], value.shape[1]), tl.float32)
    running = peak, mass, total
    if codes is not None:
        picked, table = (
            tl.minimum(in_sight(own, R.span * R.every, R.span > 1), R.count) * R.span,
            pages + tl.load(own + 2),
        )
        far = picked + end % R.span if R.tail else picked
        for start in tl.range(part * T.keys, far, T.parts * T.keys, num_stages=T.stages):
            place = start + tl.arange(0, T.keys)
            entry = place
            if chosen is not None:
                number = read(chosen, CHOSEN, row, place // R.span, place < picked).to(tl.int32)
                entry = number * R.span + place % R.span
            last = tl.where(place < picked, entry * R.every + (R.every - 1), end - far + place)
            live = (place < far) & (last >= hidden)
            slots = entry_at(table, last, live, R.every)
            running = _absorbed(running, query, query_rest, codes, scales, slots, live, head, H, SCALE)
    if recent_codes is not None:
        oldest = tl.maximum(tl.minimum(index - R.window + 1, tl.load(own + 4)), hidden)
        window_table = pages + tl.load(own + 3)
        # The last parts have had the fewest choices.
        for start in tl.range(oldest + (T.parts - 1 - part) * T.keys, end, T.parts * T.keys, num_stages=T.stages):
            near = start + tl.arange(0, T.keys)
            kept = entry_at(window_table, near, near < end, 1)
            running = _absorbed(
                running, query, query_rest, recent_codes, recent_scales, kept, near < end, head, H, SCALE
            )

    peak, mass, total = running
    mass, result = tl.where(mass == 0, 1.0, mass), query_head * T.parts + part
    mask = real[:, None] & (value < H.value_width)
    write(out, OUT, row, result[:, None] * H.value_width + value, mask, total / mass[:, None])
    if T.parts > 1:
        write(masses, MASSES, row, result, real, peak + tl.log2(mass))
