"""GGUF's weight types, each described once as data. Backends generate their unpacking code from these.

A quantized block holds `block` weights in groups of `group`. Weight i of group g is

    d * scales[g] * (code[i] - zero) + min_sign * m * mins[g]

where `d` and `m` are the block's two float16 numbers, and `scales` and `mins` are 1 if the type has none.
A type with a `codebook` stores indices into it in place of codes. With `exponent`, `d` is 2**(e - 128) for a byte e.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Bits(NamedTuple):
    """`width` bits, starting at bit `shift` of a block's byte number `byte`."""

    byte: int
    shift: int
    width: int


class Plane(NamedTuple):
    """`width` bits of every code, stored from `offset` on in runs of `run` bytes.

    Consecutive weights take the lowest bits of a run's bytes, then the next bits of the same bytes, and so on.
    """

    offset: int
    width: int
    run: int

    def bits(self, weight: int) -> Bits:
        """Where this plane keeps its part of a weight."""
        lap, column = divmod(weight, self.run)
        run, level = divmod(lap, 8 // self.width)
        return Bits(self.offset + run * self.run + column, level * self.width, self.width)


# A small integer, as its pieces from the lowest bits to the highest.
Field = tuple[Bits, ...]


@dataclass(frozen=True, repr=False)
class Layout:
    """A weight type. Used directly, it is a plain float type, or one that we can name but not run."""

    name: str
    ggml_type: int
    block: int
    block_bytes: int

    def row_bytes(self, width: int) -> int:
        return width // self.block * self.block_bytes

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class Blocks(Layout):
    """A quantized type. `d` and `m` are byte offsets, and `planes` go from a code's lowest bits to its highest."""

    d: int
    planes: tuple[Plane, ...]
    zero: int = 0
    signed_codes: bool = False
    group: int = 32
    scales: tuple[Field, ...] = ()
    signed_scales: bool = False
    m: int | None = None
    mins: tuple[Field, ...] = ()
    min_sign: int = 1
    codebook: tuple[int, ...] = ()
    exponent: bool = False

    @property
    def code_bits(self) -> int:
        return sum(plane.width for plane in self.planes)


def _six_bit_fields(first: int, nibble: int) -> tuple[Field, ...]:
    """Q4_K and Q5_K keep four numbers whole, and split four more between a nibble and the spare top bits."""
    whole = [(Bits(first + i, 0, 6),) for i in range(4)]
    split = [(Bits(12 + i, nibble, 4), Bits(first + i, 6, 2)) for i in range(4)]
    return (*whole, *split)


def _k_with_mins(name: str, ggml_type: int, block_bytes: int, *planes: Plane) -> Blocks:
    scales, mins = _six_bit_fields(4, 0), _six_bit_fields(8, 4)
    return Blocks(name, ggml_type, 256, block_bytes, d=0, planes=planes, scales=scales, m=2, mins=mins, min_sign=-1)


F32 = Layout("F32", 0, 1, 4)
F16 = Layout("F16", 1, 1, 2)
BF16 = Layout("BF16", 30, 1, 2)
Q8_0 = Blocks("Q8_0", 8, 32, 34, d=0, planes=(Plane(2, 8, 32),), signed_codes=True)
Q4_0 = Blocks("Q4_0", 2, 32, 18, d=0, planes=(Plane(2, 4, 16),), zero=8)
Q4_1 = Blocks("Q4_1", 3, 32, 20, d=0, m=2, planes=(Plane(4, 4, 16),))
Q5_0 = Blocks("Q5_0", 6, 32, 22, d=0, planes=(Plane(6, 4, 16), Plane(2, 1, 1)), zero=16)
Q5_1 = Blocks("Q5_1", 7, 32, 24, d=0, m=2, planes=(Plane(8, 4, 16), Plane(4, 1, 1)))
Q4_K = _k_with_mins("Q4_K", 12, 144, Plane(16, 4, 32))
Q5_K = _k_with_mins("Q5_K", 13, 176, Plane(48, 4, 32), Plane(16, 1, 32))
Q6_K = Blocks(
    "Q6_K",
    14,
    256,
    210,
    d=208,
    planes=(Plane(0, 4, 64), Plane(128, 2, 32)),
    zero=32,
    group=16,
    scales=tuple((Bits(192 + i, 0, 8),) for i in range(16)),
    signed_scales=True,
)
# The codebook is twice the values of a 4-bit float, plus the zero.
_FLOAT4 = tuple(12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
MXFP4 = Blocks("MXFP4", 39, 32, 17, d=0, planes=(Plane(1, 4, 16),), zero=12, codebook=_FLOAT4, exponent=True)

FLOATS = (F32, F16, BF16)
# The types that run.
LAYOUTS = (*FLOATS, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4_K, Q5_K, Q6_K, MXFP4)
