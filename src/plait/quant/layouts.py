"""GGUF's weight types, each described once as data. Backends generate their unpacking code from these.

A quantized block holds `block` weights in groups of `group`. Weight i of group g is

    factor * d * (scales[g] - scale_zero) * (code[i] - zero) + min_sign * m * mins[g]

where `d` and `m` are the block's two float16 numbers, and `scales` and `mins` are 1 if the type has none.
Codes are stored in `planes`, as `trits`, or through a `grid`. With a `codebook`, what is stored is an index into it.
With `exponent`, `d` is 2**(e - 128) for a byte e. With no `d`, each scale is an unsigned 8-bit float (E4M3).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Bits(NamedTuple):
    """`width` bits, starting at bit `shift` of a block's byte number `byte`. They may run on into the next byte."""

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


class Trit(NamedTuple):
    """A digit in base 3, of a byte that holds a fraction of 256: `(value * power % 256) * 3 // 256`."""

    byte: int
    power: int


class Grid(NamedTuple):
    """Codebook indices that are stored several at a time.

    Each of `entries` picks a row of a fixed table, which gives the low three bits of the next few weights' indices.
    Each of `signs` gives the fourth bit for eight weights: eight bits, or seven and their parity, or one for all.
    """

    table: str  # the type whose table it is
    entries: tuple[Field, ...]
    signs: tuple[Bits, ...]

    def levels(self) -> NDArray[np.uint8]:
        """The table, [rows, weights]."""
        import gguf

        source = getattr(gguf.quants, self.table)
        source.init_grid()
        return np.asarray(np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape)), np.uint8)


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
    """A quantized type. `planes` go from a code's lowest bits to its highest. `trits` has one entry a weight.

    `d` and `m` are byte offsets. A `d` that is scattered is given as its pieces.
    """

    d: int | Field | None
    planes: tuple[Plane, ...] = ()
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
    scale_zero: float = 0
    factor: float = 1
    trits: tuple[Trit, ...] = ()
    grid: Grid | None = None

    @property
    def code_bits(self) -> int:
        return sum(plane.width for plane in self.planes)

    @property
    def largest_code(self) -> int:
        return max(self.codebook, default=2 if self.trits else (1 << self.code_bits) - 1)


def _row(offset: int, width: int, count: int, step: int = 0, first: int = 0) -> list[Bits]:
    """Numbers that start `step` bits apart, or side by side, from bit `first` of the byte at `offset`."""
    starts = (first + index * (step or width) for index in range(count))
    return [Bits(offset + start // 8, start % 8, width) for start in starts]


def _rows(offset: int, stride: int, rows: int, width: int, count: int, step: int = 0, first: int = 0) -> list[Bits]:
    return [bits for row in range(rows) for bits in _row(offset + row * stride, width, count, step, first)]


def _fields(*pieces: list[Bits]) -> tuple[Field, ...]:
    return tuple(zip(*pieces, strict=True))


def _gridded(name: str, ggml_type: int, block_bytes: int, grid: Grid, values: list[int], **rest: Any) -> Blocks:
    """`values` are those of a grid's levels, without the sign bit and then with it."""
    zero, half = -min(values), len(values) // 2
    codebook = tuple(zero + value for part in (values[:half], values[half:]) for value in part + [0] * (8 - half))
    settings: dict[str, Any] = {"d": 0, "factor": 0.25, "scale_zero": -0.5} | rest
    return Blocks(name, ggml_type, 256, block_bytes, grid=grid, codebook=codebook, zero=zero, **settings)


def _signed(*sizes: int) -> list[int]:
    return [sign * size for sign in (1, -1) for size in sizes]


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
    scales=_fields(_row(192, 8, 16)),
    signed_scales=True,
)
Q2_K = Blocks(
    "Q2_K",
    10,
    256,
    84,
    d=80,
    planes=(Plane(16, 2, 32),),
    group=16,
    scales=_fields(_row(0, 4, 16, step=8)),
    m=82,
    mins=_fields(_row(0, 4, 16, step=8, first=4)),
    min_sign=-1,
)
Q3_K = Blocks(
    "Q3_K",
    11,
    256,
    110,
    d=108,
    planes=(Plane(32, 2, 32), Plane(0, 1, 32)),
    zero=4,
    group=16,
    scales=tuple((Plane(96, 4, 8).bits(group), Plane(104, 2, 4).bits(group)) for group in range(16)),
    scale_zero=32,
)

# The codebook is twice the values of a 4-bit float, plus the zero.
_FLOAT4 = tuple(12 + value for value in _signed(0, 1, 2, 3, 4, 6, 8, 12))
MXFP4 = Blocks("MXFP4", 39, 32, 17, d=0, planes=(Plane(1, 4, 16),), zero=12, codebook=_FLOAT4, exponent=True)
NVFP4 = Blocks(
    "NVFP4",
    40,
    64,
    36,
    d=None,
    planes=(Plane(4, 4, 8),),
    zero=12,
    codebook=_FLOAT4,
    group=16,
    scales=_fields(_row(0, 8, 4)),
    factor=0.5,
)

_UNEVEN = (0, 23, 44, 62, 78, 92, 105, 117, 128, 140, 152, 165, 180, 196, 216, 240)
IQ4_NL = Blocks("IQ4_NL", 20, 32, 18, d=0, planes=(Plane(2, 4, 16),), zero=127, codebook=_UNEVEN)
IQ4_XS = Blocks(
    "IQ4_XS",
    23,
    256,
    136,
    d=0,
    planes=(Plane(8, 4, 16),),
    zero=127,
    codebook=_UNEVEN,
    scales=_fields(_row(4, 4, 8), _row(2, 2, 8)),
    scale_zero=32,
)

_TRITS = tuple(
    Trit(offset + column, 3**digit)
    for offset, run, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4))
    for digit in range(digits)
    for column in range(run)
)
TQ1_0 = Blocks("TQ1_0", 34, 256, 54, d=52, trits=_TRITS, zero=1)
TQ2_0 = Blocks("TQ2_0", 35, 256, 66, d=64, planes=(Plane(0, 2, 32),), zero=1)

