"""Round floats to a weight type, with the same results as llama.cpp's quantizer."""

from plait.backends.cpu.kernel import Bytes, Int, Kernel
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.kernels.panels import load_floats
from plait.backends.cpu.simd import Pointer, Value, f32, i8, i32, u8, u16
from plait.quant.layouts import BF16, F16, F32, Q4_0, Q8_0, Layout

TARGETS = (F32, F16, BF16, Q8_0, Q4_0)


def store(k: Kernel, values: Value, target: Pointer, layout: Layout) -> None:
    """Write floats as GGUF stores them: any number for a float type, and one block for the others."""
    if layout == F32:
        target.view(f32)[0] = values
    elif layout in (F16, BF16):
        target.view(u16)[0] = (numerics.to_half if layout == F16 else numerics.to_bfloat)(k, values)
    elif layout == Q8_0:
        (target + 2).view(i8)[0], scale = numerics.to_int8(values)
        target.view(u16)[0] = numerics.to_half(k, scale)
    else:
        # The first weight of the largest size becomes -8, the one code without a positive twin.
        largest = abs(values).reduce(Value.max)
        ranks = 2 * k.lane_numbers(32) + (values.view(i32) < 0).to(i32)
        negative = abs(values).equals(largest).select(ranks, 64).reduce(Value.min) & 1
        scale = negative.equals(1).select(-largest, largest) / -8
        codes = (values * numerics.reciprocal(scale) + 8.5).max(0).min(15).to(i32).to(u8)
        target.view(u16)[0] = numerics.to_half(k, scale)
        target[2] = codes[:16] | codes[16:] << 4


def encode(k: Kernel, source: Bytes, target: Bytes, count: Int, *, before: Layout, after: Layout) -> None:
    whole = count - count % 32
    passes = [(k.constant(0), whole, 32)] + [(whole, count, 1)] * (after.block == 1)
    for start, stop, lanes in passes:
        for at in k.range(start, stop, lanes):
            values = load_floats(k, source + at * before.block_bytes, lanes, before)
            store(k, values, target + at // after.block * after.block_bytes, after)
