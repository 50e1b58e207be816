"""A drafting head: a second network that rides on the trunk, and keeps its memory in the trunk's pages.

`follow` is traced into every graph of the trunk, so the head's memory is written in the same steps and at the same
rows. Prefix hits, copies, cuts and saves then need no word about it. Drafting runs graphs of its own, on rows past a
sequence's end, which the trunk's next step overwrites.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.graph.graph import Graph
from plait.graph.ops import Node, Remember


class Seen(NamedTuple):
    """What the trunk shows a head, for every row of a step."""

    rows: Node  # a token's embedding, or an embedding row without its deepstack columns
    taps: Sequence[Node]  # each layer's input, and then the last one's output
    hidden: Node  # as `decode` returns it


@dataclass(frozen=True)
class Head:
    """Its states are `Paged`, with layer numbers past the trunk's. A window may be no wider than the trunk's widest."""

    follow: Callable[[Seen], Sequence[Remember]]
    # Each gives "logits" for the output rows. Draft n runs graph n, or the last if there are fewer.
    drafts: Sequence[Graph]
    fingerprint: Callable[[], str]  # tells whose memory a saved sequence holds
    # False says that `follow` reads neither `hidden` nor the last tap, so the last layer may still drop rows early.
    reads_hidden: bool = True
    blind: bool = False  # a drafted row attends only to rows before it, as it writes no keys of its own
    tokens: NDArray[np.intp] | None = None  # the token that each logit is for, if it has a vocabulary of its own
    # If it drafts a block of rows at once: their number, and the token that stands in those to be guessed.
    block: int = 0
    mask_token: int = 0


def memories(result: Node) -> list[Remember]:
    """Every write on the way to a result. As a graph's effects, they compute no more of a block than its keys need."""
    return [node for node in Graph({"": result}).nodes if isinstance(node, Remember)]
