"""Ops that embed the last few tokens of a sequence together, through a hash."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from plait.graph.ops import Node, require, require_shape
from plait.quant.tensor import Tensor

# Up to here, a float32 holds a token exactly.
MAX_TOKEN = 2**24
MAX_NGRAM_WIDTH = 1024


@dataclass(frozen=True, eq=False, repr=False)
class Tokens(Node):
    """Each row's token, `count` times over. An embedding row has `stand_in`."""

    count: int
    stand_in: int
    by: ClassVar[str] = "token"

    @cached_property
    def width(self) -> int:
        return self.count


@dataclass(frozen=True, eq=False, repr=False)
class Ngrams(Node):
    """A row of `table` for each head, side by side. `recent` is this row's token and those before it, newest first.

    An earlier token that is `end` hides those before it, which then count as `end` too. The heads come in equal runs,
    for n = 2, 3 and so on. A head's row is its offset plus, modulo its size, the xor of n tokens times their
    multipliers, in 63 bits.
    """

    recent: Node
    table: Tensor
    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    end: int

    def check(self) -> None:
        table, length = self.table, len(self.multipliers)
        require_shape(table, table.rows, table.width)
        require(table.width <= MAX_NGRAM_WIDTH and table.rows < 2**31, f"{table.name} is too large")
        fits = self.recent.width == length > 1 and len(self.sizes) == len(self.offsets) == (length - 1) * self.each
        require(fits, f"{len(self.sizes)} heads cannot share n-grams of up to {length} tokens")
        require(all(0 <= factor < 2**63 for factor in self.multipliers), "an n-gram multiplier is out of range")
        for size, offset in zip(self.sizes, self.offsets, strict=True):
            require(0 <= offset < offset + size <= table.rows, f"{table.name} has no {size} rows from {offset} on")

    @property
    def each(self) -> int:
        """The heads for each n."""
        return len(self.sizes) // (len(self.multipliers) - 1)

    @cached_property
    def width(self) -> int:
        return len(self.sizes) * self.table.width
