"""The splitter: from spans and a row budget to micro-batches."""

from collections.abc import Sequence
from typing import Protocol

# A span's number, and the start and stop of some of its rows.
Piece = tuple[int, int, int]


class Splittable(Protocol):
    rows: int
    causal: bool
    # The number of a span that must be finished in an earlier micro-batch, or -1.
    after: int


def split(spans: Sequence[Splittable], budget: int) -> list[list[Piece]]:
    """Micro-batches of at most `budget` rows, which joined give the spans' rows in order.

    A bidirectional span is never cut. One that is longer than the budget gets a micro-batch to itself.
    """
    micro_batches: list[list[Piece]] = []
    pieces: list[Piece] = []
    left = 0
    for number, span in enumerate(spans):
        if (not span.causal and span.rows > left) or (pieces and span.after >= pieces[0][0]):
            left = 0
        start = 0
        while start < span.rows:
            if left <= 0:
                pieces, left = [], budget
                micro_batches.append(pieces)
            stop = start + left if span.causal and start + left < span.rows else span.rows
            pieces.append((number, start, stop))
            left -= stop - start
            start = stop
    return micro_batches
