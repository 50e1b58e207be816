"""What LoRAs on all of a model's layers cost: the time with them, over the time without.

The base model and the adapted one take turns, a prompt or a step each, so that a machine whose speed drifts treats
both alike. The adapters are random. Figures are medians.

python benchmarks/adapters.py FILE.gguf
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import plait
from plait.adapter import Adapter, Changes, LowRank, Mix


def random_lora(model: plait.Model, seed: int, rank: int, dtype: str) -> Adapter:
    rng = np.random.default_rng(seed)

    def factor(*shape: int) -> np.ndarray:
        return ((rng.random(shape, np.float32) - 0.5) * 0.05).astype(dtype).astype(np.float32)

    matrices = set(model.description.graph().matrices)
    pairs = {}
    for name, tensor in model.description.tensors.items():
        if name.startswith("blk.") and tensor in matrices:
            *stack, outputs, inputs = tensor.shape
            pairs[name] = LowRank(factor(*stack, rank, inputs), factor(*stack, outputs, rank))
    return Adapter(f"random {seed}", Changes(pairs))


def seconds(context: plait.Context, tokens: np.ndarray, mixes: Sequence[Mix | None]) -> float:
    batch = plait.Batch()
    for seq, (ids, mix) in enumerate(zip(tokens, mixes, strict=True)):
        batch.add(tokens=ids, seq=seq, adapters=mix)
    start = time.perf_counter()
    context.decode(batch)
    return time.perf_counter() - start


def compare(model: plait.Model, sequences: int, adapters: list[Adapter], args: argparse.Namespace) -> str:
    prompt = max(1, args.prompt // sequences)
    tokens = np.random.default_rng(0).integers(model.description.vocab_size, size=(sequences, prompt + args.generate))
    choices = ([None] * sequences, [Mix({adapters[seq % len(adapters)]: 1.0}) for seq in range(sequences)])
    sides = [(model.context(size=tokens.size, sequences=sequences), mixes) for mixes in choices]

    def both(rows: np.ndarray, fresh: bool) -> list[float]:
        for context, _ in sides if fresh else ():
            for seq in range(sequences):
                context.remove(seq)
        return [seconds(context, rows, mixes) for context, mixes in sides]

    # Compiles kernels and packs the adapters.
    both(tokens[:, :1], fresh=True)
    reading = [both(tokens[:, :prompt], fresh=True) for _ in range(args.repeats)]
    steps = [both(tokens[:, row : row + 1], fresh=False) for row in range(prompt, tokens.shape[1])]
    cells = [f"{sequences} x {prompt}", str(len(adapters))]
    for rows, times in ((sequences * prompt, np.array(reading)), (sequences, np.array(steps))):
        cells += [f"{rate:,.1f}" for rate in rows / np.median(times, axis=0)]
        cells.append(f"{np.median(times[:, 1] / times[:, 0]) - 1:.0%}")
    for context, _ in sides:
        context.close()
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("-t", "--threads", type=int, help="the default is plait's")
    parser.add_argument("-p", "--prompt", type=int, default=512, help="tokens, shared out among the sequences")
    parser.add_argument("-n", "--generate", type=int, default=32, help="steps")
    parser.add_argument("-s", "--sequences", type=int, nargs="+", default=[1, 8], help="one row of results for each")
    parser.add_argument("-a", "--adapters", type=int, default=4, help="the sequences take these in rotation")
    parser.add_argument("-r", "--repeats", type=int, default=3, help="of the prompt")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--dtype", choices=["float32", "float16"], default="float32", help="the adapters' precision")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    print("| Prompts | Adapters | Prompt: base | adapted | Cost | Generation: base | adapted | Cost |")
    print("|---|---|---|---|---|---|---|---|")
    with plait.load(args.file, threads=args.threads, device=args.device, quiet=True) as model:
        count = min(args.adapters, max(args.sequences))
        adapters = [random_lora(model, seed, args.rank, args.dtype) for seed in range(count)]
        for sequences in args.sequences:
            print(compare(model, sequences, adapters[:sequences], args), flush=True)


if __name__ == "__main__":
    main()
