"""The headline table: plait, llama.cpp and OpenVINO GenAI take turns on each workload, with the same file and threads.

Rates are tokens a second, the median of the turns. A ratio is the median of the turns' own ratios. "Of limit" is the
least time that this machine's arithmetic or memory allows, whichever is longer, over plait's time. The limits are
measured in every turn, and the best is used; they count no scales, loads or additions.

python benchmarks/table.py
python benchmarks/table.py --rows 135m granite --results results.json   # these rows join those in the file
python benchmarks/table.py --rows --results results.json --chart chart.svg   # measures nothing
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import chart
import files
import limits
import numpy as np
from decode import PAUSE_SECONDS, Ours, turn
from peer import Peer

import plait
from plait.backends.cpu import isa, system
from plait.backends.cpu.profile import Line, Profile
from plait.formats.files import atomic_path, read_object
from plait.quant.layouts import FLOATS

OURS, PEERS = "plait", ("llama.cpp", "OpenVINO")
PHASES = ("Prompt", "Generation")


class Workload(NamedTuple):
    title: str
    model: str
    kind: str
    prompt: int = 512  # for each sequence
    sequences: int = 1


WORKLOADS = {
    "q4_k_m": Workload("SmolLM2-1.7B Q4_K_M", files.LARGE, "Q4_K_M"),
    "q4_0": Workload("SmolLM2-1.7B Q4_0", files.LARGE, "Q4_0"),
    "q8_0": Workload("SmolLM2-1.7B Q8_0", files.LARGE, "Q8_0"),
    "135m": Workload("SmolLM2-135M Q8_0", files.SMALL, "Q8_0"),
    "long": Workload("SmolLM2-135M Q8_0, 4,096 tokens", files.SMALL, "Q8_0", prompt=4096),
    "granite": Workload("Granite 1B-A400M Q4_K_M", files.EXPERTS, "Q4_K_M"),
    "batch": Workload("SmolLM2-1.7B Q4_K_M, 8 sequences of 64", files.LARGE, "Q4_K_M", prompt=64, sequences=8),
}


def measure(workload: Workload, args: argparse.Namespace) -> dict:
    """Each engine's rates as [turn, phase], the machine's limits, and plait's work in each phase."""
    path = files.made(args.folder, workload.model, workload.kind)
    sequences, prompt = workload.sequences, workload.prompt
    size = sequences * (prompt + args.generate + 32)
    with (
        plait.load(path, threads=args.threads, quiet=True) as model,
        closing(Peer(path, args.threads, size, sequences)) as peer,
    ):
        engines = {OURS: partial(turn, Ours(model, size, sequences)), PEERS[0]: partial(turn, peer)}
        if openvino := _openvino(path, args.threads):
            engines[PEERS[1]] = openvino
        draw = partial(np.random.default_rng(0).integers, model.description.vocab_size)
        for engine in engines.values():
            # Compiles kernels and pages the file in.
            engine(draw(size=(sequences, 34)), 32)
        rates, measured = {name: [] for name in engines}, []
        for _ in range(args.repeats):
            tokens = draw(size=(sequences, prompt + args.generate))
            time.sleep(PAUSE_SECONDS)
            measured.append(limits.measure(model.backend.jit, args.threads))
            for name, engine in engines.items():
                time.sleep(PAUSE_SECONDS)
                rates[name].append(engine(tokens, prompt))
        return {"rates": rates, "limits": np.max(measured, axis=0).tolist(), "work": _work(model, size, tokens, prompt)}


def _openvino(path: Path, threads: int) -> Callable | None:
    from openvino_peer import OpenVino

    try:
        with redirect_stdout(sys.stderr):
            return OpenVino(path, threads).turn
    except (RuntimeError, IndexError) as error:
        print(f"OpenVINO cannot load {path.name}: {str(error).strip().splitlines()[-1]}", file=sys.stderr)
        return None


