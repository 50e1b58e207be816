"""What many sequences, long ones and edited ones cost in Python, on toy models whose arithmetic is next to nothing.

python benchmarks/crowds.py [--parts steps edits clients] [--kinds dense windowed hybrid]
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
from overhead import Idle
from toys import CONTEXT, KINDS, row, toy

import plait
from plait.engine.engine import Engine
from plait.engine.speculation.loop import Speculation
from plait.engine.waiting import complete
from plait.runtime.context import Context

sys.path.append(str(Path(__file__).parents[1]))
from tests.server.process import Server

STEPS = 64


class Guessing(Idle):
    """Gives the same logits for every row, so that there is something to sample."""

    logits = np.random.default_rng(0).normal(0, 2, (64, 512)).astype(np.float32)

    def copy(self, source, target, windowed):
        pass

    def run(self, step):
        return {"logits": self.logits[: len(step.outputs)]}


def prompts(count: int, rows: int) -> list[list[int]]:
    return np.random.default_rng(rows).integers(0, 256, (count, rows)).tolist()


def step_time(model: plait.Model, sequences: int, rows: int, **options) -> float:
    """The median milliseconds between two tokens of the last answer, with no arithmetic at all."""
    context = Context(model.description, Guessing(), size=sequences * (rows + 4 * STEPS), sequences=2 * sequences)
    engine, given, times = Engine(context, sequences, Speculation()), prompts(sequences, rows), []
    # The first round caches the prompts.
    for count in (1, STEPS):
        requests = [model.request(prompt, model.options({"max_tokens": count} | options)) for prompt in given]
        requests[-1].on_piece = lambda _: times.append(time.thread_time())
        complete(engine, requests, sequences, lambda _: None)
    return statistics.median(np.diff(times[1:])) * 1000


def steps(paths: list[Path]) -> None:
    row("Python in a step, milliseconds", *(path.stem for path in paths))
    models = [plait.load(path, threads=1, quiet=True) for path in paths]
    for sequences, rows in ((1, 100), (1, 16_000), (64, 100), (64, 4000)):
        row(f"{sequences} sequences of {rows} rows", *(step_time(model, sequences, rows) for model in models))
    row("64 of 100, greedy", *(step_time(model, 64, 100, temperature=0) for model in models))
    penalties = {"repeat_penalty": 1.1, "repeat_last_n": -1, "dry_multiplier": 0.8}
    row("1 of 16000, penalties over it all", *(step_time(model, 1, 16_000, **penalties) for model in models))


def edit_costs(path: Path) -> dict[str, int]:
    """Rows computed again, beyond those from the edit on, after each change to a document of 8,000 tokens."""
    (document,), wasted = prompts(1, 8000), {}
    with plait.load(path, quiet=True) as model:
        model.generate(document, max_tokens=4)
        for name, at in (("at the end", 7990), ("in the middle", 4000), ("there again", 4020), ("early", 500)):
            document[at] += 1
            wasted[name] = at - model.generate(document, max_tokens=4).usage.cached_tokens
    return wasted


def edits(paths: list[Path]) -> None:
    row("Rows replayed before an edit in 8,000", *(path.stem for path in paths))
    costs = list(map(edit_costs, paths))
    for name in costs[0]:
        row(f"An edit {name}", *(str(cost[name]) for cost in costs))


def clients(paths: list[Path]) -> None:
    row("The server's processor time, milliseconds", "whole", "streamed")
    with Server(paths[0], "-t", 1, "-np", 64, "-c", CONTEXT) as server:
        process = psutil.Process(server.process.pid)

        def spent(count: int, **options) -> float:
            before = sum(process.cpu_times()[:2])
            bodies = [{"messages": [{"role": "user", "content": str(client)}], **options} for client in range(count)]
            for connection in [server.send("POST", "/v1/chat/completions", body) for body in bodies]:
                with closing(connection):
                    assert connection.getresponse().read().count(b"finish_reason")
            return (sum(process.cpu_times()[:2]) - before) * 1000

        for name, count, tokens in (("A request", 64, 1), ("A step, 1 client", 1, 512), ("A step, 64 clients", 64, 64)):
            totals = [min(spent(count, max_tokens=tokens, stream=way) for _ in range(3)) for way in (False, True)]
            row(name, *(total / (tokens if tokens > 1 else count) for total in totals))


PARTS = {part.__name__: part for part in (steps, edits, clients)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        paths = [toy(folder, kind) for kind in args.kinds]
        for part in args.parts:
            PARTS[part](paths)


if __name__ == "__main__":
    main()
