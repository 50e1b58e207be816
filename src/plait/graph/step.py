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
