"""Every quantized type beside llama.cpp, on random weights in the shape of six layers of SmolLM2-1.7B.

python benchmarks/weight_types.py [Q3_K IQ4_XS ...]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from decode import HEADER, compare
from random_weights import matrix, metadata_for

import plait
from plait.formats.gguf_writer import write_gguf
from plait.quant.layouts import LAYOUTS, Blocks
from plait.quant.tensor import Tensor

LAYERS, WIDTH, INNER, HEADS, VOCAB = 6, 2048, 8192, 32, 12288
MATRICES = {
    **{f"attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")},
    "ffn_gate": (INNER, WIDTH),
    "ffn_up": (INNER, WIDTH),
    "ffn_down": (WIDTH, INNER),
}
SETTINGS = {
    "block_count": LAYERS,
    "context_length": 8192,
    "embedding_length": WIDTH,
    "feed_forward_length": INNER,
    "attention.head_count": HEADS,
    "attention.layer_norm_rms_epsilon": 1e-5,
}


def write(path: Path, layout: Blocks) -> None:
    norms = ["output_norm", *(f"blk.{i}.{part}_norm" for i in range(LAYERS) for part in ("attn", "ffn"))]
    shapes = {f"blk.{i}.{part}": shape for i in range(LAYERS) for part, shape in MATRICES.items()}
    shapes["token_embd"] = (VOCAB, WIDTH)
    tensors = [matrix(f"{name}.weight", layout, *shape) for name, shape in shapes.items()]
    tensors += [Tensor.of(f"{name}.weight", np.ones(WIDTH)) for name in norms]
    write_gguf(path, metadata_for("llama", SETTINGS, VOCAB), {tensor.name: tensor for tensor in tensors})


def main() -> None:
    layouts = {layout.name: layout for layout in LAYOUTS if isinstance(layout, Blocks)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=list(layouts))
    parser.add_argument("-p", "--prompt", type=int, default=256)
    parser.add_argument("-n", "--generate", type=int, default=16)
    parser.add_argument("-r", "--repeats", type=int, default=3)
    args = parser.parse_args()
    print(HEADER)
    for name in args.types:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{name}.gguf")
            write(path, layouts[name])
            with plait.load(path, quiet=True) as model:
                print(compare(path, model, 1, args), flush=True)


if __name__ == "__main__":
    main()
