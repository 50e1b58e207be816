"""`plait bench`: how fast `Context.decode` reads a prompt, and generates after it."""

import json
import random
import statistics
from argparse import Namespace
from time import perf_counter
from typing import TYPE_CHECKING

import plait
from plait.cli import adapters, loading
from plait.cli.parser import Parser, UsageError, refuse_words
from plait.cli.terminal import write
from plait.errors import ContextLengthError, UnsupportedError

if TYPE_CHECKING:
    from plait.adapter import Mix
    from plait.runtime.context import Context


def configure(parser: Parser) -> None:
    parser.takes("")
    add = parser.add_argument
    add("-p", "--n-prompt", type=int, default=512, metavar="N", help="prompt tokens for each sequence (512)")
    add("-n", "--n-gen", type=int, default=128, metavar="N", help="tokens generated after it (128)")
    add("-r", "--repetitions", type=int, default=3, metavar="N", help="timed runs (3)")
    add("--json", action="store_true", help="print JSON, with every run's rate")
    loading.add_flags(parser)
    adapters.add_flags(parser)


def execute(args: Namespace) -> None:
    from plait.adapter import Mix

    refuse_words(args.words)
    prompt, steps, sequences = args.n_prompt, args.n_gen, args.parallel
    if min(prompt, steps) < 0 or prompt + steps == 0 or args.repetitions < 1:
        raise UsageError("-p and -n cannot be negative or both 0, and -r must be at least 1")
    with loading.load(args) as model:
        if not model.description.generates:
            raise UnsupportedError(f"{model.name} cannot generate text; `plait embed` reports its speed")
        if prompt + steps > model.context_size:
            raise ContextLengthError(f"-p and -n make {prompt + steps} tokens; the context holds {model.context_size}")
        context = model.context(size=sequences * (prompt + steps), sequences=sequences)
        tokens = random.Random(0).choices(range(model.description.vocab_size), k=prompt + steps)
        mix = Mix(adapters.load(model, args))
        _run(context, mix, tokens[: min(prompt, 32)], tokens[prompt:][:2])
        runs = [_run(context, mix, tokens[:prompt], tokens[prompt:]) for _ in range(args.repetitions)]
        setting = {"model": model.name, "threads": getattr(model.backend, "threads", None), "sequences": sequences}

    results = {
        name: (count, [sequences * count / seconds for seconds in times])
        for name, count, times in zip(("prompt", "generation"), (prompt, steps), zip(*runs, strict=True), strict=True)
        if count
    }
    if args.json:
        rates = {name: {"tokens": count, "tokens_per_second": each} for name, (count, each) in results.items()}
        write(json.dumps(setting | rates) + "\n")
        return
    write(", ".join(f"{key} {value}" for key, value in setting.items()) + "\n")
    for name, (count, each) in results.items():
        spread = f"({min(each):.1f} to {max(each):.1f})"
        write(f"{name:<10} {count:>6} tokens {statistics.median(each):>9.1f} tokens/s  {spread}\n")


def _run(context: "Context", mix: "Mix", prompt: list[int], answer: list[int]) -> tuple[float, float]:
    """The seconds that the prompt and the answer take, for all sequences together."""

    def decode(tokens: list[int]) -> None:
        batch = plait.Batch()
        for sequence in range(context.sequences):
            batch.add(tokens=tokens, seq=sequence, adapters=mix)
        context.decode(batch)

    for sequence in range(context.sequences):
        context.remove(sequence)
    start = perf_counter()
    if prompt:
        decode(prompt)
    middle = perf_counter()
    for token in answer:
        decode([token])
    return middle - start, perf_counter() - middle
