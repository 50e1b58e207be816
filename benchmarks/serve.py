"""What the server costs, timed at the client from sending to the last byte, with prompts already cached.

python benchmarks/serve.py MODEL                  # one streaming client against `generate`; idle CPU
python benchmarks/serve.py FILE.gguf --clients 8  # several against llama.cpp's batched decode, with no server
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

import plait

sys.path.append(str(Path(__file__).parents[1]))
from tests.server.process import Server

PROMPT_ROWS = 16
# Long enough for the last engine's threads to stop spinning.
PAUSE_SECONDS = 0.1
PERSON = {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
# Too long to be finished within the benchmark's tokens.
SCHEMA = {"type": "array", "minItems": 100, "items": {"type": "object", "properties": PERSON, "required": [*PERSON]}}
MESSAGES = [{"role": "user", "content": "List a hundred made-up people, with their names and ages, as JSON."}]


def streamed(server: Server, path: str, bodies: list[dict]) -> float:
    def count(body: dict) -> int:
        connection = server.send("POST", path, body | {"stream": True})
        with closing(connection):
            *_, last, _done = (line for line in connection.getresponse() if line.startswith(b"data: "))
        return json.loads(last.removeprefix(b"data: "))["timings"]["predicted_n"]

    with ThreadPoolExecutor(len(bodies)) as pool:
        return rate(lambda: sum(pool.map(count, bodies)))


def rate(generate: Callable[[], int]) -> float:
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    return generate() / (time.perf_counter() - start)


def compare(ways: dict[str, Callable[[], float]], repeats: int) -> np.ndarray:
    """The ways take turns, and the first is the baseline. The first round compiles and fills the cache."""
    rates = np.array([[way() for way in ways.values()] for _ in range(repeats + 1)])[1:]
    for name, own, ratios in zip(ways, rates.T, (rates / rates[:, :1]).T, strict=True):
        spread = f"{statistics.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"{name:24}{statistics.median(own):8.1f} tokens/s  {spread}")
    return rates


def one_client(server: Server, args: argparse.Namespace) -> None:
    options = {"max_tokens": args.tokens, "seed": 1}
    free, path = options | {"ignore_eos": True}, "/v1/chat/completions"
    with plait.load(args.model, threads=args.threads, quiet=True) as model:
        ways = {
            "Python": lambda: rate(lambda: model.chat(MESSAGES, **free).usage.output_tokens),
            "server": lambda: streamed(server, path, [{"messages": MESSAGES, **free}]),
            "server, JSON schema": lambda: streamed(
                server, path, [{"messages": MESSAGES, "json_schema": SCHEMA, **options}]
            ),
        }
        compare(ways, args.repeats)
    process = psutil.Process(server.process.pid)
    time.sleep(0.5)
    before = sum(process.cpu_times()[:2]), process.num_ctx_switches().voluntary
    time.sleep(3)
    seconds, wakes = np.subtract((sum(process.cpu_times()[:2]), process.num_ctx_switches().voluntary), before)
    print(f"idle for 3 s: {seconds:.2f} s of CPU, {wakes:.0f} wake-ups")


def many_clients(server: Server, args: argparse.Namespace) -> None:
    from decode import turn
    from peer import Peer

    tokens = np.random.default_rng(0).integers(100, 10_000, size=(args.clients, PROMPT_ROWS + args.tokens))
    options = {"max_tokens": args.tokens, "ignore_eos": True}
    bodies = [{"prompt": row[:PROMPT_ROWS].tolist(), **options} for row in tokens]
    with closing(Peer(args.model, args.threads, tokens.size + 32 * args.clients, args.clients)) as peer:
        ways = {
            "llama.cpp, no server": lambda: turn(peer, tokens, PROMPT_ROWS)[1],
            f"server, {args.clients} clients": lambda: streamed(server, "/v1/completions", bodies),
        }
        compare(ways, args.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    with Server(args.model, "-t", args.threads, "-np", args.clients) as server:
        (one_client if args.clients == 1 else many_clients)(server, args)


if __name__ == "__main__":
    main()
