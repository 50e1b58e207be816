"""The arithmetic of sparse attention: one row's query heads against a block of entries that lie anywhere.

A sparse state's page holds its entries one after another, each as GGUF would store all its keys and then its values,
so an entry is a few whole cache lines. A block of them is widened to floats once. Then a vector lane is a query head:
no two rows share any arithmetic, and a result cannot depend on how a sequence was cut.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from plait.backends.cpu.isa import Isa
from plait.backends.cpu.kernel import Kernel
from plait.backends.cpu.kernels.rows import padded
from plait.backends.cpu.kernels.segments import value_columns
from plait.backends.cpu.simd import Index, Pointer, Value, Variable, i64
from plait.graph.state import PAGE, Paged
from plait.quant.layouts import Layout

# Entries in a block. Every instruction set's `float_rows` divides it.
BLOCK = 48
# While one entry is widened, the one this many further on is fetched.
_AHEAD = 4
_LINE = 64


@dataclass(frozen=True)
class Form:
    """A sparse state, whatever its layer, with `group` query heads for each key head in panels of `lanes`."""

    state: Paged
    kv_type: Layout
    group: int
    lanes: int

    @staticmethod
    def of(state: Paged, kv_type: Layout, heads: int, isa: Isa) -> "Form":
        plain = Paged(0, state.heads, state.key_width, state.value_width, None, state.latent, True, state.every)
        group = heads // state.heads
        return Form(plain, kv_type, group, isa.lanes if group <= isa.lanes else isa.panel)

    @property
    def panels(self) -> int:
        return -(-self.group // self.lanes)

    @property
    def pitch(self) -> int:
        """The floats from one widened entry to the next. A power of two would crowd them into a few cache sets."""
        return padded(sum(self.state.stored_widths)) + _LINE // 4

    @property
    def values(self) -> int:
        """Where a widened entry's values start."""
        return 0 if self.state.latent else self.state.key_width

    @property
    def block_floats(self) -> int:
        return BLOCK * (self.pitch + self.lanes)

    def parts(self, head: Index) -> list[tuple[Index, int]]:
        """The offset in an entry, and the width, of a head's keys and of its values if they are stored."""
        state, size = self.state, self.kv_type.row_bytes
        keys = (head * size(state.key_width), state.key_width)
        values = (state.heads * size(state.key_width) + head * size(state.value_width), state.value_width)
        return [keys] if state.latent else [keys, values]


class Table(NamedTuple):
    """One sequence's pages in one state."""

    memory: Pointer
    stride: Value
    pages: Pointer

    def address(self, row: Value, state: Paged, kv_type: Layout) -> Pointer:
        """The entry whose last row this is."""
        page = self.pages[row >> PAGE.bit_length() - 1].to(i64)
        return self.memory + page * self.stride + (row & PAGE - state.span) * state.row_bytes(kv_type)


def across(source: Pointer, stride: int, count: Index, lanes: int) -> Value:
    """Numbers that lie `stride` apart. Lanes past `count` repeat the last."""
    last = count - 1
    return Value.join(
        [source[stride * (last.min(i) if isinstance(last, Value) else min(last, i))] for i in range(lanes)]
    )


def arrange(k: Kernel, form: Form, queries: Pointer, heads: Value, scale: Value | float, out: Pointer) -> None:
    """A panel of queries as [columns, lanes]."""
    width = form.state.key_width
    for column in k.range(width):
        out[column * form.lanes] = across(queries + column, width, heads, form.lanes) * scale


@dataclass(frozen=True)
class Block:
    """Widened entries, and their scores for one panel as [entries, lanes]."""

    k: Kernel
    form: Form
    scratch: Pointer

    @property
    def scores(self) -> Pointer:
        return self.scratch + BLOCK * self.form.pitch

    def gather(self, address: Callable[[Value], Pointer], head: Index, first: Value, stop: Value) -> Value:
        """Widen one head of a list's entries from `first` on, and say how many there were."""
        k, form, size = self.k, self.form, (stop - first).min(BLOCK)
        for i in k.range(size):
            entry, later = address(first + i), address((first + i + _AHEAD).min(stop - 1))
            for (offset, width), start in zip(form.parts(head), (0, form.state.key_width), strict=False):
                for column, lanes in k.chunks(width, 32):
                    later.prefetch(offset + column // 32 * form.kv_type.row_bytes(32))
                    found = value_columns(k, form.kv_type, entry + offset, column)(0, lanes)
                    self.scratch[i * form.pitch + start + column] = found
        return size

    def score(self, queries: Pointer, size: Value) -> None:
        form, tall = self.form, self.k.isa.float_rows
        for first in self.k.range(0, size, tall):
            keys = self.scratch + first * form.pitch
            for i, total in enumerate(self._products(keys, form.pitch, 1, tall, queries, form.state.key_width)):
                self.scores[(first + i) * form.lanes] = total

    def weigh(self, sums: Pointer, fade: Value, size: Value) -> None:
        """Fade `sums`, [value columns, lanes], and add the values, for which the scores have become weights."""
        k, form = self.k, self.form
        for first, tall in k.chunks(form.state.value_width, k.isa.float_rows):
            values = self.scratch + form.values + first
            for i, total in enumerate(self._products(values, 1, form.pitch, tall, self.scores, size)):
                place = (first + i) * form.lanes
                sums[place] = k.fma(sums.load(place, form.lanes), fade, total)

    def _products(self, x: Pointer, down: int, along: int, tall: int, lines: Pointer, depth: Index) -> list[Variable]:
        """For each i < tall, the sum over j < depth of x[i * down + j * along] * lines[j]."""
        k, lanes = self.k, self.form.lanes
        totals = [k.zeros(lanes) for _ in range(tall)]
        for j in k.range(depth):
            line = lines.load(j * lanes, lanes)
            for i, total in enumerate(totals):
                total.set(k.fma(line, (x + j * along)[i * down], total))
        return totals
