"""What it costs to run a model in pieces, with two CPU backends standing in for two devices.

python benchmarks/placement.py MODEL.gguf
"""

import argparse
import statistics
import time

from plait.backends.cpu.backend import CpuBackend
from plait.batch import Batch
from plait.formats import open_checkpoint
from plait.models import describe
from plait.placement.composite import Composite
from plait.placement.needs import Needs, weights_in
from plait.placement.placement import Device
from plait.placement.planner import Wishes, plan
from plait.runtime.context import Context

STEPS = 64


def seconds_for_a_step(context: Context) -> float:
    batch = Batch()
    batch.add(tokens=[5])
    start = time.perf_counter()
    context.decode(batch)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    description = describe(open_checkpoint(parser.parse_args().model))
    graph, devices = description.graph(), [Device("one", 2**50), Device("other", 2**50)]
    start = time.perf_counter()
    needs = Needs(description.layers, weights_in(graph), description.states)
    plan(needs, devices[:1], Wishes())
    print(f"planning for one device: {1e3 * (time.perf_counter() - start):.1f} ms")
    # One backend plays both parts, so that the figures show the cost of the cuts and not of idle threads.
    backend = CpuBackend()
    contexts = {"whole, 1 piece": Context(description, backend, size=1024)}
    for label, wishes in (("halves", Wishes(description.layers // 2)), ("experts apart", Wishes(cpu_moe=2**20))):
        if label == "halves" or graph.expert_stacks:
            split = Composite({0: backend, 1: backend}, plan(needs, devices, wishes))
            contexts[f"{label}, {len(split.pieces(graph))} pieces"] = Context(description, split, size=1024)
    rounds = [[seconds_for_a_step(context) for context in contexts.values()] for _ in range(STEPS)]
    for label, times in zip(contexts, zip(*rounds, strict=True), strict=True):
        print(f"{label}: {1e3 * statistics.median(times):.2f} ms a token")


if __name__ == "__main__":
    main()