def _work(model: plait.Model, size: int, tokens: np.ndarray, prompt: int) -> list[list[float]]:
    """What a token of each phase needs, in the order of `Limits`. The profile counts it."""
    profile, engine, work = Profile(model.backend), Ours(model, size, len(tokens)), []
    for phase in ([tokens[:, :prompt]], np.hsplit(tokens[:, prompt:], tokens.shape[1] - prompt)):
        for step in phase:
            engine.decode(dict(enumerate(step.tolist())))
        totals = np.sum([_needs(line) for line in profile.take()], axis=0)
        work.append((totals / sum(step.size for step in phase)).tolist())
    return work


def _needs(line: Line) -> tuple[int, int, int]:
    in_floats = line.op.split()[-1] in ("Attend", *map(str, FLOATS))
    return (0, line.macs, line.bytes) if in_floats else (line.macs, 0, line.bytes)


def _cells(row: dict, phase: int) -> list[str]:
    rates = {name: np.array(turns)[:, phase] for name, turns in row["rates"].items()}
    ours = np.median(rates[OURS])
    cells = [_rate(ours)]
    for peer in PEERS:
        theirs = rates.get(peer)
        cells += ["", ""] if theirs is None else [_rate(np.median(theirs)), f"{np.median(rates[OURS] / theirs):.2f}"]
    integers, floats, memory = np.divide(row["work"][phase], row["limits"])
    seconds, bound = max((integers + floats, "arithmetic"), (memory, "memory"))
    return [*cells, f"{seconds * ours:.0%} {bound}"]


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"


def table(rows: dict[str, dict]) -> str:
    """Markdown, padded so that it also reads in a terminal."""
    others = [*(cell for peer in PEERS for cell in (peer, "Ratio")), "Of limit"]
    lines = [["Workload", *(cell for phase in PHASES for cell in (f"{phase}: {OURS}", *others))]]
    lines += [[title, *_cells(row, 0), *_cells(row, 1)] for title, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _setup(args: argparse.Namespace) -> str:
    peers = ", ".join(f"{name} {version(name)}" for name in ("llama-cpp-python", "openvino-genai"))
    return f"{args.threads} threads, {isa.choose().name}, {args.generate} steps after the prompt; {peers}"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--rows", nargs="*", type=str.lower, choices=WORKLOADS, default=list(WORKLOADS), help="the default is all")
    add("--folder", type=Path, default=Path("build/models"), help="for the models; making them all takes 11 GB")
    add("--results", type=Path, help="a JSON file that keeps each row's latest figures")
    add("--chart", type=Path, help="an SVG file to write")
    add("-t", "--threads", type=int, default=system.default_threads())
    add("-n", "--generate", type=int, default=32, help="steps")
    add("-r", "--repeats", type=int, default=3, help="turns")
    args = parser.parse_args()
    if min(args.threads, args.generate, args.repeats) < 1:
        parser.error("-t, -n and -r must be at least 1")
    return args


def main() -> None:
    args = _arguments()
    results = {"setup": _setup(args), "rows": {}} | (read_object(args.results, optional=True) if args.results else {})
    if args.rows and results["setup"] != _setup(args):
        raise SystemExit(f"{args.results} was measured with {results['setup']}, and this run has {_setup(args)}")
    for name in args.rows:
        print(f"timing {WORKLOADS[name].title}", file=sys.stderr, flush=True)
        results["rows"][name] = measure(WORKLOADS[name], args)
        if args.results:
            with atomic_path(args.results) as draft:
                draft.write_text(json.dumps(results))
    rows = {workload.title: results["rows"][name] for name, workload in WORKLOADS.items() if name in results["rows"]}
    if not rows:
        raise SystemExit("there are no rows to show")
    middle = limits.Limits(*np.median([row["limits"] for row in rows.values()], axis=0))
    print(f"{table(rows)}\n\n{results['setup']}\nLimits, the median over the rows: {middle}")
    if args.chart:
        medians = {
            title: {name: np.median(turns, axis=0).tolist() for name, turns in row["rates"].items()}
            for title, row in rows.items()
        }
        args.chart.write_text(chart.bars(medians, (OURS, *PEERS), PHASES, _rate), encoding="utf-8")


if __name__ == "__main__":
    try:
        main()
    except plait.PlaitError as error:
        raise SystemExit(error) from None
