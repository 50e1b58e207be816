"""Two stages or two replicas, with one core each, against a plain server on one core. Rates are timed at the client.

python benchmarks/cluster.py stages MODEL     # one stream's rate, a prompt's, the cost of a hop, and memory
python benchmarks/cluster.py replicas MODEL   # the rate of many streams, and what they cost the front

It runs itself in a network namespace that has only loopback, so it needs Linux.
"""

import argparse
import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from serve import PROMPT_ROWS, compare, rate, streamed

sys.path.append(str(Path(__file__).parents[1]))
from tests.cluster import namespace
from tests.server.process import Server

PATH = "/v1/completions"
FLAGS = ("-t", 1, "-c", 2048, "--no-speculate")
LONG_PROMPT_ROWS = 256
_seeds = itertools.count()


def prompt(rows: int) -> list[int]:
    """One that no cache has."""
    return np.random.default_rng(next(_seeds)).integers(100, 10_000, rows).tolist()


def pinned(processes: list[psutil.Process]) -> list[psutil.Process]:
    for process, core in zip(processes, sorted(os.sched_getaffinity(0)), strict=False):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, {core})
    return processes


def private_mib(process: psutil.Process) -> str:
    memory = process.memory_info()
    return f"{(memory.rss - memory.shared) / 2**20:,.0f} MiB"


def stages(plain: Server, parted: Server, args: argparse.Namespace) -> None:
    workers = pinned(namespace.named("ray::StageWorker"))
    servers = {"one process": plain, "two stages": parted}
    body = {"prompt": prompt(PROMPT_ROWS), "max_tokens": args.tokens, "ignore_eos": True, "seed": 1}
    print(parted.log + "One stream")
    ways = {name: lambda server=server: streamed(server, PATH, [body]) for name, server in servers.items()}
    one, two = compare(ways, args.repeats).T
    print(f"a hop: {np.median(1000 / two - 1000 / one) / 2:.2f} ms")

    def read(server: Server) -> float:
        body = {"prompt": prompt(LONG_PROMPT_ROWS), "max_tokens": 1}
        return rate(lambda: server.post(PATH, body).json["usage"]["prompt_tokens"])

    print(f"A prompt of {LONG_PROMPT_ROWS} tokens")
    compare({name: lambda server=server: read(server) for name, server in servers.items()}, 2)
    whole, front = (private_mib(psutil.Process(server.process.pid)) for server in servers.values())
    print(f"memory: one process {whole}; the stages {', '.join(map(private_mib, workers))}; their server {front}")


def replicas(plain: Server, copies: Server, args: argparse.Namespace) -> None:
    pinned(namespace.named("ray::ServeReplica"))
    options = {"max_tokens": args.tokens, "ignore_eos": True}
    front, spent = psutil.Process(copies.process.pid), []

    def crowd(server: Server, clients: int) -> float:
        before, start = sum(front.cpu_times()[:2]), time.perf_counter()
        found = streamed(server, PATH, [{"prompt": prompt(4), **options} for _ in range(clients)])
        if server is copies:
            spent.append((sum(front.cpu_times()[:2]) - before, time.perf_counter() - start))
        return found

    print(f"{args.clients} streams for each replica")
    ways = {"one process": lambda: crowd(plain, args.clients), "two replicas": lambda: crowd(copies, 2 * args.clients)}
    with Server(args.model, *FLAGS) as other, ThreadPoolExecutor(2) as pool:
        pinned([psutil.Process(server.process.pid) for server in (plain, other)])
        # What the two cores can do together, with no Ray in the way.
        ways["two processes"] = lambda: 2 * min(pool.map(crowd, (plain, other), [args.clients] * 2))
        compare(ways, args.repeats)
    cpu, wall = np.sum(spent[1:], axis=0)
    tokens = args.repeats * 2 * args.clients * args.tokens
    print(f"the front: {cpu / wall:.1%} of a core, {1000 * cpu / tokens:.2f} ms a token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=("stages", "replicas"))
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=4, help="for each replica")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if not namespace.inside():
        command = namespace.command(os.path.abspath(__file__), *sys.argv[1:])
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(namespace.ROOT), os.environ.get("PYTHONPATH")]))
        os.execvp(command[0], command)
    with Server(args.model, *FLAGS) as plain, Server(args.model, *FLAGS, f"--{args.kind}", 2) as cluster:
        pinned([psutil.Process(plain.process.pid)])
        (stages if args.kind == "stages" else replicas)(plain, cluster, args)
        cluster.process.terminate()
        cluster.process.wait()


if __name__ == "__main__":
    main()
