"""Recurrences. A program walks one run, with its share of the state in registers, so the grid is runs and shares.

`carries` are `Step.slots`. States are laid out as graph/recurrent.py says.
"""

import triton
import triton.language as tl

from plait.backends.cuda.kernels.common import covering, read, start_of, take_turn, write


@triton.jit
def _run(runs: tl.tensor, RUNS: tl.constexpr, carries: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's first row, the row after its last, and the slot that it starts from."""
    run = start_of(runs, RUNS, tl.program_id(0))
    first = tl.load(run)
    return first, first + tl.load(run + 1), tl.load(carries + 2 * first).to(tl.int64)


@triton.jit
def _target(carries: tl.tensor, row: tl.tensor, stop: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The slot that a row writes, and whether it is the last to do so."""
    slot = tl.load(carries + 2 * row + 1)
    return slot.to(tl.int64), slot != tl.load(carries + 2 * row + 3, row + 1 < stop, -1)


@triton.jit
def convolve(
    x: tl.tensor,
    X: tl.constexpr,
    weight: tl.tensor,
    runs: tl.tensor,
    RUNS: tl.constexpr,
    carries: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, stop, source = _run(runs, RUNS, carries)
    take_turn()
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < X.width
    earlier: tl.tuple = ()
    weights: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(weight + columns * TAPS + tap, mask),)
    for tap in tl.static_range(TAPS - 1):
        earlier += (tl.load(states + (source * (TAPS - 1) + tap) * X.width + columns, mask & (first < stop)),)
    for row in tl.range(first, stop, num_stages=4):
        newest = read(x, X, row, columns, mask)
        total = newest * weights[TAPS - 1]
        for tap in tl.static_range(TAPS - 1):
            total += earlier[tap] * weights[tap]
        write(out, OUT, row, columns, mask, total)
        earlier = earlier[1:] + (newest,)  # noqa: RUF005
        slot, last = _target(carries, row, stop)
        for tap in tl.static_range(TAPS - 1):
            tl.store(states + (slot * (TAPS - 1) + tap) * X.width + columns, earlier[tap], mask & last)


@triton.jit
def scan(
    x: tl.tensor,
    X: tl.constexpr,
    queries: tl.tensor,
    QUERIES: tl.constexpr,
    keys: tl.tensor,
    KEYS: tl.constexpr,
    decays: tl.tensor,
    DECAYS: tl.constexpr,
    strengths: tl.tensor,
    STRENGTHS: tl.constexpr,
    runs: tl.tensor,
    RUNS: tl.constexpr,
    carries: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIP: tl.constexpr,
    TILED: tl.constexpr,
    DELTA: tl.constexpr,
) -> None:
    """A share is one strip of one head's matrix, [DEPTH, STRIP]."""
    first, stop, source = _run(runs, RUNS, carries)
    take_turn()
    HEADS: tl.constexpr = STRENGTHS.width
    KEY_HEADS: tl.constexpr = KEYS.width // DEPTH
    strip, depth = tl.program_id(1), tl.arange(0, covering(DEPTH))[:, None]
    head, columns = strip * STRIP // (X.width // HEADS), strip * STRIP + tl.arange(0, STRIP)[None, :]
    key_columns = (head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)) * DEPTH + depth
    share, mask = states + (strip * DEPTH + depth) * STRIP + tl.arange(0, STRIP)[None, :], depth < DEPTH
    state = tl.load(share + source * (DEPTH * X.width), mask & (first < stop), 0.0)
    for row in tl.range(first, stop, num_stages=3):
        key, query = read(keys, KEYS, row, key_columns, mask), read(queries, QUERIES, row, key_columns, mask)
        news = read(x, X, row, columns, True)
        if DECAYS.width == HEADS:
            state *= read(decays, DECAYS, row, head, True)
        else:
            state *= read(decays, DECAYS, row, key_columns, mask)
        if DELTA:
            news -= tl.sum(key * state, 0, keep_dims=True)
        state += key * (news * read(strengths, STRENGTHS, row, head, True))
        write(out, OUT, row, columns, True, tl.sum(query * state, 0, keep_dims=True))
        slot, last = _target(carries, row, stop)
        tl.store(share + slot * (DEPTH * X.width), state, mask & last)


@triton.jit
def compress(
    x: tl.tensor,
    X: tl.constexpr,
    gates: tl.tensor,
    GATES: tl.constexpr,
    offsets: tl.tensor,
    runs: tl.tensor,
    RUNS: tl.constexpr,
    carries: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Tiles are [this group and any next one, columns]. A sum of weights of zero marks a group with no rows yet."""
    first, stop, source = _run(runs, RUNS, carries)
    take_turn()
    HALVES: tl.constexpr = X.width // OUT.width
    SIZE: tl.constexpr = (1 + 3 * HALVES) * OUT.width
    group, columns = tl.arange(0, HALVES)[:, None], tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = columns < OUT.width
    mask, own = inside & (group < HALVES), inside & (group == 0)
    within, sums = (HALVES - 1 - group) * OUT.width + columns, (1 + 3 * group) * OUT.width + columns
    place = tl.load(states + source * SIZE + columns, inside & (first < stop), 0.0).to(tl.int32)
    top = tl.load(states + source * SIZE + sums, mask & (first < stop), 0.0)
    mass = tl.load(states + source * SIZE + sums + OUT.width, mask & (first < stop), 0.0)
    total = tl.load(states + source * SIZE + sums + 2 * OUT.width, mask & (first < stop), 0.0)
    for row in tl.range(first, stop):
        gate = read(gates, GATES, row, within, mask) + tl.load(offsets + place * X.width + within, mask, 0.0)
        top = tl.where(mass > 0, top, gate)
        higher = tl.maximum(top, gate)
        fade, weight = tl.exp(top - higher), tl.exp(gate - higher)
        mass, total = mass * fade + weight, total * fade + weight * read(x, X, row, within, mask)
        write(out, OUT, row, columns + 0 * group, own, total / mass)
        place = (place + 1) % RATIO
        top, mass, total = _moved_up(higher, place), _moved_up(mass, place), _moved_up(total, place)
        slot, last = _target(carries, row, stop)
        tl.store(states + slot * SIZE + columns, place.to(tl.float32), inside & last)
        tl.store(states + slot * SIZE + sums, top, mask & last)
        tl.store(states + slot * SIZE + sums + OUT.width, mass, mask & last)
        tl.store(states + slot * SIZE + sums + 2 * OUT.width, total, mask & last)


@triton.jit
def _moved_up(sums: tl.tensor, place: tl.tensor) -> tl.tensor:
    """At a group's start, the next group's sums become this one's, and zeros follow them."""
    group = tl.arange(0, sums.shape[0])[:, None]
    following = tl.sum(tl.where(group == 1, sums, 0.0), 0, keep_dims=True)
    return tl.where(place == 0, tl.where(group == 0, following, 0.0), sums)
