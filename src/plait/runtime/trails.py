"""Give a micro-batch its window pages and slots. They are given step by step, so that a long batch reuses them."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from plait.memory.keeper import Stride
from plait.memory.ledger import Draft
from plait.runtime.place import Placed
from plait.runtime.split import Piece
from plait.runtime.steps import MicroBatch


def with_trails(micro_batch: MicroBatch, placed: Sequence[Placed], pieces: Sequence[Piece], draft: Draft) -> MicroBatch:
    keeper, step = draft.keeper, micro_batch.step
    assert keeper is not None
    tables = {first: table for first, _, table in step.runs.tolist()}
    pages = np.zeros_like(step.pages) if keeper.reach.window else None
    reads: list[int] = []
    writes: list[int] = []
    copies = list(micro_batch.copies)
    row = table = 0
    for number, start, stop in pieces:
        places = draft.advance(_stride(placed[number], start, stop))
        table = tables.get(row, table)
        if pages is not None:
            # The pieces of one run share a table, and an earlier one sees pages that a later one has let go of.
            own = pages[table : table + len(places.pages)]
            np.maximum(own, np.frombuffer(places.pages, np.int32), out=own)
        if places.copy:
            copies.append((*places.copy, True))
        reads += places.slots[:-1]
        writes += places.slots[1:]
        row += stop - start
    keeper.end_step()
    slots = np.array([reads, writes], np.int32).T.copy() if reads else None
    return MicroBatch(copies, replace(step, window_pages=pages, slots=slots), micro_batch.shown)


def _stride(item: Placed, start: int, stop: int) -> Stride:
    asked = item.span.snapshots
    if isinstance(asked, str):
        counts: Sequence[int] = range(start, stop + 1) if item.causal else (start, stop)
    else:
        counts = asked and asked[bisect_left(asked, start) : bisect_right(asked, stop)]
    snapshots = [item.index + count for count in counts]
    forks = item.copy is not None and start == 0
    return Stride(item.seqs, item.index + start, item.index + stop, forks, snapshots, asked != "all")
