"""Times `generate` against a bare `Context.decode` loop, alternating the two.

python benchmarks/generate.py MODEL [--sequences 8] [--samplers]
"""

import argparse
import statistics
import time

import numpy as np

import plait
from plait.engine.sampling.adjusters import adjusters
from plait.engine.sampling.sampler import Sampler

OPEN = {"top_k": 0, "top_p": 1, "min_p": 0}
SAMPLERS = {
    "greedy": {"temperature": 0},
    "default": {},
    "default, penalties and DRY": {"repeat_penalty": 1.1, "dry_multiplier": 0.8},
    "min_p alone": OPEN | {"min_p": 0.05},
    "top_p alone": OPEN | {"top_p": 0.95},
    "typical_p alone": OPEN | {"typical_p": 0.9},
    "top_n_sigma alone": OPEN | {"top_n_sigma": 1},
    "temperature alone": OPEN,
    "mirostat": {"mirostat": 2},
}


def bare(context: plait.Context, prompts: list[list[int]], count: int) -> float:
    """Tokens a second, with no sampling at all."""
    batch = plait.Batch()
    for seq, prompt in enumerate(prompts):
        context.remove(seq)
        batch.add(prompt, seq=seq)
    context.decode(batch)
    start = time.perf_counter()
    for step in range(count):
        batch = plait.Batch()
        for seq in range(len(prompts)):
            batch.add([step + seq], seq=seq)
        context.decode(batch)
    return count * len(prompts) / (time.perf_counter() - start)


def whole(model: plait.Model, prompts: list[list[int]], count: int) -> float:
    """With the prompts cached, every step has one row for each, so the whole call is timed."""
    start = time.perf_counter()
    replies = model.generate_many(prompts, max_tokens=count, ignore_eos=True)
    return sum(len(reply.tokens) for reply in replies) / (time.perf_counter() - start)


def streamed(model: plait.Model, prompts: list[list[int]], count: int) -> float:
    start = time.perf_counter()
    streams = [model.generate(prompt, max_tokens=count, ignore_eos=True, stream=True) for prompt in prompts]
    tokens = sum(len(piece.tokens) for pieces in zip(*streams, strict=True) for piece in pieces)
    return tokens / (time.perf_counter() - start)


def time_samplers(logits: np.ndarray) -> None:
    """On the model's logits, and on the same padded with copies of their unlikely part."""
    rows = [logits, np.concatenate([logits, np.resize(logits[logits < np.quantile(logits, 0.99)], 262_144)])[:262_144]]
    print(f"{'microseconds a token':28}", *(f"{len(row):8}" for row in rows))
    for name, given in SAMPLERS.items():
        options, times = plait.SamplingOptions().updated(given), []
        for row in rows:
            sampler = Sampler(options, adjusters(options, range(64), [], lambda token: b"x"))
            start = time.perf_counter()
            for _ in range(200):
                sampler.pick(row)
            times.append((time.perf_counter() - start) / 200 * 1e6)
        print(f"{name:28}", *(f"{micros:8.0f}" for micros in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a GGUF file, a folder or a hub name")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--samplers", action="store_true", help="time each sampler by itself instead")
    args = parser.parse_args()

    model = plait.load(args.model, threads=args.threads, speculate=False, quiet=True)
    context = model.context()
    prompts = [model.tokenize(f"Story {i}. Once upon a time, there lived a") for i in range(args.sequences)]
    if args.samplers:
        batch = plait.Batch()
        batch.add(prompts[0])
        time_samplers(context.decode(batch).logits[0])
        return
    ways = {"decode": (bare, context), "generate": (whole, model), "stream": (streamed, model)}
    # The first round compiles, touches the pages and caches the prompts.
    rounds = [
        {name: way(on, prompts, args.tokens) for name, (way, on) in ways.items()} for _ in range(args.repeats + 1)
    ]
    for name in ways:
        rate = statistics.median(rates[name] for rates in rounds[1:])
        share = statistics.median(rates[name] / rates["decode"] for rates in rounds[1:])
        print(f"{name:9}{rate:8.1f} tokens/s {share:7.1%}")


if __name__ == "__main__":
    main()
