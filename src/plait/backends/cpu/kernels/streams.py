"""Row kernels for a residual of several streams."""

from plait.backends.cpu.kernel import Float, Int, Kernel, Row
from plait.backends.cpu.kernels import numerics
from plait.backends.cpu.simd import Value


def mix(k: Kernel, x: Row, shares: Row, out: Row, *, width: int, runs: int, outputs: int, plain: bool) -> None:
    """`width` is one run's. If `plain`, every share is 1."""
    for column, lanes in k.chunks(width, k.isa.lanes):
        first, *others = (x.load(run * width + column, lanes) for run in range(runs))
        for output in range(outputs):
            total = first if plain else first * shares[output]
            for run, values in enumerate(others, 1):
                total = total + values if plain else k.fma(values, shares[run * outputs + output], total)
            out[output * width + column] = total


def shares(k: Kernel, logits: Row, rounds: Int, eps: Float, out: Row, *, streams: int) -> None:
    out[0] = numerics.sigmoid(k, logits.load(0, streams)) + eps
    out[(1 + streams) * streams] = 2 * numerics.sigmoid(k, logits.load(streams, streams))
    square = []
    for line in range(streams):
        values = logits.load((2 + line) * streams, streams)
        weights = numerics.exp(k, values - values.reduce(Value.max))
        square.append(k.variable(weights / weights.sum() + eps))

    def divide_columns() -> None:
        sums = sum(square[1:], square[0] + eps)
        for row in square:
            row.set(row / sums)

    divide_columns()
    for _ in k.range(1, rounds):
        for row in square:
            row.set(row / (row.sum() + eps))
        divide_columns()
    for line, row in enumerate(square):
        out[(1 + line) * streams] = row
