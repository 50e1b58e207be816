"""Elementary functions on vectors. They call no library, so every lane and every machine rounds alike."""

import math
from collections.abc import Sequence

from plait.backends.cpu.kernel import Kernel
from plait.backends.cpu.simd import Value, f16, f32, f64, i8, i32, u16, u32

LARGEST_HALF = 65504.0
# A minimax fit of 2**x on [-0.5, 0.5], to within 1e-7.
_TWO_TO_THE = (1, 0.693146978, 0.240222421, 0.0555073375, 0.00967151297, 0.00132647274)


def polynomial(k: Kernel, x: Value, coefficients: Sequence[float]) -> Value:
    """Coefficients go from the constant term up."""
    result = k.constant(coefficients[-1], x.type, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = k.fma(result, x, coefficient)
    return result


def exp(k: Kernel, x: Value) -> Value:
    """For x up to 80. Exactly 1 at 0 and exactly 0 below -80, so that no slow subnormal numbers follow."""
    # Adding 1.5 * 2**23 rounds to an integer, and leaves it in the low bits.
    shifted = k.fma(x, math.log2(math.e), 1.5 * 2**23)
    fraction = k.fma(x, math.log2(math.e), 1.5 * 2**23 - shifted)
    power = polynomial(k, fraction, _TWO_TO_THE) * ((shifted.view(i32) + 127) << 23).view(f32)
    return (x < -80).select(k.constant(0, f32), power)


def log(k: Kernel, x: Value) -> Value:
    """For normal positive x, and exactly 0 at 1. Its fraction f takes the series of 2 atanh((f - 1) / (f + 1))."""
    bits = x.view(i32)
    fraction = ((bits & 0x7FFFFF) | (127 << 23)).view(f32)
    z = (fraction - 1) / (fraction + 1)
    series = z * polynomial(k, z * z, [2 / (2 * n + 1) for n in range(7)])
    return k.fma(((bits >> 23) - 127).to(f32), math.log(2), series)


def sigmoid(k: Kernel, x: Value) -> Value:
    return 1 / (1 + exp(k, (-x).min(80)))


def tanh(k: Kernel, x: Value) -> Value:
    return 2 * sigmoid(k, 2 * x) - 1


def softplus(k: Kernel, x: Value) -> Value:
    """log(1 + e**x), by the series of log(1 + u) = 2 atanh(u / (2 + u)) for u up to 1."""
    u = exp(k, -abs(x))
    z = u / (2 + u)
    return k.fma(z, polynomial(k, z * z, [2 / (2 * n + 1) for n in range(7)]), x.max(0))


def normal_cdf(k: Kernel, x: Value) -> Value:
    """By formula 7.1.26 of Abramowitz and Stegun, to within 1e-7."""
    t = 1 / k.fma(abs(x), 0.3275911 / math.sqrt(2), 1)
    series = polynomial(k, t, (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))
    tail = 0.5 * series * exp(k, -0.5 * x * x)
    return (x < 0).select(tail, 1 - tail)


def cos_sin(k: Kernel, angle: Value) -> tuple[Value, Value]:
    """Worked in float64, so that an angle of millions of radians keeps its fraction of a turn."""
    turns = angle.to(f64) * (1 / math.tau)
    x = (turns - ((turns + 1.5 * 2**52) - 1.5 * 2**52)) * math.tau
    even, odd = ([(-1) ** n / math.factorial(2 * n + first) for n in range(12)] for first in (0, 1))
    return polynomial(k, x * x, even).to(f32), (x * polynomial(k, x * x, odd)).to(f32)


def from_half(k: Kernel, bits: Value) -> Value:
    """float32 from float16's bits."""
    if k.isa.fused:
        return bits.view(f16).to(f32)
    wide = bits.to(u32)
    magnitude = wide & 0x7FFF
    normal = (magnitude << 13) + (magnitude >= 0x7C00).select(k.constant(224 << 23, u32), 112 << 23)
    subnormal = (magnitude.view(i32).to(f32) * 2.0**-24).view(u32)
    return ((magnitude < 0x400).select(subnormal, normal) | ((wide & 0x8000) << 16)).view(f32)


def to_half(k: Kernel, x: Value) -> Value:
    """float16's bits, rounded to nearest even."""
    if k.isa.fused:
        return x.to(f16).view(u16)
    bits = abs(x).view(u32)
    normal = ((bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13).min(0x7C00)
    # Next to 0.5, float32's last place is float16's smallest subnormal.
    subnormal = (abs(x) + 0.5).view(u32) & 0x7FF
    magnitude = (bits > 0x7F800000).select(k.constant(0x7E00, u32), (bits < 113 << 23).select(subnormal, normal))
    return (magnitude | ((x.view(u32) >> 16) & 0x8000)).to(u16)


def from_exponent(byte: Value) -> Value:
    """2**(byte - 128). The two smallest are subnormal."""
    wide = byte.to(u32)
    return (wide < 2).select((wide + 1) << 21, (wide - 1) << 23).view(f32)


def from_small_float(byte: Value) -> Value:
    """An unsigned E4M3 number in a 32-bit lane. Its NaN counts as zero."""
    bits = byte.view(i32) & 0x7F
    value = (bits < 8).select(bits.to(f32) * 2.0**-9, ((bits << 20) + (120 << 23)).view(f32))
    return byte.differs(0x7F).select(value, 0)


def from_bfloat(bits: Value) -> Value:
    return (bits.to(u32) << 16).view(f32)


def to_bfloat(x: Value) -> Value:
    bits = x.view(u32)
    return x.equals(x).select((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to(u16)


def reciprocal(x: Value) -> Value:
    """1 / x, or 0 where that would overflow."""
    return (abs(x) > 1e-37).select(1 / x, 0)


def to_int8(block: Value) -> tuple[Value, Value]:
    """Codes in [-127, 127] and their scale, as Q8_0 chooses them."""
    scale = abs(block).reduce(Value.max) / 127
    scaled = block * reciprocal(scale)
    # Just under a half, so that truncation rounds halves away from zero and nothing else up.
    nudge = Value.constant(block.builder, [0.5 - 2**-25], f32).math("copysign", scaled)
    return (scaled + nudge).max(-127).min(127).to(i32).to(i8), scale
