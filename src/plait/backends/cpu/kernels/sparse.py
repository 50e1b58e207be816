"""Storing entries, choosing among them and attending to the chosen. entries.py gives the layout and the arithmetic."""

from dataclasses import replace

from plait.backends.cpu.kernel import LANES, Bytes, Float, Floats, Int, Ints, Kernel, Row
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.kernels.attention import rounded
from plait.backends.cpu.kernels.entries import BLOCK, Block, Form, Table, across, arrange
from plait.backends.cpu.kernels.rows import padded
from plait.backends.cpu.kernels.segments import NOTHING, SEGMENT
from plait.backends.cpu.simd import Pointer, Value, f32, i32, i64

# A rank is an integer that is ordered as a score is. This one is below every score's.
_LOWEST = -(2**31)


def _table(memory: Pointer, stride: Value, runs: Pointer, pages: Pointer, row: Value) -> Table:
    return Table(memory, stride, pages + runs[row * 3 + 2])


def _in_sight(indices: Pointer, ends: Pointer, row: Value, every: int, ahead: bool) -> Value:
    """How many single rows, or whole groups, a row sees."""
    return (ends[row].to(i64) if every == 1 or ahead else indices[row].to(i64) + 1) // every


def remember(
    k: Kernel, keys: Row, values: Row, memory: Bytes, stride: Int, indices: Ints, runs: Ints, pages: Ints, *, form: Form
) -> None:
    index, state = indices[k.item].to(i64), form.state
    with k.when(((index + 1) % state.every).equals(0)):
        entry = _table(memory, stride, runs, pages, k.item).address(index, state, form.kv_type)
        for source, (offset, width) in zip((keys, values), form.parts(0), strict=False):
            rounded(k, source, state.heads * width, entry + offset, form.kv_type)


def question_floats(form: Form) -> int:
    """An indexer's queries for one row: each panel's columns, and then its heads' weights."""
    return form.panels * (form.state.key_width + 1) * form.lanes


def ask(k: Kernel, queries: Row, weights: Row, out: Row, *, form: Form, weighted: bool) -> None:
    width, lanes = form.state.key_width, form.lanes
    for panel in k.range(form.panels):
        heads, target = form.group - panel * lanes, out + panel * (width + 1) * lanes
        arrange(k, form, queries + panel * lanes * width, heads, 1.0, target)
        given = weights.load(panel * lanes, lanes) if weighted else k.constant(1, f32, lanes)
        target[width * lanes] = (k.lane_numbers(lanes) < heads.to(i32)).select(given, 0)


def _rank(block: Block, question: Pointer, table: Table, start: Value, stop: Value, ranks: Pointer) -> None:
    k, form = block.k, block.form
    width, lanes, every, scores = form.state.key_width, form.lanes, form.state.every, ranks.view(f32)

    def address(entry: Value) -> Pointer:
        return table.address(entry * every + (every - 1), form.state, form.kv_type)

    for first in k.range(start, stop, BLOCK):
        size = block.gather(address, 0, first, stop)
        for i in k.range(size):
            scores[first + i] = 0.0
        for panel in k.range(form.panels):
            queries = question + panel * (width + 1) * lanes
            block.score(queries, size)
            weights = queries.load(width * lanes, lanes)
            for i in k.range(size):
                scores[first + i] += (block.scores.load(i * lanes, lanes).max(0) * weights).sum()
        for i in k.range(first, first + size):
            ranks[i] ^= ranks[i] >> 31 & 0x7FFFFFFF


def rank(
    k: Kernel,
    questions: Floats,
    memory: Bytes,
    stride: Int,
    indices: Ints,
    ends: Ints,
    runs: Ints,
    pages: Ints,
    rows: Int,
    splits: Int,
    count: Int,
    ranks: Ints,
    scratch: Row,
    *,
    form: Form,
    ahead: bool,
) -> None:
    """In a step of few rows, each (split, row) ranks a segment's entries. `ranks` has room for each row's segments."""
    row, split, every = k.item % rows, k.item // rows, form.state.every
    seen = _in_sight(indices, ends, row, every, ahead)
    with k.when((splits > 1) & (seen > count)):
        start, stop = split * SEGMENT // every, ((split + 1) * SEGMENT // every).min(seen)
        question, table = questions + row * question_floats(form), _table(memory, stride, runs, pages, row)
        _rank(Block(k, form, scratch), question, table, start, stop, ranks + row * splits * SEGMENT)


