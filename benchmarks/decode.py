"""Tokens a second in plait and in llama.cpp, which take turns on the same file and threads.

Each turn reads a prompt and then generates after it, with fixed tokens and no sampling. Figures are medians, and a
ratio is the median of the turns' own ratios, so that a machine whose speed drifts treats both alike.

python benchmarks/decode.py FILE.gguf [FILE.gguf ...]
"""

import argparse
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from peer import Peer

import plait

# Long enough for the other engine's threads to stop spinning.
PAUSE_SECONDS = 0.1
HEADER = (
    "| File | Prompts | Prompt: plait | llama.cpp | Ratio | Generation: plait | llama.cpp | Ratio |\n"
    + "|---" * 8
    + "|"
)


class Ours:
    """`Context.decode` behind the peer's interface."""

    def __init__(self, model: plait.Model, size: int, sequences: int) -> None:
        self.context = model.context(size=size, sequences=sequences)

    def decode(self, spans: dict[int, list[int]]) -> np.ndarray:
        batch = plait.Batch()
        for seq, tokens in spans.items():
            batch.add(tokens=tokens, seq=seq)
        return self.context.decode(batch).logits

    def clear(self) -> None:
        for seq in range(self.context.sequences):
            self.context.remove(seq)


def turn(engine: Ours | Peer, tokens: np.ndarray, prompt: int) -> tuple[float, float]:
    """The prompt and generation rates over all sequences. `tokens` is [sequences, rows]."""
    pieces = np.split(tokens, range(prompt, tokens.shape[1]), axis=1)
    first, *steps = (dict(enumerate(piece.tolist())) for piece in pieces)
    engine.clear()
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    engine.decode(first)
    middle = time.perf_counter()
    for step in steps:
        engine.decode(step)
    end = time.perf_counter()
    return len(tokens) * prompt / (middle - start), len(tokens) * len(steps) / (end - middle)


def compare(path: Path, model: plait.Model, sequences: int, args: argparse.Namespace) -> str:
    prompt = max(1, args.prompt // sequences)
    tokens = np.random.default_rng(0).integers(model.description.vocab_size, size=(sequences, prompt + args.generate))
    size = tokens.size + 32 * sequences
    with closing(Peer(path, model.backend.threads, size, sequences)) as peer:
        engines = Ours(model, size, sequences), peer
        for engine in engines:
            # Compiles kernels and pages the file in.
            turn(engine, tokens[:, : min(prompt, 32) + 1], min(prompt, 32))
        # [repeat, engine, prompt or generation]
        rates = np.array([[turn(engine, tokens, prompt) for engine in engines] for _ in range(args.repeats)])
        engines[0].context.close()
    ours, theirs = np.median(rates, axis=0)
    ratios = rates[:, 0] / rates[:, 1]
    cells = [path.stem, f"{sequences} x {prompt}"]
    for phase in range(2):
        spread = f"{np.median(ratios[:, phase]):.2f} ({ratios[:, phase].min():.2f} to {ratios[:, phase].max():.2f})"
        cells += [f"{ours[phase]:,.1f}", f"{theirs[phase]:,.1f}", spread]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("-t", "--threads", type=int, help="the default is plait's")
    parser.add_argument("-p", "--prompt", type=int, default=512, help="tokens, shared out among the sequences")
    parser.add_argument("-n", "--generate", type=int, default=64, help="steps")
    parser.add_argument("-s", "--sequences", type=int, nargs="+", default=[1, 8], help="one row of results for each")
    parser.add_argument("-r", "--repeats", type=int, default=3)
    args = parser.parse_args()

    print(HEADER)
    for path in args.files:
        with plait.load(path, threads=args.threads, quiet=True) as model:
            for sequences in args.sequences:
                print(compare(path, model, sequences, args), flush=True)
            setup = f"{model.backend.threads} threads, {model.backend.isa.name}"
    print(f"\n{setup}, {args.generate} steps, {args.repeats} turns each")


if __name__ == "__main__":
    main()
