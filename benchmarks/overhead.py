"""Times the Python around a generation step: `Context.decode` on a backend that computes nothing.

python benchmarks/overhead.py MODEL
"""

import argparse
import time

import numpy as np

from plait.batch import Batch
from plait.formats import open_checkpoint
from plait.models import describe
from plait.runtime.context import Context

STEPS = 640


class Idle:
    """A backend, its storage and its plan."""

    remote = accelerated = False

    def free_bytes(self):
        return 2**60

    def storage(self, states, pages, kv_type, window_pages=0, slots=0):
        return self

    def plan(self, graph):
        return self

    def run(self, step):
        return {"logits": np.empty((len(step.outputs), 1), np.float32)}


def batch_of(sequences: int, rows: int) -> Batch:
    batch = Batch()
    for seq in range(sequences):
        batch.add(tokens=[0] * rows, seq=seq)
    return batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a GGUF file, a folder or a hub name")
    description = describe(open_checkpoint(parser.parse_args().model))
    print("sequences  rows in each  microseconds a step")
    for sequences, rows in [(1, 100), (1, 100_000), (8, 4000), (64, 100), (64, 4000)]:
        context = Context(description, Idle(), size=sequences * (rows + STEPS))
        context.decode(batch_of(sequences, rows))
        step = batch_of(sequences, 1)
        start = time.perf_counter()
        for _ in range(STEPS):
            context.decode(step)
        print(f"{sequences:9}{rows:14}{(time.perf_counter() - start) / STEPS * 1e6:21.0f}")


if __name__ == "__main__":
    main()
