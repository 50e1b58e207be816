"""Choosing experts, and multiplying each row by the matrices that it chose."""

import triton
import triton.language as tl

from plait.backends.cuda.kernels.common import activated, covering, read, start_of, take_turn, write
from plait.backends.cuda.kernels.matmul import product
from plait.backends.cuda.kernels.unpack import PANEL

# Ranks stay above this, so that minus infinity can mean "out of the running".
LOWEST = tl.constexpr(-1e30)


@triton.jit
def _take_best(ranks: tl.tensor, numbers: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The highest rank, and a mask of the first place that has it."""
    best = tl.max(ranks, AXIS, keep_dims=True)
    return best, numbers == tl.min(tl.where(ranks == best, numbers, 1 << 30), AXIS, keep_dims=True)


@triton.jit
def _in_best_groups(ranks: tl.tensor, experts: tl.tensor, KEPT: tl.constexpr, BEST: tl.constexpr) -> tl.tensor:
    groups = tl.arange(0, ranks.shape[0])[:, None]
    worth, kept = tl.zeros(groups.shape, tl.float32), groups < 0
    for _ in range(BEST):
        best, taken = _take_best(ranks, experts, 1)
        worth, ranks = worth + best, tl.where(taken, float("-inf"), ranks)
    for _ in range(KEPT):
        chosen = _take_best(worth, groups, 0)[1]
        kept, worth = kept | chosen, tl.where(chosen, float("-inf"), worth)
    return kept


@triton.jit
def route(
    logits: tl.tensor,
    LOGITS: tl.constexpr,
    listed: tl.tensor,
    LISTED: tl.constexpr,
    media: tl.tensor,
    MEDIA: tl.constexpr,
    bias: tl.tensor,
    media_bias: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    BEST: tl.constexpr,
) -> None:
    """One row's `Route`. Even from NaN it chooses experts that exist and differ, which products rely on."""
    take_turn()
    SIZE: tl.constexpr = LOGITS.width // GROUPS
    SLOTS: tl.constexpr = OUT.width // 2
    row, group, member = tl.program_id(0), tl.arange(0, covering(GROUPS))[:, None], tl.arange(0, covering(SIZE))
    real = (group < GROUPS) & (member < SIZE)
    experts = tl.where(real, group * SIZE + member, LOGITS.width)
    scores = tl.where(real, read(logits, LOGITS, row, experts, real), float("-inf"))
    if SCORE == "softmax":
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    elif SCORE == "root_softplus":
        scores = tl.sqrt(activated(scores, "softplus"))
    else:
        tl.static_assert(SCORE == "sigmoid")
        scores = 1 / (1 + tl.exp(-scores))
    ranks = scores if bias is None else scores + tl.load(bias + experts, real, 0.0)
    is_token = True if media is None else read(media, MEDIA, row, 0, True) == 0
    if media_bias is not None:
        ranks = tl.where(is_token, ranks, scores + tl.load(media_bias + experts, real, 0.0))
    if listed is not None:
        times = tl.zeros(ranks.shape, tl.float32)
        for entry in tl.static_range(SLOTS):
            times += (experts == read(listed, LISTED, row, entry, True)).to(tl.float32)
        ranks, scores = tl.where(is_token, times, ranks), tl.where(is_token, scores * times, scores)
    ranks = tl.where(real, tl.where(ranks > LOWEST, ranks, LOWEST), float("-inf"))
    if KEPT < GROUPS:
        ranks = tl.where(_in_best_groups(ranks, experts, KEPT, BEST), ranks, float("-inf"))

    COUNT: tl.constexpr = covering(GROUPS) * covering(SIZE)
    ranks, scores, experts = ranks.reshape(COUNT), scores.reshape(COUNT), experts.reshape(COUNT)
    slots = tl.full((COUNT,), -1, tl.int32)
    for slot in range(SLOTS):
        taken = _take_best(ranks, experts, 0)[1]
        slots, ranks = tl.where(taken, slot, slots), tl.where(taken, float("-inf"), ranks)
    chosen, weights = slots >= 0, scores * SCALE
    if NORMALIZE:
        weights /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    if scales is not None:
        weights *= tl.load(scales + experts, chosen, 0.0)
    write(out, OUT, row, slots, chosen, weights)
    write(out, OUT, row, SLOTS + slots, chosen, experts.to(tl.float32))


@triton.jit
def _slots_of(
    choices: tl.tensor, CHOICES: tl.constexpr, row: tl.tensor, live: tl.tensor, expert: tl.tensor
) -> tl.tensor:
    """The slot in which each row has this expert, or -1."""
    slot = tl.arange(0, covering(CHOICES.width))
    chosen = tl.load(start_of(choices, CHOICES, row)[:, None] + slot, live[:, None] & (slot < CHOICES.width), -1.0)
    return tl.max(tl.where(chosen == expert, slot, -1), 1)


@triton.jit
def _search(ascending: tl.tensor, limits: tl.tensor) -> tl.tensor:
    """For each limit, the first place that exceeds it."""
    place, step = tl.zeros(limits.shape, tl.int32), tl.cast(ascending.shape[0] // 2, tl.int32)
    if ascending.shape[0] > 1:
        while step > 0:
            place += tl.where(tl.gather(ascending, place + step - 1, 0) <= limits, step, 0)
            step //= 2
    return place


@triton.jit(do_not_specialize=["rows"])
def multiply_experts(
    x: tl.tensor,
    X: tl.constexpr,
    choices: tl.tensor,
    CHOICES: tl.constexpr,
    matrix: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    OUT: tl.constexpr,
    rows: tl.tensor,
    F: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_CHOICE: tl.constexpr,
    T: tl.constexpr,
    homes: tl.tensor,
    BLANK: tl.constexpr,
) -> None:
    """The grid is output tiles with parts of the sum, experts, and blocks of rows.

    A program finds its expert's rows by itself, so nothing is sorted. When there are fewer choices than experts,
    BY_CHOICE starts a program for each choice instead, and all but the first for an expert leave at once.
    With `homes`, `matrix` is the expert cache's slots, and an expert whose home is -1 is left for another launch.
    With BLANK, expert 0's sums are empty.
    """
    take_turn()
    CHUNKS: tl.constexpr = (WIDTH + F.chunk - 1) // F.chunk
    part, outputs = tl.program_id(0) % T.parts, tl.program_id(0) // T.parts * T.outputs + tl.arange(0, T.outputs)
    first, last = part * CHUNKS // T.parts, (part + 1) * CHUNKS // T.parts
    expert, base = tl.program_id(1), tl.program_id(2) * BLOCK
    if BY_CHOICE:
        chooser = expert // CHOICES.width
        expert = tl.load(start_of(choices, CHOICES, chooser) + expert % CHOICES.width).to(tl.int32)
    block = base + tl.arange(0, BLOCK)
    wanted = block < rows if choices is None else _slots_of(choices, CHOICES, block, block < rows, expert) >= 0
    count, so_far = tl.sum(wanted.to(tl.int32)), tl.cumsum(wanted.to(tl.int32), 0)
    if BY_CHOICE:
        count = tl.where(tl.sum((so_far == 0).to(tl.int32)) == chooser, count, 0)

    if BLANK:
        last = tl.where(expert == 0, first, last)
    stored = expert * HEIGHT + tl.minimum(outputs, HEIGHT - 1)
    packed = stored
    if homes is not None:
        home = tl.load(homes + expert)
        packed = home * ((HEIGHT + PANEL - 1) // PANEL * PANEL) + tl.minimum(outputs, HEIGHT - 1)
        count = tl.where(home >= 0, count, 0)
    for start in range(0, count, T.rows):
        rank = start + tl.arange(0, T.rows)
        row, live = base + _search(so_far, rank), rank < count
        slot = (
            tl.full(row.shape, expert, tl.int32) if choices is None else _slots_of(choices, CHOICES, row, live, expert)
        )
        x_rows = start_of(x, X, row) + slot * (WIDTH if X.width > WIDTH else 0)
        total = product(matrix, F, packed, x_rows, live, WIDTH, first, last, T.stages)
        if bias is not None:
            total += tl.load(bias + stored, part == 0, 0.0)[:, None]
        columns = part * OUT.stride + slot[None, :] * HEIGHT + outputs[:, None]
        write(out, OUT, row[None, :], columns, live[None, :] & (outputs[:, None] < HEIGHT), total)


@triton.jit
def blend(
    x: tl.tensor,
    X: tl.constexpr,
    weights: tl.tensor,
    WEIGHTS: tl.constexpr,
    out: tl.tensor,
    OUT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    take_turn()
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, mask = tl.arange(0, covering(WEIGHTS.width))[:, None], columns < OUT.width
    results = read(x, X, row, slot * OUT.width + columns, mask & (slot < WEIGHTS.width))
    write(out, OUT, row, columns, mask, tl.sum(results * read(weights, WEIGHTS, row, slot, slot < WEIGHTS.width), 0))


@triton.jit
def chosen(
    choices: tl.tensor, CHOICES: tl.constexpr, values: tl.tensor, out: tl.tensor, OUT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    take_turn()
    row, slots = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = slots < OUT.width
    write(out, OUT, row, slots, mask, tl.load(values + read(choices, CHOICES, row, slots, mask).to(tl.int32), mask))
