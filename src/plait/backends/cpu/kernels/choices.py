"""Row kernels by which a row's token or kind chooses its weights."""

from plait.backends.cpu.kernel import Ints, Kernel, Row
from plait.backends.cpu.kernels.rows import copy
from plait.backends.cpu.simd import f32


def marks(k: Kernel, tokens: Ints, members: Ints, out: Row, *, width: int, depth: int) -> None:
    token = tokens[k.item].max(-1)
    for column, lanes in k.chunks(width):
        found = k.zeros(lanes)
        for level in k.range(depth):
            found.set(members.load(level * width + column, lanes).equals(token).select(k.constant(1, f32), found))
        out[column] = found


def digits(k: Kernel, positions: Ints, out: Row, *, axis: int) -> None:
    out[0] = (((positions[4 * k.item + axis] + 1).broadcast(32) >> k.lane_numbers(32)) & 1).to(f32)


def either(k: Kernel, x: Row, y: Row, choice: Row, out: Row, *, width: int, slots: int) -> None:
    for source, taken in ((x, choice[slots].equals(0)), (y, choice[slots].differs(0))):
        with k.when(taken):
            copy(k, source, out, width)
