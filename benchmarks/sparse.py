"""Times a step of sparse attention after contexts of several lengths, beside dense latent attention and llama.cpp.

The model is two layers of DeepSeek V3.2 with random weights and small FFNs. The dense one is the same
without its indexers. No engine reads the context, which would take hours: plait's pages are filled with random numbers,
and llama.cpp's cells are claimed without computing them.

python benchmarks/sparse.py FOLDER [--lengths 2048 8192] [--rows 1 64] [--engines sparse dense llama.cpp]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from shapes import Shape, experts, ffn, head_settings, norms, write

from plait.backends.cpu.backend import CpuBackend
from plait.formats import open_checkpoint
from plait.graph.state import PAGE
from plait.graph.step import Step
from plait.models import describe
from plait.quant.layouts import F16

# Given a context's length and a step's rows, a function that runs that step.
Engine = Callable[[int, int], Callable[[], object]]


def shape(sparse: bool) -> Shape:
    width, heads, short, rank, size, turned, inner = 7168, 128, 1536, 512, 128, 64, 2048
    layer = norms(width, "attn", "ffn") | norms(short, "attn_q_a") | norms(rank, "attn_kv_a")
    layer |= {"attn_q_a": (short, width), "attn_q_b": (heads * (size + turned), short)}
    layer |= {"attn_kv_a_mqa": (rank + turned, width), "attn_output": (width, heads * size)}
    layer |= {"attn_k_b": (heads, rank, size), "attn_v_b": (heads, size, rank)}
    settings = head_settings(heads, 1, rank) | {"context_length": 163840, "rope.dimension_count": turned}
    widths = {"key_length": rank + turned, "key_length_mla": size + turned, "value_length_mla": size}
    widths |= {"q_lora_rank": short, "kv_lora_rank": rank}
    if sparse:
        layer |= {"indexer.attn_q_b": (64 * size, short), "indexer.attn_k": (size, width), "indexer.proj": (64, width)}
        layer |= norms(size, "indexer.k") | {"indexer.k_norm.bias": (size,)}
        widths |= {"indexer.head_count": 64, "indexer.key_length": size, "indexer.top_k": 2048}
    settings |= {f"attention.{key}": value for key, value in widths.items()}
    settings |= {"feed_forward_length": inner, "expert_feed_forward_length": inner, "leading_dense_block_count": 1}
    settings |= {"expert_count": 2, "expert_used_count": 1, "expert_shared_count": 1, "expert_gating_func": 2}
    routed = experts(width, inner, 2) | ffn(width, inner, "_shexp") | {"exp_probs_b.bias": (2,)}
    layers = [layer | ffn(width, inner), layer | routed]
    return Shape("deepseek32" if sparse else "deepseek2", width, 1024, layers, settings)


def ours(path: Path, threads: int, size: int) -> Engine:
    graph, pages = describe(open_checkpoint(path)).graph(), np.arange(-(-size // PAGE), dtype=np.int32)
    storage, rng = CpuBackend(threads=threads).storage(graph.states, len(pages), F16), np.random.default_rng(0)
    for state in graph.states:
        rows = rng.standard_normal((256 * PAGE, state.key_width), np.float32).astype(np.float16).view(np.uint8)
        for first in range(0, len(pages), 256):
            some = pages[first : first + 256]
            storage.write(state, some, rows[: len(some) * PAGE])
    plan = storage.plan(graph)

    def prepare(length: int, rows: int) -> Callable[[], object]:
        tokens = np.arange(rows, dtype=np.int32)
        indices, runs, none = tokens + length, np.array([[0, rows, 0]], np.int32), np.empty((0, 0), np.float32)
        positions = indices.repeat(4).reshape(rows, 4)
        step = Step(tokens, none, positions, 0 * tokens, indices, indices + 1, runs, pages, tokens[-1:])
        return lambda: plan.run(step)

    return prepare


def theirs(path: Path, threads: int, size: int) -> Engine:
    import llama_cpp
    from peer import Peer

    skipping = False

    @llama_cpp.ggml_backend_sched_eval_callback
    def watch(tensor, ask, data):
        # Asking to see a node, and then refusing to go on, ends the graph there.
        return skipping == ask

    peer = Peer(path, threads, size, cb_eval=watch)

    def prepare(length: int, rows: int) -> Callable[[], object]:
        nonlocal skipping
        if (missing := length - peer.truncate(0, length)) > 0:
            skipping = True
            peer.run({0: [0] * missing})
            skipping = False
        return lambda: (peer.truncate(0, length), peer.decode({0: range(rows)}))

    return prepare


def best(run: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


ENGINES = {"sparse": (ours, True), "dense": (ours, False), "llama.cpp": (theirs, True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the files go; those already there are kept")
    parser.add_argument("--lengths", nargs="+", type=int, default=[0, 2048, 8192, 32768])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 64], help="in a step")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--seconds", type=float, default=0.4, help="a step is repeated for this long, and the best counts"
    )
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.engines:
        start, sparse = ENGINES[name]
        model = shape(sparse)
        if not (path := args.folder / f"random-{model.architecture}-wide-2-layers.gguf").exists():
            write(model, path)
        prepare = start(path, args.threads, max(args.lengths) + max(args.rows))
        for length in args.lengths:
            times = (f"{1000 * best(prepare(length, rows), args.seconds):9.1f} ms for {rows}" for rows in args.rows)
            print(f"{name:10}{length:7}", *times, flush=True)


if __name__ == "__main__":
    main()
