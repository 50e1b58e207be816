"""Times `model.decide` on random weights of Qwen3.5-0.8B's widths, beside llama.cpp on the same prompts.

llama.cpp gets the tokens ready made, and one question a call, as it takes one bidirectional sequence a micro-batch.

python benchmarks/decisions.py FOLDER [--threads N] [--layers N] [--no-peer]
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import shapes

import plait
from plait.formats import open_checkpoint
from plait.formats.gguf_writer import write_gguf
from plait.models.decision import TEMPLATE_KEY
from plait.models.hf.decision_prompts import CODED

STATE = "I was charged twice."
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Which team?", "criteria": {"billing": None, "shipping": None}},
    "angry": {"type": "noul", "instructions": "Is the customer angry?"},
    "urgency": {"type": "score", "instructions": "How urgent is it?", "criteria": ["later", "soon", "today"]},
    "refund": {"type": "noul", "instructions": "Do they ask for their money back, in so many words?"},
}


def write(path: Path, layers: int) -> None:
    whole, plain = shapes.qwen35(), path.with_suffix(".plain")
    settings = whole.settings | {"attention.causal": False, "decision.type": "vllm-d3"}
    vocab = whole.vocab * layers // len(whole.layers) // 64 * 64
    shapes.write(replace(whole, layers=whole.layers[:layers], vocab=vocab, settings=settings, tied=False), plain)
    file = open_checkpoint(plain)
    write_gguf(path, {**file.metadata, TEMPLATE_KEY: CODED["d3"]}, file.tensors)
    plain.unlink()


def best(run: Callable[[], object]) -> float:
    seconds = []
    for _ in range(3):
        start = perf_counter()
        run()
        seconds.append(perf_counter() - start)
    return min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the file goes; one already there is kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--layers", type=int, default=4, choices=range(4, 25, 4))
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    if not (path := args.folder / f"random-d3-{args.layers}-layers-Q4_K_M.gguf").exists():
        write(path, args.layers)
    with plait.load(path, threads=args.threads, context_size=4096, quiet=True) as model:
        inquiry = model.inquiry(STATE, QUESTIONS)
        print(f"{len(QUESTIONS)} questions, {inquiry.tokens} tokens")
        print(f"plait: {inquiry.tokens / best(lambda: model.decide(STATE, QUESTIONS)):.0f} tokens a second")
    if not args.no_peer:
        from peer import Peer

        llama = Peer(path, args.threads, 512)

        def ask() -> None:
            for asked in (asked for step in inquiry.steps for asked in step.asked):
                llama.clear()
                llama.decode({0: asked.prompt.tokens})

        print(f"llama.cpp: {inquiry.tokens / best(ask):.0f} tokens a second")
        llama.close()


if __name__ == "__main__":
    main()
