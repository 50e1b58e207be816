"""Times generation with and without speculation, and llama.cpp's plain generation, taking turns on each prompt.

python benchmarks/speculation.py MODEL --draft SMALL [--parts varied edits clients] [--only WORD]
"""

import argparse
import statistics
import time
from pathlib import Path

from peer import Peer
from speculation_prompts import EDITS, VARIED

import plait

CLIENTS = 8
CONTEXT = 2048
# llama.cpp is timed on this many tokens, from the middle of the same answer.
PEER_TOKENS = 16


def conversation(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def peer_rate(peer: Peer, prompt: list[int], answer: list[int]) -> float:
    start = max(len(answer) - PEER_TOKENS, 0) // 2
    timed = answer[start : start + PEER_TOKENS]
    peer.clear()
    peer.run({0: prompt + answer[:start]})
    started = time.perf_counter()
    for token in timed:
        peer.decode({0: [token]})
    return len(timed) / (time.perf_counter() - started)


def compare(models: dict[str, plait.Model], peer: Peer, prompts: dict[str, str], options: dict) -> None:
    print("| Prompt | Tokens | llama.cpp |", " | ".join(models), "| Last / off | Last / llama.cpp | Accepted |")
    ratios = []
    for name, prompt in prompts.items():
        replies = [model.chat(conversation(prompt), **options) for model in models.values()]
        off, last = replies[0], replies[-1]
        if any(reply.tokens != off.tokens for reply in replies):
            raise SystemExit(f"{name}: speculation changed the answer")
        theirs = peer_rate(peer, models["Off"].chat_prompt(conversation(prompt)).tokens, off.tokens)
        ratios.append((last.output_rate / off.output_rate, last.output_rate / theirs))
        rates = " | ".join(f"{rate:.1f}" for rate in (theirs, *(reply.output_rate for reply in replies)))
        gains = " | ".join(f"{ratio:.2f}" for ratio in ratios[-1])
        accepted = f"{last.usage.accepted_tokens} of {last.usage.drafted_tokens}"
        print(f"| {name} | {len(off.tokens)} | {rates} | {gains} | {accepted} |", flush=True)
    print("Medians:", *(f"{statistics.median(column):.2f}" for column in zip(*ratios, strict=True)))


def clients(models: dict[str, plait.Model], options: dict, rounds: int) -> None:
    """The prompts are read beforehand, so that only generation is timed."""
    chats = [conversation(prompt) for prompt in VARIED.values()][:CLIENTS]
    rates: dict[str, list[float]] = {name: [] for name in models}
    for model in models.values():
        model.chat_many(chats, max_tokens=1)
    for seed in range(rounds):
        for name, model in models.items():
            started = time.perf_counter()
            # Each round has new answers, which no drafter has read yet.
            replies = model.chat_many(chats, **options | {"temperature": 0.8, "seed": seed})
            rates[name].append(sum(len(reply.tokens) for reply in replies) / (time.perf_counter() - started))
    for name, found in rates.items():
        ratio = statistics.median(own / off for own, off in zip(found, rates["Off"], strict=True))
        print(f"{CLIENTS} clients, {name}:", *(f"{rate:.1f}" for rate in found), f"tokens/s; {ratio:.2f} of off")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft", required=True)
    parser.add_argument("--parts", nargs="+", default=["varied", "edits", "clients"])
    parser.add_argument("--only", default="", help="only the prompts whose names have this word")
    parser.add_argument("-n", type=int, default=64, help="tokens in an answer; an edit has three times as many")
    parser.add_argument("--rounds", type=int, default=3, help="of the clients")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("-t", "--threads", type=int, default=2)
    args = parser.parse_args()
    settings = {"Off": {"speculate": False}, "Lookup": {}, "Lookup and draft": {"draft": args.draft}}
    shared = {"threads": args.threads, "context_size": CONTEXT, "quiet": True}
    models = {name: plait.load(args.model, **shared, **own) for name, own in settings.items()}
    peer = Peer(args.model, args.threads, CONTEXT)
    options = {"max_tokens": args.n, "temperature": args.temperature, "seed": 0}
    for model in models.values():
        model.generate("1 2 3 1 2 3 1 2", max_tokens=16)
    varied, edits = ({name: text for name, text in part.items() if args.only in name} for part in (VARIED, EDITS))
    if "varied" in args.parts and varied:
        compare(models, peer, varied, options)
    if "edits" in args.parts and edits:
        compare({name: models[name] for name in ("Off", "Lookup")}, peer, edits, options | {"max_tokens": 3 * args.n})
    if "clients" in args.parts:
        clients(models, options, args.rounds)


if __name__ == "__main__":
    main()
