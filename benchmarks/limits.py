"""What this machine can do at best: its integer and float multiply rates, and how fast it reads memory.

python benchmarks/limits.py [--threads N] [--isa avx2]
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from plait.backends.cpu import isa, system
from plait.backends.cpu.jit import Jit, Native
from plait.backends.cpu.kernel import Floats, Int, Ints, Kernel

CHAINS = 12
TURNS = 4_000_000
MEMORY_BYTES = 1 << 30


def integers(k: Kernel, data: Ints, turns: Int) -> None:
    """The byte product instruction alone, in independent chains."""
    sums = [k.variable(data.load(chain, k.isa.lanes)) for chain in range(CHAINS)]
    codes = data.load(0, k.isa.lanes)
    for _ in k.range(turns):
        for total in sums:
            dot = k.isa.dot(k.isa.lanes, 15)
            if k.isa.name == "avx2":
                dot.add(codes, total)
                total.set(dot.pairs.view(total.type))
            else:
                dot.accumulate(total)
                dot.add(codes, codes)
                total.set(dot.total())
    data[0] = sum(sums)


def floats(k: Kernel, data: Floats, turns: Int) -> None:
    sums = [k.variable(data.load(chain, k.isa.lanes)) for chain in range(CHAINS)]
    factor = data.load(0, k.isa.lanes)
    for _ in k.range(turns):
        for total in sums:
            total.set(k.fma(factor, factor, total))
    data[0] = sum(sums)


def read(k: Kernel, data: Ints, count: Int) -> None:
    total = k.variable(data.load(0, 16))
    for at in k.range(0, count, 16):
        data.prefetch(at + 1024)
        total += data.load(at, 16)
    data[0] = total


def best_seconds(kernel: Native, arrays: list[np.ndarray], count: int) -> float:
    seconds = []
    with ThreadPoolExecutor(len(arrays)) as pool:
        for _ in range(10):
            start = time.perf_counter()
            list(pool.map(lambda array: kernel(array, count), arrays))
            seconds.append(time.perf_counter() - start)
    return min(seconds)


class Limits(NamedTuple):
    """Multiply-adds a second, and bytes a second."""

    int8: float
    float32: float
    memory: float

    def __str__(self) -> str:
        products = f"{self.int8 / 1e9:.0f} GMAC/s in int8, {self.float32 / 1e9:.0f} in float32"
        return f"{products}, {self.memory / 1e9:.1f} GB/s from memory"


def measure(jit: Jit, threads: int) -> Limits:
    rates = []
    for kernel, per_lane in ((integers, 4), (floats, 1)):
        seconds = best_seconds(jit.kernel(kernel), [np.zeros(64, np.int32) for _ in range(threads)], TURNS)
        rates.append(threads * TURNS * CHAINS * jit.isa.lanes * per_lane / seconds)
    memory = system.reserve(MEMORY_BYTES, dense=True).view(np.int32).reshape(-1, 16)
    memory[:] = 1
    shares = np.array_split(memory, threads)
    return Limits(*rates, MEMORY_BYTES / best_seconds(jit.kernel(read), shares, shares[-1].size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=system.default_threads())
    parser.add_argument("--isa")
    args = parser.parse_args()
    print(measure(Jit(isa.choose(args.isa)), args.threads))


if __name__ == "__main__":
    main()
