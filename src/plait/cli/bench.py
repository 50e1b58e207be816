"""`plait bench`: how fast `Context.decode` reads a prompt, and generates after it."""

import json
import random
import statistics
from argparse import Namespace
from dataclasses import asdict, replace
from time import perf_counter
from typing import TYPE_CHECKING

import plait
from plait.cli import adapters, loading
from plait.cli.parser import Parser, UsageError, refuse_words
from plait.cli.terminal import write
from plait.errors import ContextLengthError, UnsupportedError

if TYPE_CHECKING:
    from plait.adapter import Mix
    from plait.backends.cpu.backend import CpuBackend
    from plait.backends.cpu.profile import Line
    from plait.runtime.context import Context


def configure(parser: Parser) -> None:
    parser.takes("")
    add = parser.add_argument
    add("-p", "--n-prompt", type=int, default=512, metavar="N", help="prompt tokens for each sequence (512)")
    add("-n", "--n-gen", type=int, default=128, metavar="N", help="tokens generated after it (128)")
    add("-r", "--repetitions", type=int, default=3, metavar="N", help="timed runs (3)")
    add("--profile", action="store_true", help="run once more, and print the time of each op (CPU only)")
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
        if args.profile:
            _cpu_backend(model)
        context = model.context(size=sequences * (prompt + steps), sequences=sequences)
        tokens = random.Random(0).choices(range(model.description.vocab_size), k=prompt + steps)
        mix = Mix(adapters.load(model, args))
        _run(context, mix, tokens[: min(prompt, 32)], tokens[prompt:][:2])
        runs = [_run(context, mix, tokens[:prompt], tokens[prompt:]) for _ in range(args.repetitions)]
        context.close()
        profiles = _profiles(model, mix, sequences, tokens[:prompt], tokens[prompt:]) if args.profile else {}
        setting = {"model": model.name, "threads": getattr(model.backend, "threads", None), "sequences": sequences}

    results = {
        name: (count, [sequences * count / seconds for seconds in times])
        for name, count, times in zip(("prompt", "generation"), (prompt, steps), zip(*runs, strict=True), strict=True)
        if count
    }
    if args.json:
        rates = {name: {"tokens": count, "tokens_per_second": each} for name, (count, each) in results.items()}
        for name, lines in profiles.items():
            rates[name]["profile"] = [asdict(line) for line in lines]
        write(json.dumps(setting | rates) + "\n")
        return
    write(", ".join(f"{key} {value}" for key, value in setting.items()) + "\n")
    for name, (count, each) in results.items():
        spread = f"({min(each):.1f} to {max(each):.1f})"
        write(f"{name:<10} {count:>6} tokens {statistics.median(each):>9.1f} tokens/s  {spread}\n")
    for name, lines in profiles.items():
        write(_table(name, lines, steps if name == "generation" else 1))


def _cpu_backend(model: "plait.Model") -> "CpuBackend":
    from plait.backends.cpu.backend import CpuBackend

    if not isinstance(model.backend, CpuBackend):
        raise UnsupportedError("--profile times CPU kernels, and this model is wholly or partly on a CUDA device")
    return model.backend


def _profiles(
    model: "plait.Model", mix: "Mix", sequences: int, prompt: list[int], answer: list[int]
) -> dict[str, list["Line"]]:
    from plait.backends.cpu.profile import Profile

    profile = Profile(_cpu_backend(model))
    context = model.context(size=sequences * (len(prompt) + len(answer)), sequences=sequences)
    # The first run builds the program and touches its memory.
    _run(context, mix, prompt, answer[:2])
    _clear(context)
    profile.take()
    profiles = {}
    for name, steps in (("prompt", [prompt] if prompt else []), ("generation", [[token] for token in answer])):
        if steps:
            _decode(context, mix, steps)
            profiles[name] = profile.take()
    return profiles


def _table(name: str, lines: list["Line"], steps: int) -> str:
    total, width = sum(line.seconds for line in lines), max(len(line.op) for line in lines)
    unit = "ms a step" if name == "generation" else "ms"
    rows = [f"\n{name:<{width}}  {'kernel':<16}{unit:>10}{'share':>8}{'GB/s':>8}{'GMAC/s':>8}"]
    for line in [*lines, replace(lines[0], op="Total", kernel="", seconds=total, bytes=0, macs=0)]:
        times = f"{1e3 * line.seconds / steps:>10.3f}{line.seconds / total:>8.1%}"
        rates = "".join(f"{count / line.seconds / 1e9:>8.1f}" for count in (line.bytes, line.macs) if count)
        rows.append(f"{line.op:<{width}}  {line.kernel:<16}{times}{rates}")
    return "\n".join(rows) + "\n"


def _run(context: "Context", mix: "Mix", prompt: list[int], answer: list[int]) -> tuple[float, float]:
    """The seconds that the prompt and the answer take, for all sequences together."""
    _clear(context)
    return _decode(context, mix, [prompt] if prompt else []), _decode(context, mix, [[token] for token in answer])


def _clear(context: "Context") -> None:
    for sequence in range(context.sequences):
        context.remove(sequence)


def _decode(context: "Context", mix: "Mix", steps: list[list[int]]) -> float:
    """Give every sequence each step's tokens, and return the seconds taken."""
    start = perf_counter()
    for tokens in steps:
        batch = plait.Batch()
        for sequence in range(context.sequences):
            batch.add(tokens=tokens, seq=sequence, adapters=mix)
        context.decode(batch)
    return perf_counter() - start
