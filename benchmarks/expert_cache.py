"""Speed and peak memory against the expert cache's budget, each in a process of its own.

It reads a prompt and then generates greedily, and fails if any budget changes one bit of the logits.
The file is in the system's page cache, unless memory is too small for it.

python benchmarks/expert_cache.py MODEL [--budgets off 800M 400M 200M 100M 20M] [--device cuda]
"""

import argparse
import hashlib
import inspect
import json
import subprocess
import sys
import textwrap
import time

import psutil

import plait

QUESTION = "Explain how a city's water supply works, from the reservoir to the tap, and what can go wrong."


def peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(args: argparse.Namespace) -> dict:
    model = plait.load(args.model, expert_cache=args.one, device=args.device, threads=args.threads, quiet=True)
    context, digest, caches = model.context(), hashlib.sha256(), model.backend.expert_caches

    def decode(tokens: list[int]) -> list[int]:
        batch = plait.Batch()
        batch.add(tokens)
        logits = context.decode(batch).logits
        digest.update(logits.tobytes())
        return [int(logits.argmax())]

    # The first step loads the kernels.
    decode([1])
    context.remove(0)
    # A repeated prompt would get a repeated answer, whose few experts would flatter the cache.
    prompt = model.tokenize(f"{inspect.getsource(textwrap)}\n\nQuestion: {QUESTION}\nAnswer:")
    prompt = prompt[-args.prompt :]
    start = time.perf_counter()
    token = decode(prompt)
    for cache in caches:
        cache.hits = cache.misses = 0
    middle = time.perf_counter()
    for _ in range(args.tokens):
        token = decode(token)
    return {
        "generating": args.tokens / (time.perf_counter() - middle),
        "reading": len(prompt) / (middle - start),
        "hits": ", ".join(f"{cache.hit_rate:.0%}" for cache in caches),
        "peak": peak_bytes(),
        "digest": digest.hexdigest(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--budgets", nargs="+", default=["off", "800M", "400M", "200M", "100M", "20M"])
    parser.add_argument("--prompt", type=int, default=256, help="tokens to read")
    parser.add_argument("--tokens", type=int, default=64, help="tokens to generate")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(measure(args)))
        return

    print("| Budget | Prompt, tokens/s | Generating, tokens/s | Hits while generating | Peak memory |")
    print("|---|---|---|---|---|")
    digests = set()
    for budget in args.budgets:
        run = subprocess.run([sys.executable, *sys.argv, "--one", budget], stdout=subprocess.PIPE, check=True)
        found = json.loads(run.stdout)
        rates = f"{found['reading']:.0f} | {found['generating']:.1f}"
        print(f"| {budget} | {rates} | {found['hits']} | {found['peak'] / 1e6:,.0f} MB |", flush=True)
        digests.add(found["digest"])
    if len(digests) > 1:
        raise SystemExit("the logits depend on the budget")
    print("\nEvery budget gave the same logits.")


if __name__ == "__main__":
    main()
