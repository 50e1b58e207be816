"""What this machine can do at best: its integer and float multiply rates, and how fast it reads memory.

python benchmarks/limits.py [--threads N] [--isa avx2]
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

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
        for _ in range(15):
            start = time.perf_counter()
            list(pool.map(lambda array: kernel(array, count), arrays))
            seconds.append(time.perf_counter() - start)
    return min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=system.default_threads())
    parser.add_argument("--isa")
    args = parser.parse_args()
    jit = Jit(isa.choose(args.isa))
    for name, kernel, per_lane in (("int8", integers, 4), ("float32", floats, 1)):
        seconds = best_seconds(jit.kernel(kernel), [np.zeros(64, np.int32) for _ in range(args.threads)], TURNS)
        print(f"{name}: {args.threads * TURNS * CHAINS * jit.isa.lanes * per_lane / seconds / 1e9:.0f} GMAC/s")
    memory = system.reserve(MEMORY_BYTES, dense=True).view(np.int32).reshape(-1, 16)
    memory[:] = 1
    shares = np.array_split(memory, args.threads)
    print(f"memory: {MEMORY_BYTES / best_seconds(jit.kernel(read), shares, shares[-1].size) / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
