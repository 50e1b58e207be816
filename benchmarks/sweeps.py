"""plait beside llama.cpp as one thing varies, on a few layers of random weights in real models' shapes.

python benchmarks/sweeps.py types [Q3_K ...]    each weight type
python benchmarks/sweeps.py rows [1 2 ...]      the rows in a step
python benchmarks/sweeps.py threads [1 8 ...]   threads, alone and beside a program that keeps one core busy
python benchmarks/sweeps.py shapes [8B ...]     a large vocabulary, a long context, many sequences
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from decode import HEADER, PAUSE_SECONDS, Ours, compare
from peer import Peer
from random_weights import LLAMA_8B, Llama

import plait
from plait.formats.gguf_writer import write_gguf
from plait.quant.layouts import LAYOUTS, Q8_0, Layout

# A quarter of SmolLM2-1.7B.
QUARTER = Llama(6, 2048, 8192, 32, 32, 12288)
# The model, its type, sequences and prompt tokens.
SHAPES = {
    "8B": (LLAMA_8B._replace(layers=2), None, 1, 256),
    "16k": (Llama(3, 576, 1536, 9, 3, 4096), Q8_0, 1, 16384),
    "64": (QUARTER, None, 64, 512),
}


@contextmanager
def written(name: str, shape: Llama, layout: Layout | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(path := Path(folder, f"{name}.gguf"), *shape.contents(layout))
        yield path


def show(path: Path, args: argparse.Namespace, sequences: int = 1, threads: int | None = None, note: str = "") -> None:
    with plait.load(path, threads=threads, quiet=True) as model:
        print(compare(path, model, sequences, args).replace(path.stem, note or path.stem, 1), flush=True)


def types(args: argparse.Namespace) -> None:
    print(HEADER)
    for layout in (layout for layout in LAYOUTS if layout.name in (args.values or [layout.name])):
        with written(layout.name, QUARTER, layout) as path:
            show(path, args)


def shapes(args: argparse.Namespace) -> None:
    print(HEADER)
    for name in args.values or SHAPES:
        shape, layout, sequences, args.prompt = SHAPES[name]
        with written(name, shape, layout) as path:
            show(path, args, sequences)


def threads(args: argparse.Namespace) -> None:
    print(HEADER)
    with written("Q4_K_M", QUARTER) as path:
        for count in map(int, args.values or [1, 2, 4, 8]):
            show(path, args, threads=count, note=f"{count} threads")
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
            try:
                show(path, args, note="Beside a busy program")
            finally:
                rival.kill()


def step_seconds(engine: Ours | Peer, rows: int) -> float:
    engine.clear()
    time.sleep(PAUSE_SECONDS / 4)
    start = time.perf_counter()
    engine.decode({0: list(range(rows))})
    return time.perf_counter() - start


def rows(args: argparse.Namespace) -> None:
    counts = [int(value) for value in args.values] or range(1, 65)
    print("| Rows | plait, ms | llama.cpp | Ratio |\n|---|---|---|---|")
    with written("Q4_K_M", QUARTER) as path, plait.load(path, quiet=True) as model:
        size = max(counts) + 32
        with closing(Peer(path, model.backend.threads, size)) as peer:
            engines = Ours(model, size, 1), peer
            for count in counts:
                seconds = [[step_seconds(engine, count) for engine in engines] for _ in range(args.repeats)]
                ours, theirs = 1e3 * np.min(seconds, axis=0)
                print(f"| {count} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} |", flush=True)


def main() -> None:
    sweeps = {sweep.__name__: sweep for sweep in (types, rows, threads, shapes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweep", choices=sweeps)
    parser.add_argument("values", nargs="*")
    parser.add_argument("-p", "--prompt", type=int, default=256)
    parser.add_argument("-n", "--generate", type=int, default=16)
    parser.add_argument("-r", "--repeats", type=int, default=3)
    args = parser.parse_args()
    sweeps[args.sweep](args)


if __name__ == "__main__":
    main()
