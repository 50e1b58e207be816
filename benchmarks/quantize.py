"""plait's quantizer beside llama.cpp's, from the same float GGUF file.

python benchmarks/quantize.py speed F16.gguf --types Q4_K_M     # seconds and peak memory, each in its own process
python benchmarks/quantize.py error F16.gguf --types Q2_K Q4_K  # squared error on rows from all over the model
python benchmarks/quantize.py kl F16.gguf --types Q4_0 Q4_K_M   # size, and KL from the source on Python's reference
"""

import argparse
import ctypes
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics

import files
import gguf
import llama_cpp
import numpy as np

import plait
from plait.backends.cpu.encode import encoded
from plait.convert import convert
from plait.formats import open_checkpoint
from plait.formats.imatrix import read_imatrix
from plait.measure import perplexity
from plait.quant import layouts
from plait.quant.tensor import Tensor


def ours(args: argparse.Namespace, target: Path, kind: str) -> None:
    convert(args.source, target, kind, imatrix=args.imatrix, threads=args.threads, overwrite=True)


def theirs(args: argparse.Namespace, target: Path, kind: str) -> None:
    files.quantize(args.source, target, kind, args.threads, args.imatrix)


def timed(quantize, *arguments) -> tuple[float, float]:
    start = time.perf_counter()
    quantize(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, peak / 1e9


def speed(args: argparse.Namespace, kind: str, folder: Path) -> str:
    figures = []
    for quantize in (ours, theirs):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            figures.append(process.submit(timed, quantize, args, folder / "model.gguf", kind).result())
    (seconds, peak), (peer_seconds, peer_peak) = figures
    return f"{seconds:.1f} | {peer_seconds:.1f} | {peer_seconds / seconds:.1f}x | {peak:.2f} | {peer_peak:.2f}"


def peer_rows(values: np.ndarray, layout: layouts.Layout, importance: np.ndarray | None) -> np.ndarray:
    function = llama_cpp.llama_cpp._lib.ggml_quantize_chunk
    function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    raw = np.empty((len(values), layout.row_bytes(values.shape[1])), np.uint8)
    guide = None if importance is None else importance.ctypes.data
    function(layout.ggml_type, values.ctypes.data, raw.ctypes.data, 0, *values.shape, guide)
    return raw


def error(args: argparse.Namespace, kind: str, folder: Path) -> str:
    """Each matrix's error is a share of its own squares, both weighted by the importance matrix if there is one."""
    layout, guides = getattr(layouts, kind), read_imatrix(args.imatrix) if args.imatrix else {}
    shares = []
    for name, tensor in open_checkpoint(args.source).tensors.items():
        if name.startswith("blk.") and len(tensor.shape) == 2 and tensor.width % layout.block == 0:
            values = gguf.dequantize(tensor.read(0, min(args.rows, tensor.rows)), tensor.layout.ggml_type)
            guide = guides.get(name)
            both = (
                encoded(Tensor.of(name, values), layout, guide).read(0, len(values)),
                peer_rows(values, layout, guide),
            )
            weights = 1 if guide is None else guide
            losses = [((gguf.dequantize(raw, layout.ggml_type) - values) ** 2 * weights).sum() for raw in both]
            shares.append(np.array(losses) / (values**2 * weights).sum())
    share, peer_share = np.mean(shares, axis=0)
    return f"{share:.3g} | {peer_share:.3g} | {share / peer_share:.2f}"


def kl(args: argparse.Namespace, kind: str, folder: Path) -> str:
    """Both files run in plait, so that only their weights differ."""
    target, logits, figures = folder / "model.gguf", folder / "logits", []
    if not logits.exists():
        text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n\n".join(topics.values())
        with plait.load(args.source, threads=args.threads, quiet=True) as model:
            perplexity(model, text, chunk_size=args.length, chunks=args.chunks, save_logits=logits)
    for quantize in (ours, theirs):
        quantize(args, target, kind)
        with plait.load(target, threads=args.threads, quiet=True) as model:
            figures.append((perplexity(model, base_logits=logits).kl.value, target.stat().st_size))
    (found, size), (peer_found, peer_size) = figures
    return f"{found:.3g} | {peer_found:.3g} | {found / peer_found:.2f} | {size:,} | {peer_size:,}"


MEASURES = {
    "speed": (speed, "Seconds: plait | llama.cpp | Ratio | Peak GB: plait | llama.cpp"),
    "error": (error, "Squared error: plait | llama.cpp | Ratio"),
    "kl": (kl, "KL: plait | llama.cpp | Ratio | Bytes: plait | llama.cpp"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("source", type=Path)
    parser.add_argument("--types", nargs="+", required=True, help="mixes; for `error`, tensor types")
    parser.add_argument("--imatrix", type=Path)
    parser.add_argument("--rows", type=int, default=8, help="of each matrix, for `error`")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("-t", "--threads", type=int, default=2)
    args = parser.parse_args()

    measure, columns = MEASURES[args.measure]
    print(f"| Type | {columns} |\n{'|---' * (columns.count('|') + 2)}|")
    with tempfile.TemporaryDirectory() as folder:
        for kind in args.types:
            print(f"| {kind} | {measure(args, kind, Path(folder))} |", flush=True)


if __name__ == "__main__":
    main()
