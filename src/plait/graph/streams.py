"""Ops for a residual of several streams, which lie side by side in a row."""

from dataclasses import dataclass
from functools import cached_property

from plait.graph.ops import Node, require

MAX_STREAMS = 16


@dataclass(frozen=True, eq=False, repr=False)
class Mix(Node):
    """Cut a row into `runs` equal runs. Run j of the result is the sum over i of shares[i, j] times run i.

    `shares` is [runs, outputs] for each row. With none, the result is the runs' plain sum.
    """

    x: Node
    shares: Node | None
    runs: int

    def check(self) -> None:
        fits = self.x.width % self.runs == 0 and (not self.shares or self.shares.width % self.runs == 0)
        require(fits, f"cannot mix {self.runs} streams of {self.x.width} columns")

    @property
    def outputs(self) -> int:
        return self.shares.width // self.runs if self.shares else 1

    @cached_property
    def width(self) -> int:
        return self.x.width // self.runs * self.outputs


@dataclass(frozen=True, eq=False, repr=False)
class Shares(Node):
    """A hyper-connection's shares. `logits` are `streams` to read with, as many to write with, and a square.

    The result is sigmoid(read) + eps, then the square, balanced, then 2 * sigmoid(write). To balance it, each of its
    rows becomes its softmax plus eps. Then columns and rows in turn are divided by their sums plus eps, starting and
    ending with the columns, which are divided `rounds` times (Sinkhorn's method).
    """

    logits: Node
    streams: int
    rounds: int
    eps: float

    def check(self) -> None:
        require(self.width == (2 + self.streams) * self.streams, f"{self.width} shares for {self.streams} streams")
