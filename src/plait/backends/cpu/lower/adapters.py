"""Ops that add adapters' terms."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.adapter import Floats, LowRank
from plait.backends.cpu.kernels import adapters
from plait.backends.cpu.kernels.adapters import RANKS, Entry
from plait.backends.cpu.lower.calls import Calls, Rules, count_of
from plait.backends.cpu.lower.products import bands_of, indices_of
from plait.backends.cpu.program import Argument, Buffer, Call, Register
from plait.graph.adapters import RANK_STEP, Expand, Factor, Pick, Scales, Shrink

# A factor as a kernel reads it, with the experts as a first axis, and its type's place in `adapters.STORED`.
Packed = tuple[NDArray[np.generic], int]


class _Table(np.ndarray[Any, Any]):
    """Entries, which keep the memory at their addresses alive for as long as a program holds them."""

    factors: Sequence[Packed]


def _narrowest(values: Floats) -> Packed:
    if not (values.view(np.uint32) & 0xFFFF).any():
        return (values.view(np.uint32) >> 16).astype(np.uint16), adapters.STORED.index("bfloat16")
    # Converting to float16 is slow, and most numbers that it cannot hold show it in their last bits.
    if not (values.view(np.uint32) & 0x1FFF).any():
        with np.errstate(over="ignore"):
            if np.array_equal(halves := values.astype(np.float16), values):
                return halves, adapters.STORED.index("float16")
    return values, adapters.STORED.index("float32")


def _tiled(factor: Floats, height: int, width: int) -> Floats:
    """[experts, tiles down, tiles across, height, width], padded with zeros."""
    rows, columns = factor.shape[-2:]
    stack = np.pad(factor.reshape(-1, rows, columns), ((0, 0), (0, -rows % height), (0, -columns % width)))
    tiles = stack.reshape(len(stack), stack.shape[1] // height, height, -1, width).swapaxes(2, 3)
    return np.ascontiguousarray(tiles, np.float32)


def _table(calls: Calls, node: Factor, pack: Callable[[LowRank], Packed]) -> tuple[_Table, int]:
    """An entry for each term, or in `Shrink` for each row of a term's tiles; and their number."""
    entries, factors = [], []
    for (column, pair), start in zip(node.terms, node.starts, strict=False):
        known = calls.weights.factors.setdefault(pair, {})
        if type(node) not in known:
            known[type(node)] = pack(pair)
        factors.append(known[type(node)])
        values, stored = factors[-1]
        expert_bytes, gain = values[0].nbytes * (len(values) > 1), int(np.float32(pair.gain).view(np.uint32))
        rank = values.shape[-1] if isinstance(node, Pick) else pair.rank
        for number, part in enumerate(values[0]):
            entries.append(Entry(part.ctypes.data, stored, expert_bytes, column, start + number * RANKS, rank, gain))
    table = np.array(entries, np.int64).view(_Table)
    table.factors = factors
    return table, len(entries)


def _strided(buffer: Buffer) -> tuple[Buffer, int]:
    return buffer, buffer.size // 4


def _rows(calls: Calls, node: Factor) -> tuple[Argument, ...]:
    return count_of(node), *_strided(calls.buffers[node.scales]), calls.buffers[node.route] if node.route else 0


def _scales(calls: Calls, node: Scales) -> None:
    calls.row(node, adapters.scales, Register.SCALES, width=node.width)


def _shrink(calls: Calls, node: Shrink) -> None:
    """This shares a stage with the product that it goes with."""
    table, entries = _table(calls, node, lambda pair: _narrowest(_tiled(pair.a, RANKS, calls.jit.isa.lanes)))
    x, out = (*_strided(calls.buffers[node.x]), node.columns * (node.x.width > node.columns)), calls.result(node)
    arguments = (table, entries, *_rows(calls, node), *x, *_strided(out), node.starts[-1])
    kernel = calls.jit.kernel(adapters.shrink, width=node.columns, slots=adapters.Slots(node.slots, bool(node.route)))
    calls.add(Call(kernel, arguments, out, bands_of(node), entries))


def _pick(calls: Calls, node: Pick) -> None:
    def pack(pair: LowRank) -> Packed:
        # The padding is written too, as a layer's directions may be picked here and expanded on another backend.
        return _tiled(pair.a.T, 1, RANK_STEP).reshape(1, 1, pair.a.shape[1], -1), adapters.STORED.index("float32")

    calls.row(node, adapters.pick, *_table(calls, node, pack), node.scales, *indices_of(node.by), by=node.by)


def _expand(calls: Calls, node: Expand) -> None:
    tile = adapters.REGISTERS * calls.jit.isa.lanes
    table = _table(calls, node, lambda pair: _narrowest(_tiled(pair.b.swapaxes(-1, -2), pair.rank, tile)))
    y = calls.buffers[node] = calls.buffers[node.y]
    arguments = (*table, *_rows(calls, node), *_strided(calls.buffers[node.shrunk]), node.starts[-1], *_strided(y))
    kernel = calls.jit.kernel(adapters.expand, width=node.columns, slots=adapters.Slots(node.slots, bool(node.route)))
    calls.add(Call(kernel, arguments, y, bands_of(node), -(-node.columns // adapters.BLOCK)))


RULES: Rules = ((Scales, _scales), (Shrink, _shrink), (Pick, _pick), (Expand, _expand))
