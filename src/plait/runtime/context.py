"""A model's memory for many sequences, and the one call that computes rows."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from plait.adapter import Adapter, Changes, Mix
from plait.backends.base import Backend, Storage
from plait.batch import Batch, Span
from plait.errors import InputError, LostError, NoRoomError, PlaitError, UnsupportedError
from plait.formats.files import Reader
from plait.graph.state import PAGE, Paged
from plait.memory.ledger import Draft, Ledger
from plait.memory.trail import MAX_SNAPSHOTS, Reach
from plait.models.description import Description
from plait.models.trunk import Hidden
from plait.quant.layouts import Layout
from plait.runtime import saved
from plait.runtime.adapted import AdaptedPrograms, Columns, with_scales
from plait.runtime.ahead import Ahead
from plait.runtime.capacity import MIN_SLOTS, Budget, kv_layout
from plait.runtime.checks import Rules, whole
from plait.runtime.execute import Program, Result
from plait.runtime.place import place, rounds
from plait.runtime.shortlist import narrowed, renumbered, shortened, unpacked
from plait.runtime.split import split
from plait.runtime.steps import MicroBatch, assemble
from plait.runtime.trails import with_trails

# Row numbers must stay well inside int32.
MAX_SIZE = 2**30
MAX_SEQUENCES = 2**16
MAX_SLOTS = 2**20

# What a program computes: `decode`'s hidden, taps, logits, shortlist and head_rows.
Wanted = tuple[Hidden, tuple[int, ...], bool, bool, int | None]


class Context:
    """Sequences numbered from 0, in one pool of pages. Calls from several threads take turns.

    A call that raises, or is interrupted, leaves the sequences as they were, except that `LostError` empties them all.

    Args:
        size: The most rows over all sequences. It defaults to the trained length, and is capped by free memory.
        micro_batch: The most rows computed at once, except that a bidirectional span is never cut.
        kv_type: How keys and values are rounded: "F16" or "Q8_0".
        sequences: How many sequence ids there are.
        slots: For a windowed or recurrent model, how many sequence ends and snapshots there is room for. It defaults
            to three for each sequence and 16 more, and is capped by free memory.
        share: The part of free memory that it may take.
        notify: Is told when free memory caps the size or the slots.
    """

    def __init__(
        self,
        description: Description,
        backend: Backend,
        *,
        size: int | None = None,
        micro_batch: int = 512,
        kv_type: str | Layout = "F16",
        sequences: int = 256,
        slots: int | None = None,
        share: float = 1.0,
        notify: Callable[[str], None] | None = None,
    ) -> None:
        states = description.states
        self.micro_batch = whole("micro_batch", micro_batch, 1, MAX_SIZE)
        self.sequences = whole("sequences", sequences, 1, MAX_SEQUENCES)
        self.kv_type = kv_layout(kv_type, states)
        if size is None:
            # An encoder's pages serve one micro-batch at a time.
            size = min(max(description.usual_size, 1 if description.causal else self.micro_batch), MAX_SIZE)
        size = whole("size", size, 1, MAX_SIZE)
        slots = 3 * self.sequences + 2 * MAX_SNAPSHOTS if slots is None else whole("slots", slots, MIN_SLOTS, MAX_SLOTS)
        budget = Budget(states, self.kv_type, description.causal, self.micro_batch)
        capacity = budget.divide(size, self.sequences, slots, int(backend.free_bytes() * share), notify)
        self.size, pages, self.slots, allowance = capacity
        # The most lasting snapshots that a sequence keeps: none for a model that needs none.
        self.snapshots = allowance.snapshots if allowance else 0
        self.description = description.for_size(self.size)
        self.rules = Rules(description, self.sequences)
        self._empty = partial(Ledger, self.size, pages, allowance)
        self._ledger = self._empty()
        pools = (allowance.pages + 1, allowance.slots + 1) if allowance else (0, 0)
        self._storage: Storage | None = backend.storage(states, pages, self.kv_type, *pools)
        self._programs: dict[Wanted, Program] = {}
        self._drafts: dict[tuple[int, bool], Program] = {}
        self._adapted = AdaptedPrograms()
        self.shortlists = backend.remote and description.generates
        self.accelerated = backend.accelerated
        self._lock = threading.Lock()

    def decode(
        self,
        batch: Batch,
        *,
        hidden: Hidden = "none",
        taps: Iterable[int] = (),
        logits: bool = True,
        shortlist: bool = False,
        head_rows: int | None = None,
    ) -> Result:
        """Compute every row of a batch, and append the rows to their sequences.

        Args:
            hidden: The rows whose final hidden states are wanted: "none", "outputs" or "all".
            taps: Layers whose inputs are wanted.
            logits: False skips the output head.
            shortlist: The 128 largest logits of each row will do. A GPU then returns those, and `Result.tokens`.
            head_rows: Compute the logits of only this many tokens, from token 0 on.
        """
        if not isinstance(batch, Batch):
            raise InputError(f"decode takes a plait.Batch, not {type(batch).__name__}")
        if not isinstance(hidden, str) or hidden not in ("none", "outputs", "all"):
            raise InputError(f'hidden must be "none", "outputs" or "all", not {hidden!r}')
        layers = self._tapped(taps)
        spans = tuple(batch.spans)
        self.rules.check_contents(spans)
        shortlist = bool(shortlist and logits and self.shortlists)
        head_rows = None if head_rows is None else whole("head_rows", head_rows, 1)
        with self._computing():
            program, columns = self._program((hidden, layers, bool(logits), shortlist, head_rows), spans)
            if self.rules.causal:
                budget = program.micro_batch(spans, self.micro_batch)
                draft, micro_batches = self._plan(list(enumerate(spans)), budget, columns)
            else:
                draft, micro_batches = None, self._plan_without_memory(spans, columns)
            found = program.run(micro_batches)
            tapped = {layer: found[f"tap.{layer}"] for layer in layers}
            result = Result(found.get("logits"), None if hidden == "none" else found["hidden"], tapped)
            if shortlist:
                result = unpacked(result)
            if draft is not None:
                self._ledger.commit(draft)
            return result

    @contextmanager
    def ahead(self) -> Iterator[Ahead]:
        """Let the model's drafting head run past the sequences' ends. Its rows need room, and are dropped at the exit.

        This holds the context's turn, so inside it call nothing of the context but `length`.
        """
        if (head := self.description.head) is None:
            raise UnsupportedError("this model has no drafting head")
        # Most heads touch neither window pages nor slots, and then they take none.
        windowed = any(isinstance(state, Paged) and state.window for graph in head.drafts for state in graph.states)
        unfinished = 0

        def plan(spans: Sequence[Span]) -> list[MicroBatch]:
            nonlocal unfinished
            self.rules.check_contents(spans)
            unfinished += 1
            micro_batches = self._placed(list(enumerate(spans)), draft, self.micro_batch, {}, windowed)
            unfinished -= 1
            for micro_batch in micro_batches if head.blind else ():
                micro_batch.step.ends[:] = micro_batch.step.indices
            return micro_batches

        def run(micro_batches: Sequence[MicroBatch], number: int, shortlist: bool) -> Result:
            key = number, shortlist = min(number, len(head.drafts) - 1), shortlist and self.shortlists
            if key not in self._drafts:
                graph = head.drafts[number]
                self._drafts[key] = Program(shortened(graph) if shortlist else graph, self._open_storage())
            found = self._drafts[key].run(micro_batches)
            result = Result(found["logits"], found.get("hidden"), {})
            return renumbered(unpacked(result) if shortlist else result, head.tokens)

        with self._computing():
            self._open_storage()
            draft = self._ledger.draft()
            try:
                yield Ahead(plan, run)
            finally:
                if not (windowed or unfinished):
                    self._ledger.withdraw(draft)

    def prepare(self) -> None:
        """Build the program of a plain `decode` now, so that the first prompt's time includes no compiling."""
        with self._computing():
            self._program(("none", (), True, False, None), ())

    def length(self, seq: int = 0) -> int:
        """The rows that a sequence holds."""
        return self._ledger.history(self._sequence(seq)).length

    def cut_point(self, seq: int, rows: int) -> int:
        """The nearest row, at or before `rows`, where `remove` and `copy` can cut a sequence."""
        ledger = self._ledger
        return ledger.history(self._sequence(seq)).cut_point(whole("rows", rows), ledger.reach)

    @property
    def room(self) -> int:
        """The rows that are left of `size`. Rows that sequences share count once."""
        with self._lock:
            return self._ledger.room

    @property
    def pages_held(self) -> int:
        with self._lock:
            return self._ledger.pool.held

    def fits(self, new_rows: Mapping[int, int], snapshots: int = 0) -> bool:
        """Whether there is surely room for a batch that gives these sequences that many rows, and takes `snapshots`."""
        if not isinstance(new_rows, Mapping):
            raise InputError(f"fits takes a dict of rows by sequence, not {type(new_rows).__name__}")
        checked = {self._sequence(seq): whole("rows", rows) for seq, rows in new_rows.items()}
        with self._lock:
            return self._ledger.fits(checked, whole("snapshots", snapshots))

    def remove(self, seq: int, start: int = 0) -> None:
        """Drop a sequence's rows from number `start` on, if it has any."""
        seq, start = self._sequence(seq), whole("start", start)
        with self._lock:
            draft = self._ledger.draft()
            draft.cut(seq, start)
            self._ledger.commit(draft)

    def copy(self, source: int, target: int, end: int | None = None) -> None:
        """Replace `target` with `source`, or with its first `end` rows. They share pages, so this takes no room."""
        source, target = self._sequence(source), self._sequence(target)
        with self._lock:
            history = self._ledger.history(source)
            if end is not None:
                history = history.prefix(whole("end", end), self._ledger.reach)
            draft = self._ledger.draft()
            draft.assign(target, history)
            self._ledger.commit(draft)

    def save(self, path: str | os.PathLike[str], seq: int = 0) -> None:
        """Write a sequence to a file, which is replaced whole or not at all."""
        seq, target, form = self._sequence(seq), _path(path), self._format()
        with self._computing():
            saved.save(target, form, self._ledger.history(seq), self._open_storage())

    def load(
        self, path: str | os.PathLike[str], seq: int = 0, *, adapters: Mapping[Adapter, float] | Mix | None = None
    ) -> None:
        """Replace a sequence with one that was saved from the same model, with the same `kv_type`.

        `adapters` must be those that its last row was computed with, in content and in scale.
        """
        seq, reader, form = self._sequence(seq), Reader(_path(path)), self._format()
        file = saved.SavedFile(reader, form)
        file.check_adapters(Mix.of(adapters).key)
        with self._computing():
            storage, ledger = self._open_storage(), self._ledger
            before, draft = ledger.history(seq), ledger.draft()
            draft.cut(seq, 0)
            room = min(self.size - draft.rows, (ledger.pages - draft.pool.held) * PAGE)
            if file.rows > room:
                raise NoRoomError(f"no room in memory: {path} has {file.rows} rows, and {room} are free")
            outline = file.outline
            after = draft.restore(seq, file.rows, file.marks, outline.window, outline.snapshots, file.switches)
            # Where there is no room for both, the new rows go over the old.
            with saved.backup(form, storage, before, after) as restore:
                try:
                    file.transfer(storage, after)
                    ledger.commit(draft)
                except BaseException:
                    if ledger.history(seq) is before:
                        restore()
                    raise

    def close(self) -> None:
        """Let go of the memory, once any running call has ended. Afterwards `decode`, `save` and `load` raise."""
        with self._lock:
            self._storage = None
            self._programs.clear()
            self._drafts.clear()
            self._adapted.clear()
            self._ledger = Ledger(0, 0)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """A turn in which the storage is used."""
        with self._lock:
            try:
                yield
            except LostError:
                self._ledger = self._empty()
                raise

    def _plan(self, spans: Sequence[tuple[int, Span]], budget: int, columns: Columns) -> tuple[Draft, list[MicroBatch]]:
        draft = self._ledger.draft()
        return draft, self._placed(spans, draft, budget, columns, draft.keeper is not None)

    def _placed(
        self, spans: Sequence[tuple[int, Span]], draft: Draft, budget: int, columns: Columns, trails: bool
    ) -> list[MicroBatch]:
        """Everything that can be refused happens here, before a row is computed."""
        ledger = self._ledger
        try:
            placed = place(spans, draft, self.rules)
            ledger.check(draft)
        except NoRoomError:
            rows, free = sum(span.rows for _, span in spans), ledger.room
            counts = f"the batch has {rows} rows, and {free} of the context's {self.size} are free"
            why = ", less those that partly filled pages take" if rows <= free else ""
            raise NoRoomError(f"no room in memory: {counts}{why}") from None
        micro_batches = []
        for pieces in split(placed, budget):
            micro_batch = assemble(placed, pieces, self.rules.input_width)
            if columns:
                micro_batch = with_scales(micro_batch, placed, pieces, columns)
            micro_batches.append(with_trails(micro_batch, placed, pieces, draft) if trails else micro_batch)
        return micro_batches

    def _plan_without_memory(self, spans: Sequence[Span], columns: Columns) -> list[MicroBatch]:
        # No round is committed, so each starts with every page free.
        runs = rounds(spans, min(self.micro_batch, self.size))
        return [micro_batch for run in runs for micro_batch in self._plan(run, MAX_SIZE, columns)[1]]

    def _program(self, wanted: Wanted, spans: Sequence[Span]) -> tuple[Program, Columns]:
        if mixes := [span.adapters for span in spans if span.adapters is not None]:
            return self._adapted.get(wanted, mixes, partial(self._lowered, wanted))
        if wanted not in self._programs:
            self._programs[wanted] = self._lowered(wanted)
        return self._programs[wanted], {}

    def _lowered(self, wanted: Wanted, adapters: Sequence[Changes] = ()) -> Program:
        (hidden, taps, logits, shortlist, head_rows), storage = wanted, self._open_storage()
        graph = self.description.graph(hidden, taps, logits, adapters)
        if not graph.outputs.keys() & {"logits", "hidden"}:
            # A graph holds only what its outputs need, and every layer must run to fill its memory.
            graph = self.description.graph("outputs", taps, logits, adapters)
        if head_rows and logits and self.description.generates:
            graph = narrowed(graph, head_rows)
        return Program(shortened(graph) if shortlist else graph, storage)

    def _tapped(self, taps: Iterable[int]) -> tuple[int, ...]:
        if not isinstance(taps, Iterable):
            raise InputError(f"taps must be a list of layer numbers, not {taps!r}")
        return tuple(sorted({whole("a tapped layer", tap, 0, self.description.layers - 1) for tap in taps}))

    def _format(self) -> saved.Format:
        self._open_storage()  # a closed context need not wait for the fingerprint
        description = self.description
        if not description.causal:
            raise UnsupportedError(f"{description.architecture} is an encoder, which keeps no memory to save or load")
        reach = self._ledger.reach or Reach(window=0, recurrent=False)
        states, head = description.trunk_states, description.head
        drafter = (head.fingerprint() if head else "", description.states[len(states) :])
        return saved.Format(description.architecture, description.fingerprint, self.kv_type, states, reach, *drafter)

    def _open_storage(self) -> Storage:
        if self._storage is None:
            raise PlaitError("this context, or its model, is closed")
        return self._storage

    def _sequence(self, seq: int) -> int:
        return whole("a sequence id", seq, 0, self.sequences - 1)


def _path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"{path!r} is not a path")
    return Path(os.path.expanduser(path))
