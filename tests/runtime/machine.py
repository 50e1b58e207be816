"""Random decode, copy, remove, save and load calls on a context, checked against plain lists of rows."""

import tempfile
from collections import Counter
from itertools import groupby
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from plait.batch import Batch
from plait.errors import BatchError, NoRoomError, RollbackError
from plait.graph.state import PAGE, Recurrent
from tests.runtime.toy import Row

SEQUENCES = 4
seqs = st.integers(0, SEQUENCES - 1)
cuts = st.one_of(st.integers(-3, 100), st.sampled_from([PAGE, 2 * PAGE]))
spans = st.fixed_dictionaries(
    {
        "seq": seqs,
        "shared": st.booleans(),
        "rows": st.one_of(st.integers(1, 5), st.integers(1, 40)),
        "embedded": st.booleans(),
        "causal": st.sampled_from([True, True, False]),
        "explicit": st.booleans(),
        "outputs": st.sampled_from(["last", "first", "all", "none"]),
        "snapshots": st.sampled_from([None, None, "all"]) | st.lists(st.integers(0, 40), max_size=2),
    }
)


def check_pages(context):
    """The pool's running counts equal those of the sequences' own page tables."""
    ledger = context._ledger
    histories = [ledger.history(seq) for seq in range(context.sequences)]
    holders = Counter(page for history in histories for page in history.pages)
    assert {page: count for page, count in enumerate(ledger.pool.holders.tolist()) if count} == holders
    assert ledger.pool.free == ledger.pages - len(holders)
    cells = {(history.pages[row // PAGE], row % PAGE) for history in histories for row in range(history.length)}
    assert context.room == context.size - len(cells) >= 0
    if keeper := ledger.keeper:
        trails = [history.trail for history in histories]
        for pool, tables in (keeper.pages, [t.pages for t in trails]), (keeper.slots, [t.slots for t in trails]):
            holders = Counter(number for table in tables for number in table if number)
            assert {number: count for number, count in enumerate(pool.holders.tolist()) if number and count} == holders
            assert pool.free == len(pool.holders) - 1 - len(holders)
        for trail in trails:
            assert len(trail.lasting) <= context.snapshots
            assert np.count_nonzero(trail.pages) <= keeper.reach.pages * (1 + len(trail.snapshots))


def batch_of(rows):
    """One sequence's rows as a batch that spells everything out."""
    batch = Batch()

    def kind(numbered):
        index, row = numbered
        whole = row.end > index + 1 or (index > 0 and rows[index - 1].end == row.end)
        return isinstance(row.content, int), row.end if whole else None

    for (is_token, end), group in groupby(enumerate(rows), kind):
        content, positions, tags, _ = zip(*(row for _, row in group), strict=True)
        given = {"tokens" if is_token else "embeddings": content}
        batch.add(**given, positions=positions, tags=tags, causal=end is None, outputs="all")
    return batch


class Machine(RuleBasedStateMachine):
    """`recompute(rows)` gives the logits and hidden states of every row of a sequence, computed afresh.

    `cramped` says that the context may run out of slots or window pages before it runs out of rows.
    """

    def __init__(self, context, recompute, cramped=False):
        super().__init__()
        states, self.cramped = context.description.states, cramped
        self.fades = any(isinstance(state, Recurrent) or state.window for state in states)
        # Where each sequence must be able to go back to: for good, and until its next decode.
        self.promised = {seq: (set(), set()) for seq in range(SEQUENCES)}
        self.context, self.recompute, self.model = context, recompute, context.description
        self.rows = {seq: [] for seq in range(SEQUENCES)}
        self.folder, self.saved = tempfile.TemporaryDirectory(), None
        self.path = Path(self.folder.name) / "a sequence.plait"
        self.random = np.random.default_rng(0)

    def add(self, batch, rows, seq, shared, count, embedded, causal, explicit, outputs, snapshots):
        """Append a span to the batch and to `rows`. Returns the sequence and rows that its results should match."""
        length = len(rows[seq])
        sharers = [seq, *(other for other in rows if shared and other != seq and len(rows[other]) == length)]
        starts = [max((max(row.position[:3]) + 1 for row in rows[other]), default=0) for other in sharers]
        if embedded:
            data = self.random.normal(size=(count, self.model.input_width)).astype(np.float32)
            contents = list(map(tuple, data.tolist()))
        else:
            contents = data = self.random.integers(self.model.vocab_size, size=count).tolist()
        tags = self.random.integers(max(self.model.tag_count, 1), size=count).tolist()
        positions, p = None, max(starts)
        if explicit and self.model.multi_axis and embedded:
            positions = [(p, p + i // 3, p + i % 3, 0) for i in range(count)]
        elif explicit:
            stride = 2 if self.model.multi_axis else 1
            positions = [(q, q, q, 0) for q in range(p, p + count * stride, stride)]
        for other, start in zip(sharers, starts, strict=True):
            placed = positions or [(q, q, q, 0) for q in range(start, start + count)]
            ends = range(length + 1, length + count + 1) if causal else [length + count] * count
            rows[other] = rows[other] + list(map(Row, contents, placed, tags, ends))
        given = {"embeddings" if embedded else "tokens": data}
        if isinstance(snapshots, list):
            snapshots = [number % (count + 1) if causal else number % 2 * count for number in snapshots]
        batch.add(
            **given, seq=sharers, causal=causal, positions=positions, tags=tags, outputs=outputs, snapshots=snapshots
        )
        new = list(range(length, length + count))
        return seq, new, {"all": new, "last": new[-1:], "first": new[:1], "none": []}[outputs]

    def build(self, drawn):
        batch, rows = Batch(), dict(self.rows)
        wanted = []
        for span in drawn:
            fields = (span[name] for name in ("seq", "shared", "rows", "embedded", "causal", "explicit", "outputs"))
            wanted.append(self.add(batch, rows, *fields, span.get("snapshots")))
        return batch, rows, wanted

    def asked(self, batch):
        """The lasting and the passing snapshots that a batch asks of each of its sequences."""
        asked, lengths = {}, {seq: len(rows) for seq, rows in self.rows.items()}
        for span in batch.spans:
            every = range(span.rows + 1) if span.causal else (0, span.rows)
            for seq in span.seqs:
                rows = asked.setdefault(seq, (set(), set()))[span.snapshots == "all"]
                rows |= {lengths[seq] + count for count in (every if span.snapshots == "all" else span.snapshots)} - {0}
                lengths[seq] += span.rows
        return asked

    @initialize(span=spans, ends=st.lists(st.integers(-3, 40), max_size=SEQUENCES - 1))
    def share_a_prompt(self, span, ends):
        """Left to chance, sequences would seldom hold different parts of one page."""
        self.decode([span | {"seq": 0, "shared": False, "rows": span["rows"] + 30, "causal": True}], "none")
        for other, end in enumerate(ends, 1):
            self.copy_prefix(0, other, end)

    @rule(drawn=st.lists(spans, min_size=1, max_size=4), hidden=st.sampled_from(["none", "outputs", "all"]))
    def decode(self, drawn, hidden):
        batch, rows, wanted = self.build(drawn)
        asked, most = self.asked(batch), self.context.snapshots
        snapshots = sum(len(lasting | passing) for lasting, passing in asked.values())
        promised = self.context.fits({seq: len(rows[seq]) - len(self.rows[seq]) for seq in rows}, snapshots)
        try:
            result = self.context.decode(batch, hidden=hidden)
        except NoRoomError:
            assert not promised or (self.cramped and not all(span.causal for span in batch.spans))
            assert self.cramped or sum(map(len, rows.values())) > self.context.size
            return
        except BatchError:
            assert self.fades and any(len(lasting) > most for lasting, _ in asked.values())
            return
        self.rows = rows
        for seq, (lasting, passing) in asked.items():
            # Once a sequence has too many, only the latest batch's are sure to be kept.
            kept = lasting | self.promised[seq][0]
            crowded = len(self.context._ledger.history(seq).trail.lasting) == most
            self.promised[seq] = (lasting if crowded else kept, passing)
        fresh = {seq: self.recompute(rows[seq]) for seq in {seq for seq, _, _ in wanted}}
        assert np.array_equal(result.logits, np.concatenate([fresh[seq][0][out] for seq, _, out in wanted]))
        if hidden != "none":
            states = [fresh[seq][1][new if hidden == "all" else out] for seq, new, out in wanted]
            assert np.array_equal(result.hidden, np.concatenate(states))

    @rule(drawn=st.lists(spans, min_size=1, max_size=2))
    def refused_decode(self, drawn):
        batch, _, _ = self.build(drawn)
        # Positions cannot start again, which is found only after the spans before have been given pages.
        for _ in range(2):
            batch.add(tokens=[0, 0], seq=drawn[0]["seq"], positions=[0, 1])
        with pytest.raises((BatchError, NoRoomError)):
            self.context.decode(batch)

    @rule(drawn=st.lists(spans, min_size=1, max_size=3))
    def failed_decode(self, drawn):
        """Every micro-batch is computed, and then the call fails."""
        with (
            mock.patch("plait.runtime.context.Result", side_effect=KeyboardInterrupt),
            pytest.raises((KeyboardInterrupt, BatchError, NoRoomError)),
        ):
            self.context.decode(self.build(drawn)[0])

    def cut(self, source, target, rows, call):
        """Negative `rows` count from the end."""
        stored = self.rows[source]
        rows = rows if rows >= 0 else max(len(stored) + rows, 0)
        possible = {n for n in range(min(rows, len(stored)) + 1) if n == 0 or stored[n - 1].end == n}
        sure = possible & {0, len(stored)}.union(*self.promised[source]) if self.fades else possible
        nearest = self.context.cut_point(source, rows)
        assert nearest in possible and nearest >= max(sure)
        if nearest < min(rows, len(stored)):
            with pytest.raises(RollbackError):
                call(rows)
            if not self.fades:
                return
        call(rows if nearest == len(stored) else nearest)
        self.rows[target] = stored[:nearest]
        self.promised[target] = tuple({row for row in kept if row <= nearest} for kept in self.promised[source])

    @rule(seq=seqs, start=cuts)
    def remove(self, seq, start):
        self.cut(seq, seq, start, lambda rows: self.context.remove(seq, start=rows))

    @rule(source=seqs, other=seqs, end=cuts)
    def copy_prefix(self, source, other, end):
        self.cut(source, other, end, lambda rows: self.context.copy(source, other, end=rows))

    @rule(source=seqs, other=seqs)
    def copy(self, source, other):
        self.context.copy(source, other)
        self.rows[other], self.promised[other] = self.rows[source], self.promised[source]

    @rule(seq=seqs)
    def save(self, seq):
        self.context.save(self.path, seq=seq)
        self.saved, self.saved_snapshots = self.rows[seq], self.promised[seq][0]

    @precondition(lambda self: self.saved is not None)
    @rule(seq=seqs)
    def load(self, seq):
        rows = self.rows | {seq: self.saved}
        try:
            self.context.load(self.path, seq=seq)
        except NoRoomError:
            assert self.cramped or sum(map(len, rows.values())) > self.context.size
        else:
            self.rows, self.promised[seq] = rows, (self.saved_snapshots, set())

    @invariant()
    def books_balance(self):
        assert [self.context.length(seq) for seq in self.rows] == [len(rows) for rows in self.rows.values()]
        check_pages(self.context)

    def teardown(self):
        self.folder.cleanup()
        # One more row for each sequence reads all that it stored, shared rows included.
        for seq in self.rows:
            last = {"seq": seq, "shared": False, "rows": 1, "embedded": False, "causal": True, "explicit": False}
            self.decode([last | {"outputs": "last"}], "none")
            self.remove(seq, 0)
        assert self.context.room == self.context.size
        assert self.context._ledger.pool.free == self.context._ledger.pages
        check_pages(self.context)


def run_machine(make, examples):
    limits = settings(
        max_examples=examples,
        stateful_step_count=25,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(make, settings=limits)
