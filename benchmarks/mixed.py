"""Times a text-embedding-text prompt against a token prompt of the same length, alternating the two.

python benchmarks/mixed.py MODEL
"""

import argparse
import statistics
import time

import numpy as np

from plait.backends.cpu.backend import CpuBackend
from plait.batch import Batch
from plait.formats import open_checkpoint
from plait.models import describe
from plait.runtime.context import Context


def timed(context: Context, spans: list[dict]) -> float:
    """Building the batch counts, since that is where embeddings are copied."""
    context.remove(0)
    start = time.perf_counter()
    batch = Batch()
    for span in spans:
        batch.add(**span, outputs="last" if span is spans[-1] else "none")
    context.decode(batch)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a GGUF file, a folder or a hub name")
    parser.add_argument("--rows", type=int, default=512, help="the middle half are embeddings")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    description = describe(open_checkpoint(args.model))
    backend = CpuBackend(args.threads)
    context = Context(description, backend, size=args.rows)
    random = np.random.default_rng(0)
    tokens = random.integers(description.vocab_size, size=args.rows).tolist()
    text = args.rows // 4
    rows = random.normal(0, 0.1, (args.rows - 2 * text, description.input_width)).astype(np.float32)
    prompts = {
        "tokens": [{"tokens": tokens}],
        "mixed": [{"tokens": tokens[:text]}, {"embeddings": rows}, {"tokens": tokens[-text:]}],
    }
    # The first pair loads the weights and touches the pages.
    pairs = [{name: timed(context, spans) for name, spans in prompts.items()} for _ in range(args.repeats + 1)][1:]
    for name in prompts:
        print(f"{name:7}{args.rows / statistics.median(pair[name] for pair in pairs):8.0f} rows/s")
    ratio = statistics.median(pair["mixed"] / pair["tokens"] for pair in pairs)
    print(f"the mixed prompt takes {ratio:.3f} times as long, on {backend.threads} threads")
    backend.close()


if __name__ == "__main__":
    main()
