"""What all kernels share: taking turns, and reading and writing rows.

A view is two parameters, a pointer and its `Geometry` (program.py).
"""

import triton
import triton.language as tl


@triton.constexpr_function
def compiled() -> bool:
    """False in Triton's interpreter, which runs no PTX."""
    return not triton.knobs.runtime.interpret


@triton.constexpr_function
def overlaps() -> bool:
    """Whether a kernel can start while the one before it runs, as it can from Hopper on."""
    return bool(compiled() and tl.target_info.cuda_capability_geq(9, 0))


@triton.constexpr_function
def covering(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


@triton.jit
def take_turn() -> None:
    """Let the next kernel start, and wait for all earlier ones. Only weights and the step may be read before this."""
    if overlaps():
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def start_of(x: tl.tensor, X: tl.constexpr, row: tl.tensor) -> tl.tensor:
    return x + tl.cast(row, tl.int64) * (X.parts * X.stride) + X.offset


@triton.jit
def read(x: tl.tensor, X: tl.constexpr, row: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Columns of a row as float32, and zero where masked. A product that was split is summed here."""
    at = start_of(x, X, row) + columns
    total = tl.load(at, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, tl.constexpr(X.parts)):
        total += tl.load(at + part * X.stride, mask, 0.0)
    return total


@triton.jit
def write(
    out: tl.tensor, OUT: tl.constexpr, row: tl.tensor, columns: tl.tensor, mask: tl.tensor, values: tl.tensor
) -> None:
    tl.store(start_of(out, OUT, row) + columns, values, mask)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the quotient would cancel.
    series = x * (1 - x * x * (1 / 3 - x * x * (2 / 15)))
    return tl.where(tl.abs(x) < 0.1, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def activated(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x = x / (1 + tl.exp(-x))
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * x * (1 + 0.044715 * x * x)))
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "relu_squared":
        x = tl.where(x < 0, 0.0, x * x)
    elif KIND == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif KIND == "tanh":
        x = tanh(x)
    elif KIND == "softplus":
        # Adding 1 would round a small number away.
        small = tl.exp(-tl.abs(x))
        series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
        x = tl.maximum(x, 0.0) + tl.where(small < 0.05, series, tl.log(1 + small))
    elif KIND == "exp":
        x = tl.exp(tl.where(x > 80, 80.0, x))
    elif KIND == "signed_root":
        x = tl.where(x < 0, -1.0, 1.0) * tl.sqrt(tl.abs(x))
    else:
        tl.static_assert(KIND is None)
    return x
