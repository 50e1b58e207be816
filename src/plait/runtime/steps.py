"""Turn a micro-batch of placed spans into the arrays that a backend reads."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.batch import token_positions
from plait.graph.step import Step
from plait.runtime.place import Placed, joins
from plait.runtime.split import Piece


class MicroBatch(NamedTuple):
    copies: list[tuple[int, int, bool]]  # pages to copy before the step, as `Storage.copy` takes them
    step: Step
    shown: NDArray[np.bool_] | None  # the rows that are not silent, unless all are

    def result_rows(self, cropped: bool) -> int:
        if cropped:
            return len(self.step.outputs)
        return len(self.step.tokens) if self.shown is None else int(self.shown.sum())


def assemble(placed: Sequence[Placed], pieces: Sequence[Piece], input_width: int) -> MicroBatch:
    # Generation is many spans of one plain token. Those touch only lists here, as a NumPy call costs a microsecond.
    tokens, pages = array("i"), array("i")
    indices: list[int] = []
    times: list[int] = []
    runs: list[int] = []
    outputs: list[int] = []
    copies: list[tuple[int, int, bool]] = []
    embeddings: list[NDArray[np.float32]] = []
    unusual: list[tuple[Placed, slice, slice]] = []
    embedded, previous = 0, None
    for number, start, stop in pieces:
        item, row, count = placed[number], len(tokens), stop - start
        span = item.span
        if span.tokens is not None:
            tokens += span.tokens if count == item.rows else span.tokens[start:stop]
        elif span.embeddings is not None:
            tokens.extend(range(-1 - embedded, -1 - embedded - count, -1))
            embeddings.append(span.embeddings[start:stop])
            embedded += count
        indices += range(item.index + start, item.index + stop)
        times += range(item.position + start, item.position + stop) if item.positions is None else [0] * count
        if previous is not None and joins(previous, span):
            runs[-2] += count
            del pages[runs[-1] :]
        else:
            runs += (row, count, len(pages))
        pages += item.pages
        previous = span
        if item.copy and start == 0:
            copies.append((*item.copy, False))
        if not item.silent:
            if span.outputs == "all":
                outputs += range(row, row + count)
            elif span.outputs == "last" and stop == item.rows:
                outputs.append(row + count - 1)
            elif span.outputs == "first" and start == 0:
                outputs.append(row)
        if item.silent or not item.causal or item.positions is not None or span.tags is not None:
            unusual.append((item, slice(start, stop), slice(row, row + count)))

    row_numbers = np.array(indices, np.int32)
    step = Step(
        tokens=np.frombuffer(tokens, np.int32),
        embeddings=np.concatenate(embeddings) if embeddings else np.empty((0, input_width), np.float32),
        positions=token_positions(times),
        tags=np.zeros(len(tokens), np.int32),
        indices=row_numbers,
        ends=row_numbers + 1,
        runs=np.array(runs, np.int32).reshape(-1, 3),
        pages=np.frombuffer(pages, np.int32),
        outputs=np.array(outputs, np.int32),
    )
    return MicroBatch(copies, step, _fill_in(step, unusual))


def _fill_in(step: Step, unusual: Sequence[tuple[Placed, slice, slice]]) -> NDArray[np.bool_] | None:
    """Overwrite the defaults, given each span's own rows and their place in the step. Returns the rows shown."""
    shown = None
    for item, own, rows in unusual:
        if item.positions is not None:
            step.positions[rows] = item.positions[own]
        if item.span.tags is not None:
            step.tags[rows] = item.span.tags[own]
        if not item.causal:
            step.ends[rows] = item.index + item.rows
        if item.silent:
            shown = np.ones(len(step.tokens), np.bool_) if shown is None else shown
            shown[rows] = False
    return shown
