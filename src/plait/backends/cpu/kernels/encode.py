"""Round floats to a weight type, with the same results as llama.cpp's quantizer."""

from plait.backends.cpu.kernel import Bytes, Int, Kernel
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.kernels.panels import load_floats
from plait.backends.cpu.simd import Pointer, Value, f32, i8, u16
from plait.quant.layouts import BF16, F16, F32, Q8_0, Layout

# The types that are simply rounded. With fewer bits, a search pays: see search.py.
ROUNDED = (F32, F16, BF16, Q8_0)


def store(k: Kernel, values: Value, target: Pointer, layout: Layout) -> None:
    """Write floats as GGUF stores them: any number for a float type, and one block for Q8_0."""
    if layout == F32:
        target.view(f32)[0] = values
    elif layout in (F16, BF16):
        target.view(u16)[0] = numerics.to_half(k, values) if layout == F16 else numerics.to_bfloat(values)
    else:
        (target + 2).view(i8)[0], scale = numerics.to_int8(values)
        target.view(u16)[0] = numerics.to_half(k, scale)


def encode(k: Kernel, source: Bytes, target: Bytes, count: Int, *, before: Layout, after: Layout) -> None:
    whole = count - count % 32
    passes = [(k.constant(0), whole, 32)] + [(whole, count, 1)] * (after.block == 1)
    for start, stop, lanes in passes:
        for at in k.range(start, stop, lanes):
            values = load_floats(k, source + at * before.block_bytes, lanes, before)
            store(k, values, target + at // after.block * after.block_bytes, after)
