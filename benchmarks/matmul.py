"""The CPU's matrix product alone: arithmetic rate with many rows, and memory rate with few.

python benchmarks/kernels.py [--types Q4_K Q8_0] [--rows 1 8 512] [--isa avx2]
"""

import argparse
import statistics
import time

import numpy as np

from plait.backends.cpu.backend import CpuBackend
from plait.graph import ops
from plait.graph.graph import Graph
from plait.graph.step import Step
from plait.quant.layouts import F16, LAYOUTS, Layout
from plait.quant.tensor import Tensor

WIDTH = 2048


def matrix(layout: Layout, rows: int) -> Tensor:
    """Bytes from 0x20 to 0x2F are ordinary small numbers in every type."""
    raw = np.random.default_rng(0).integers(0x20, 0x30, (2048, layout.row_bytes(WIDTH)), np.uint8)
    return Tensor("w", layout, (rows, WIDTH), lambda start, stop: raw[np.arange(start, stop) % len(raw)])


def step(rows: int) -> Step:
    numbers = np.arange(rows, dtype=np.int32)
    x = np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32)
    runs, positions = np.array([[0, rows, 0]], np.int32), np.zeros((rows, 4), np.int32)
    return Step(-1 - numbers, x, positions, 0 * numbers, numbers, numbers + 1, runs, numbers, numbers[:1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--types", nargs="+", default=[layout.name for layout in LAYOUTS])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 6, 512])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--isa")
    args = parser.parse_args()
    for layout in (layout for layout in LAYOUTS if layout.name in args.types):
        cells = []
        for rows in args.rows:
            backend = CpuBackend(args.threads, args.isa)
            # With few rows, the weights must be far larger than any cache.
            weight = matrix(layout, 8192 if rows > 32 else 400_000_000 // layout.row_bytes(WIDTH))
            graph = Graph({"out": ops.Crop(ops.Linear(ops.Lookup(matrix(F16, 1)), weight))})
            plan, inputs, seconds = backend.storage((), 1, F16).plan(graph), step(rows), []
            for _ in range(9):
                start = time.perf_counter()
                plan.run(inputs)
                seconds.append(time.perf_counter() - start)
            rate = 1e-9 / statistics.median(seconds)
            cells.append(f"{rows}: {rows * weight.rows * WIDTH * rate:4.0f} GMAC/s {weight.nbytes * rate:4.1f} GB/s")
            backend.close()
        print(f"{backend.isa.name} {layout.name:5}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