# In eighths: -1, 0 and 1, each moved an eighth up, or with the sign bit an eighth down.
_ONE_BIT, _TWO_BITS = [-7, 1, 9, -9, -1, 7], _signed(8, 25, 43)
IQ1_S = _gridded(
    "IQ1_S",
    19,
    50,
    Grid(
        "IQ1_S", _fields(_row(2, 8, 32), _rows(34, 2, 8, 3, 4)), tuple(Bits(35 + i // 4 * 2, 7, 1) for i in range(32))
    ),
    _ONE_BIT,
    scales=_fields(_row(34, 3, 8, step=16, first=12)),
)
IQ1_M = _gridded(
    "IQ1_M",
    29,
    56,
    Grid("IQ1_S", _fields(_row(0, 8, 32), _row(32, 3, 32, step=4)), tuple(_row(32, 1, 32, step=4, first=3))),
    _ONE_BIT,
    d=tuple(_row(48, 4, 4, step=16, first=12)),
    group=16,
    scales=_fields(_rows(48, 2, 4, 3, 4)),
)
IQ2_XXS = _gridded(
    "IQ2_XXS",
    16,
    66,
    Grid("IQ2_XXS", _fields(_rows(2, 8, 8, 8, 4)), tuple(_rows(6, 8, 8, 7, 4))),
    _TWO_BITS,
    scales=_fields(_row(6, 4, 8, step=64, first=28)),
)
IQ2_XS = _gridded(
    "IQ2_XS",
    17,
    74,
    Grid("IQ2_XS", _fields(_row(2, 9, 32, step=16)), tuple(_row(2, 7, 32, step=16, first=9))),
    _TWO_BITS,
    group=16,
    scales=_fields(_row(66, 4, 16)),
)
IQ2_S = _gridded(
    "IQ2_S",
    22,
    82,
    Grid("IQ2_S", _fields(_row(2, 8, 32), _row(66, 2, 32)), tuple(_row(34, 8, 32))),
    _TWO_BITS,
    group=16,
    scales=_fields(_row(74, 4, 16)),
)
IQ3_XXS = _gridded(
    "IQ3_XXS",
    18,
    98,
    Grid("IQ3_XXS", _fields(_row(2, 8, 64)), tuple(_rows(66, 4, 8, 7, 4))),
    _signed(2, 6, 10, 14, 18, 22, 26, 31),
    scales=_fields(_row(66, 4, 8, step=32, first=28)),
    factor=1,
)
IQ3_S = _gridded(
    "IQ3_S",
    21,
    110,
    Grid("IQ3_S", _fields(_row(2, 8, 64), _row(66, 1, 64)), tuple(_row(74, 8, 32))),
    _signed(1, 3, 5, 7, 9, 11, 13, 15),
    scales=_fields(_row(106, 4, 8)),
    factor=2,
)

FLOATS = (F32, F16, BF16)
# The types that run.
LAYOUTS = (
    *FLOATS,
    *(Q8_0, Q4_0, Q4_1, Q5_0, Q5_1),
    *(Q2_K, Q3_K, Q4_K, Q5_K, Q6_K),
    *(IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS),
    *(TQ1_0, TQ2_0, MXFP4, NVFP4),
)
