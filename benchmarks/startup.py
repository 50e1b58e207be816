"""From the start of a process to its first token, in plait and in llama-cpp-python; and plait's peak memory.

The cold run starts with an empty kernel cache. The memory bound is 1.15 times the file, plus the keys and values
in use, plus 250 MB. The files are in the system's page cache for every timed run.

python benchmarks/startup.py FILE.gguf [FILE.gguf ...]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Each prints a line at its first token. The arguments are the file and the threads.
OURS = """
import sys, plait
model = plait.load(sys.argv[1], threads=int(sys.argv[2]), quiet=True)
print(model.generate("Why is the sky blue?", max_tokens=1, temperature=0).tokens, flush=True)
"""
THEIRS = """
import sys, peer
model = peer.Peer(sys.argv[1], int(sys.argv[2]), size=512)
print(model.decode({0: model.tokenize("Why is the sky blue?")}).argmax(), flush=True)
"""
# Prints the peak resident bytes, and the bytes of F16 keys and values in use.
MEMORY = """
import sys, plait, psutil
model = plait.load(sys.argv[1], threads=int(sys.argv[2]), quiet=True)
model.generate(list(range(512)), max_tokens=64, ignore_eos=True)
if sys.platform == "win32":
    peak = psutil.Process().memory_info().peak_wset
else:
    import resource
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(peak, (512 + 64) * sum(2 * s.heads * sum(s.stored_widths) for s in model.description.states))
"""


def first_line(script: str, path: Path, threads: int, cache: str) -> tuple[float, str]:
    """The seconds until a new process prints a line, and the line."""
    command = [sys.executable, "-c", script, str(path.resolve()), str(threads)]
    # An installed package has its bytecode, so a checkout must be allowed to keep its own.
    environment = os.environ | {"PLAIT_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parent, env=environment
    ) as run:
        line = run.stdout.readline()
        seconds = time.perf_counter() - start
    if run.returncode:
        raise SystemExit(f"the run on {path} failed")
    return seconds, line


def measure(path: Path, threads: int, repeats: int) -> str:
    with tempfile.TemporaryDirectory() as cache:
        first_line(THEIRS, path, threads, cache)
        cold, _ = first_line(OURS, path, threads, cache)
        turns = [[first_line(script, path, threads, cache)[0] for script in (OURS, THEIRS)] for _ in range(repeats)]
        peak, stored = map(int, first_line(MEMORY, path, threads, cache)[1].split())
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    bound = 1.15 * path.stat().st_size + stored + 250e6
    times = f"{ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f} | {cold - ours:.1f} s"
    return f"| {path.stem} | {times} | {peak / 1e6:,.0f} MB | {bound / 1e6:,.0f} MB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--repeats", type=int, default=5)
    args = parser.parse_args()

    print("| File | First token: plait | llama-cpp-python | Ratio | Cold run's compiling | Peak memory | Bound |")
    print("|---|---|---|---|---|---|---|")
    for path in args.files:
        print(measure(path, args.threads, args.repeats), flush=True)


if __name__ == "__main__":
    main()