def choose(
    k: Kernel,
    question: Row,
    memory: Bytes,
    stride: Int,
    indices: Ints,
    ends: Ints,
    runs: Ints,
    pages: Ints,
    splits: Int,
    count: Int,
    skipped: Int,
    shared: Ints,
    scratch: Row,
    out: Row,
    *,
    form: Form,
    ahead: bool,
) -> None:
    """With one split `rank` has done nothing, so a prompt's scores never exist together: each thread has one row's."""
    seen = _in_sight(indices, ends, k.item, form.state.every, ahead)
    with k.when(seen <= count):
        for start in k.range(0, count, LANES):
            numbers = k.lane_numbers(LANES) + start.to(i32)
            out[start] = (numbers < seen.to(i32)).select(numbers, -1).to(f32)
    with k.when(seen > count):
        own = (scratch + form.block_floats).view(i32)
        ranks = Pointer.either(splits > 1, shared + k.item * splits * SEGMENT, own)
        with k.when(splits.equals(1)):
            table = _table(memory, stride, runs, pages, k.item)
            _rank(Block(k, form, scratch), question, table, k.constant(0), seen, own)
        for entry in k.range(indices[k.item].to(i64).min(skipped) // form.state.every):
            ranks[entry] = _LOWEST
        _highest(k, ranks, seen, count, out)


def _highest(k: Kernel, ranks: Pointer, size: Value, count: Value, out: Pointer) -> None:
    """The least rank that is taken is found bit by bit, so the time is the same for any scores."""
    for entry in k.range(size, (size + LANES - 1) // LANES * LANES):
        ranks[entry] = _LOWEST

    def above(bar: Value) -> Value:
        tally = k.variable(k.constant(0, i32, LANES))
        for start in k.range(0, size, LANES):
            tally += (ranks.load(start, LANES) > bar.to(i32)).to(i32)
        return tally.sum().to(i64)

    least = k.variable(_LOWEST)
    for step in k.range(32):
        trial = least + (k.constant(2**31) >> step)
        least.set((above(trial - 1) >= count).select(trial, least))
    ties, entry, taken = k.variable(count - above(least)), k.variable(0), k.variable(0)
    with k.repeat(lambda: taken < count):
        found = ranks[entry].to(i64)
        tied = (found.equals(least) & (ties > 0)).to(i64)
        out[taken] = entry.to(f32)
        taken += (found > least).to(i64) + tied
        ties += -tied
        entry += 1


def panel_floats(form: Form) -> int:
    """A panel's queries, its weighted sums, its top scores and its sums of weights."""
    return (form.state.key_width + form.state.value_width + 2) * form.lanes


def attend(
    k: Kernel,
    queries: Floats,
    chosen: Floats,
    memory: Bytes,
    stride: Int,
    recent: Bytes,
    recent_stride: Int,
    indices: Ints,
    ends: Ints,
    runs: Ints,
    pages: Ints,
    window_pages: Ints,
    rows: Int,
    panels: Int,
    count: Int,
    window: Int,
    skipped: Int,
    scale: Float,
    sinks: Floats,
    out: Floats,
    scratch: Row,
    *,
    form: Form,
    listed: bool,
    span: int,
    tail: bool,
    windowed: bool,
) -> None:
    """The item is (a key head's next `panels` panels, row). It walks at most `count` choices, a tail, then a window.

    Unless they are `listed` in `chosen`, the choices are all the entries in sight.
    """
    state, lanes = form.state, form.lanes
    row, before = k.item % rows, k.item // rows * panels
    head, index = before // form.panels, indices[row].to(i64)
    picked = _in_sight(indices, ends, row, span * state.every, span > 1).min(count) * span
    unfinished = ends[row].to(i64) % span if tail else k.constant(0)
    hidden, far = index.min(skipped), picked + unfinished
    oldest = _oldest(k, indices, ends, runs, row, window).max(hidden) if windowed else ends[row].to(i64)
    stop, list_of_row = far + ends[row].to(i64) - oldest, chosen + row * ((count + LANES - 1) // LANES * LANES)

    def last_row(place: Value) -> Value:
        group = place // span
        entry = list_of_row[group.min(count - 1)].to(i64) * span + place % span if listed else place
        return (place < picked).select(entry * state.every + (state.every - 1), ends[row].to(i64) - far + place)

    def address(place: Value) -> Pointer:
        # Both are worked out, so each is given a row that its table has.
        first = last_row(place).min(ends[row].to(i64) - 1)
        found = _table(memory, stride, runs, pages, row).address(first, state, form.kv_type)
        if not windowed:
            return found
        table = _table(recent, recent_stride, runs, window_pages, row)
        near = table.address(oldest + (place - far).max(0), replace(state, every=1), form.kv_type)
        return Pointer.either(place < far, found, near)

    def panel_at(panel: Value) -> tuple["_Panel", Value, Value]:
        """With its first query head, and how many are left from that one on."""
        member = (before + panel) % form.panels * lanes
        home = scratch + form.block_floats + panel * panel_floats(form)
        return _Panel(k, form, home), head * form.group + member, form.group - member

    block, start = Block(k, form, scratch), k.variable(0)
    with k.repeat(lambda: (start < far) & (last_row(start) < hidden)):
        start += 1
    for number in k.range(panels):
        panel, first, heads = panel_at(number)
        own = queries + row * padded(state.heads * form.group * state.key_width) + first * state.key_width
        arrange(k, form, own, heads, scale, panel.queries)
        panel.clear(across(sinks + first, 1, heads, lanes))
    for place in k.range(start, stop, BLOCK):
        size = block.gather(address, head, place, stop)
        for number in k.range(panels):
            panel_at(number)[0].add(block, size)
    for number in k.range(panels):
        panel, first, heads = panel_at(number)
        panel.conclude(
            out + row * padded(state.heads * form.group * state.value_width) + first * state.value_width, heads
        )


def _oldest(k: Kernel, indices: Pointer, ends: Pointer, runs: Pointer, row: Value, window: Value) -> Value:
    """The first row of a row's window, or of its bidirectional span if that starts earlier."""
    opening, first = k.variable(row), runs[row * 3].to(i64)
    with k.repeat(lambda: (opening > first) & ends[(opening - 1).max(0)].equals(ends[row])):
        opening += -1
    return (indices[row].to(i64) - window + 1).min(indices[opening].to(i64))


class _Panel:
    """A running softmax for each lane."""

    def __init__(self, k: Kernel, form: Form, home: Pointer) -> None:
        self.k, self.lanes, self.width = k, form.lanes, form.state.value_width
        self.queries, self.sums = home, home + form.state.key_width * form.lanes
        self.top = self.sums + self.width * form.lanes
        self.mass = self.top + form.lanes

    def clear(self, sinks: Value) -> None:
        for column in self.k.range(self.width):
            self.sums[column * self.lanes] = self.k.constant(0, f32, self.lanes)
        self.top[0], self.mass[0] = sinks.max(NOTHING), (sinks > NOTHING).to(f32)

    def add(self, block: Block, size: Value) -> None:
        k, lanes, scores = self.k, self.lanes, block.scores
        block.score(self.queries, size)
        top = k.variable(self.top.load(0, lanes))
        for i in k.range(size):
            top.set(scores.load(i * lanes, lanes).max(top))
        fade = numerics.exp(k, self.top.load(0, lanes) - top)
        mass = k.variable(self.mass.load(0, lanes) * fade)
        for i in k.range(size):
            scores[i * lanes] = weights = numerics.exp(k, scores.load(i * lanes, lanes) - top)
            mass += weights
        self.top[0], self.mass[0] = top, mass
        block.weigh(self.sums, fade, size)

    def conclude(self, out: Pointer, heads: Value) -> None:
        for lane in self.k.range(heads.min(self.lanes)):
            # The top score's weight is 1, so only a row that has seen nothing has less.
            factor = 1 / self.mass[lane].max(1)
            for column, count in self.k.chunks(self.width, 8):
                found = across(self.sums + column * self.lanes + lane, self.lanes, count, 8)
                out[lane * self.width + column] = found[:count] * factor
