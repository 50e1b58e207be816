"""One micro-batch, as the arrays that a backend reads."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Step:
    """A flat list of rows, already checked. All arrays are C-contiguous.

    The rows form runs: consecutive rows of the step that are consecutive rows of one sequence. Row `indices[r]` of
    run k's sequence is stored in page `pages[runs[k, 2] + indices[r] // PAGE]`.

    A row takes its recurrent state from slot `slots[r, 0]` and leaves it in `slots[r, 1]`, which may be the same.
    Within a run each row reads the slot that the row before wrote, so a slot that a run moves on from is a snapshot,
    and must be left whole. Slot 0 holds zeros and is never written. No run touches a slot that another writes.
    """

    tokens: Ints  # [rows]; -1 - i stands for embeddings[i]
    embeddings: NDArray[np.float32]  # [embedding rows, input width]
    positions: Ints  # [rows, 4]
    tags: Ints  # [rows]
    indices: Ints  # [rows]: the row's number in its sequence
    ends: Ints  # [rows]: it sees its sequence's rows before this one; never falls within a run
    runs: Ints  # [runs, 3]: first row, row count, where its sequence's page table starts in `pages`
    pages: Ints  # the page tables, end to end
    outputs: Ints  # [output rows], ascending; may be empty
    # For states with a window, unless `pages` serves them too. It is laid out alike, with 0 for pages out of sight.
    window_pages: Ints | None = None
    slots: Ints | None = None  # [rows, 2], if the model has recurrent state
    scales: NDArray[np.float32] | None = None  # [rows, adapters], if the graph has adapters
