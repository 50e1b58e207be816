"""Row kernels that sum up the last few rows of a sequence: pooled vectors, and hashed n-grams."""

import math

from plait.backends.cpu.kernel import Bytes, Floats, Int, Ints, Kernel, Row, Words
from plait.backends.cpu.kernels import matmul, numerics
from plait.backends.cpu.kernels.panels import format_of
from plait.backends.cpu.kernels.rows import copy, padded
from plait.backends.cpu.kernels.segments import Heads, value_columns
from plait.backends.cpu.simd import Index, Value, f32, i32, i64
from plait.graph.ngrams import MAX_TOKEN
from plait.graph.state import PAGE
from plait.quant.layouts import Layout


def pooled(
    k: Kernel, memory: Bytes, stride: Int, indices: Ints, runs: Ints, pages: Ints, offsets: Floats, out: Row,
    *, heads: Heads, width: int, count: int, kind: str,
) -> None:  # fmt: skip
    """A group lies within one page. For `kind`, see `Pooled`."""
    index = indices[k.item].to(i64)
    page = memory + pages[runs[k.item * 3 + 2].to(i64) + index // PAGE].to(i64) * stride + heads.key_page

    def stored(member: Index, column: Index, lanes: int) -> Value:
        row = page + (index % PAGE - (count - 1) + member) * (heads.value_page // PAGE)
        return value_columns(k, heads.kv_type, row, column)(column % heads.kv_type.block, lanes)

    def gate(member: Index, column: Index, lanes: int) -> Value:
        return stored(member, width + column, lanes) + offsets.load(member * width + column, lanes)

    # A load must stay within a quantized block, and the gates may start in the middle of one.
    for column, lanes in k.chunks(width, 32 if heads.kv_type.block == 1 else math.gcd(width, 32)):
        total = k.zeros(lanes)
        with k.when((index % count).equals(count - 1)):
            if kind == "gated":
                top, mass = k.variable(gate(0, column, lanes)), k.zeros(lanes)
                for member in k.range(1, count):
                    top.set(top.max(gate(member, column, lanes)))
                for member in k.range(count):
                    weight = numerics.exp(k, gate(member, column, lanes) - top)
                    total += weight * stored(member, column, lanes)
                    mass += weight
                total.set(total / mass)
            else:
                members = count if kind == "mean" else 1
                for member in k.range(members):
                    total += stored(member, column, lanes) * (1 / members)
        out[column] = total


def tokens(k: Kernel, ids: Ints, stand_in: Int, out: Row, *, count: int) -> None:
    token = ids[k.item].to(i64)
    out[0] = (token < 0).select(stand_in, token).to(f32).broadcast(count)


def ngrams(
    k: Kernel, recent: Row, table: Bytes, blocks: Int, multipliers: Words, sizes: Words, offsets: Words, end: Int,
    out: Row, *, layout: Layout, width: int, length: int, each: int,
) -> None:  # fmt: skip
    # A saved state may hold anything, and the row must be in the table all the same.
    newest, *earlier = (recent[back].max(0).min(MAX_TOKEN).to(i64) for back in range(length))
    mixed, ended = newest * multipliers[0], end.differs(end)
    # Rows are unpacked in whole blocks, which may be longer than they are.
    index, row = k.room(i32, 1), k.room(f32, padded(width) + format_of(layout, k.isa).block)
    for number, token in enumerate(earlier):
        ended |= token.equals(end)
        mixed ^= ended.select(end, token) * multipliers[number + 1]
        for head in k.range(number * each, (number + 1) * each):
            index[0] = ((mixed & (2**63 - 1)) % sizes[head] + offsets[head]).to(i32)
            arguments = (table, blocks, index, k.constant(0), row, k.constant(1, f32), row)
            matmul.lookup(k, *arguments, layout=layout, width=width, padding=0, passes=False)
            copy(k, row, out + head * width, width)
