"""Give each span its rows, positions and pages, in a draft of the memory."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plait.batch import Span, token_positions
from plait.errors import BatchError
from plait.memory.history import EMPTY
from plait.memory.ledger import Draft
from plait.runtime.checks import Rules


@dataclass(slots=True)
class Placed:
    """A span, as computed for sequences that have one history."""

    span: Span
    seqs: tuple[int, ...]
    rows: int
    causal: bool
    after: int  # the placed span that writes the source of `copy`, or the slot that it starts from; or -1
    index: int  # the first row's number in its sequence
    position: int  # the first row's position, unless `positions` has them all
    positions: NDArray[np.int32] | None
    pages: "array[int]"
    copy: tuple[int, int] | None  # pages to copy first: source, target
    silent: bool  # the span is computed again, for another history, and gives no results


def place(spans: Iterable[tuple[int, Span]], draft: Draft, rules: Rules) -> list[Placed]:
    """Append numbered spans, whose contents have been checked, to the draft."""
    placed: list[Placed] = []
    started: set[int] = set()
    # The placed span that last wrote each page at the end of shared rows.
    writers: dict[int, int] = {}
    # Where there is recurrent state, the placed span that last wrote each sequence's.
    latest: dict[int, int] | None = {} if draft.keeper and draft.keeper.reach.recurrent else None
    for number, span in spans:
        causal = rules.causal if span.causal is None else span.causal
        adapters = b"" if span.adapters is None else span.adapters.key
        groups = (span.seqs,) if len(span.seqs) == 1 else _groups(number, span.seqs, draft, can_fork=rules.causal)
        for seqs in groups:
            before = draft.histories.get(seqs[0], EMPTY)
            start = before.next_position
            positions = marks = None
            if span.positions is not None:
                positions = rules.check_positions(number, span, span.positions, before, not started.issuperset(seqs))
            elif start + span.rows > rules.position_count:
                raise rules.too_long(number, start + span.rows)
            started.update(seqs)
            if positions is not None:
                marks = before.marks_for(positions, causal)
            elif not causal:
                marks = before.marks_for(token_positions(np.arange(start, start + span.rows)), causal)
            switches = () if adapters == before.last_adapters else ((before.length, adapters),)
            history, copy = draft.extend(seqs, span.rows, marks, switches)
            after = writers.get(copy[0], -1) if copy else -1
            if len(seqs) > 1:
                writers[history.pages[-1]] = len(placed)
            if latest is not None:
                # Only within a run do rows take their turns, so a sequence's second run waits for the next step.
                if not (placed and joins(placed[-1].span, span)):
                    after = max(after, latest.get(seqs[0], -1))
                latest.update(dict.fromkeys(seqs, len(placed)))
            index, pages, silent = before.length, history.pages, seqs is not groups[0]
            placed.append(Placed(span, seqs, span.rows, causal, after, index, start, positions, pages, copy, silent))
    return placed


def joins(previous: Span, span: Span) -> bool:
    """Whether neighbouring spans make one run, which lets attention tile across them."""
    return span.seqs == previous.seqs and len(span.seqs) == 1


def _groups(number: int, seqs: Sequence[int], draft: Draft, can_fork: bool) -> tuple[tuple[int, ...], ...]:
    """Shared rows are computed once for each group of sequences whose earlier rows are in the same pages."""
    length = draft.histories.get(seqs[0], EMPTY).length
    groups: dict[bytes | int, list[int]] = {}
    for seq in seqs:
        history = draft.histories.get(seq, EMPTY)
        if history.length != length:
            lengths = f"sequence {seqs[0]} has {length} rows and sequence {seq} has {history.length}"
            raise BatchError(f"span {number}: sequences of different lengths cannot share rows; {lengths}")
        groups.setdefault(history.pages.tobytes() if can_fork else seq, []).append(seq)
    return tuple(tuple(group) for group in groups.values())


def rounds(spans: Sequence[Span], budget: int) -> Iterator[list[tuple[int, Span]]]:
    """Numbered spans in runs of whole sequences, of at most `budget` rows where the sequences allow.

    These are an encoder's micro-batches. Its layers overwrite each other's pages, so no row outlives its step.
    """
    last = {seq: number for number, span in enumerate(spans) for seq in span.seqs}
    start = closed = reach = rows = 0
    for number, span in enumerate(spans):
        rows += span.rows
        if rows > budget and closed > start:
            yield list(enumerate(spans[start:closed], start))
            start, rows = closed, sum(open_span.rows for open_span in spans[closed : number + 1])
        reach = max(reach, *(last[seq] for seq in span.seqs))
        if reach == number:
            closed = number + 1
    yield list(enumerate(spans[start:], start))
