"""Times vision encoders of the published sizes, with random weights, against llama.cpp's. It needs no network.

python benchmarks/encoders.py FOLDER [--encoders NAME ...]
"""

import argparse
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from images import race, sign
from random_weights import Llama, matrix

from plait.backends.cpu.backend import CpuBackend
from plait.formats import open_checkpoint
from plait.formats.gguf_writer import write_gguf
from plait.models.vision.description import Vision
from plait.quant.layouts import F16, F32, Q8_0
from plait.quant.tensor import Tensor
from plait.runtime.stages import Runner

# Tensor names, with ".weight" left out, and their shapes.
Shapes = dict[str, tuple[int, ...]]


class Encoder(NamedTuple):
    projector: str
    width: int  # the text model's
    picture: tuple[int, int]  # a size that neither engine changes
    settings: dict
    tensors: Shapes


def sizes(image: int, patch: int, width: int, inner: int = 0, layers: int = 0, heads: int = 1) -> dict:
    keys = ("image_size", "patch_size", "embedding_length", "feed_forward_length", "block_count")
    return dict(zip(keys, (image, patch, width, inner, layers), strict=True)) | {"attention.head_count": heads}


def gemma4() -> Encoder:
    """E2B's."""
    width, inner, layers = 768, 3072, 16
    layer = {f"attn_{part}": (width, width) for part in ("q", "k", "v", "out")}
    layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    bounds = [f"{name}.{side}_{end}" for name in layer for side in ("input", "output") for end in ("min", "max")]
    layer |= dict.fromkeys(bounds, (1,)) | dict.fromkeys(("attn_q_norm", "attn_k_norm"), (64,))
    layer |= dict.fromkeys(("ln1", "ln2", "attn_post_norm", "ffn_post_norm"), (width,))
    tensors = {f"v.blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    tensors |= {"v.patch_embd": (width, 3, 16, 16), "v.position_embd": (2, 10240, width)}
    tensors["mm.input_projection"] = (1536, width)
    return Encoder("gemma4v", 1536, (960, 672), sizes(224, 16, width, inner, layers, 12), tensors)


def gemma4_unified() -> Encoder:
    width, pixels = 3840, 3 * 48**2
    tensors = {"v.patch_embd": (width, pixels), "v.patch_embd.bias": (width,), "v.position_embd": (2, 1120, width)}
    for number, size in enumerate((pixels, width, width), 1):
        tensors |= {f"v.patch_norm.{number}": (size,), f"v.patch_norm.{number}.bias": (size,)}
    tensors["mm.input_projection"] = (width, width)
    return Encoder("gemma4uv", width, (960, 672), sizes(224, 16, width), tensors)


def gemma3n() -> Encoder:
    def normed(name: str, outputs: int, inputs: int, size: int = 1) -> Shapes:
        return {f"{name}.conv": (outputs, inputs, size, size), f"{name}.bn": (outputs,)} if size else {}

    def edge(inputs: int) -> Shapes:
        inner = 4 * inputs
        return {"conv_exp": (inner, inputs, 3, 3), "bn1": (inner,), "conv_pwl": (128, inner, 1, 1), "bn2": (128,)}

    def inverted(inputs: int, outputs: int, ratio: int, start: int = 0, middle: int = 0) -> Shapes:
        inner = ratio * inputs
        block = normed("dw_start", inputs, 1, start) | normed("pw_exp", inner, inputs)
        block |= normed("dw_mid", inner, 1, middle) | normed("pw_proj", outputs, inner)
        return block | {"layer_scale.gamma": (1, outputs, 1, 1)}

    def attention(width: int, heads: int, size: int, halved: bool) -> Shapes:
        block = {"norm": (width,), "layer_scale.gamma": (1, width, 1, 1)}
        block |= {"attn.query.proj": (heads * size, width, 1, 1), "attn.output.proj": (width, heads * size, 1, 1)}
        for part in ("attn.key", "attn.value"):
            block[f"{part}.proj"] = (size, width, 1, 1)
            block |= {f"{part}.down_conv": (width, 1, 3, 3), f"{part}.norm": (width,)} if halved else {}
        return block

    third = [inverted(256, 640, 6, 5, 5), *[inverted(640, 640, 4, 5)] * 7, inverted(640, 640, 1)]
    levels = [
        [edge(64), edge(128), edge(128)],
        [inverted(128, 256, 6, 3, 5), *(inverted(256, 256, 4, start) for start in (5, 3, 5, 3))],
        third + [attention(640, 12, 64, True), inverted(640, 640, 2)] * 14,
        [inverted(640, 1280, 6, 5, 5), *[attention(1280, 16, 96, False), inverted(1280, 1280, 2)] * 19],
    ]
    tensors = normed("v.conv_stem", 64, 3, 3) | {"v.conv_stem.conv.bias": (1, 64, 1, 1)}
    for level, blocks in enumerate(levels):
        for index, block in enumerate(blocks):
            tensors |= {f"v.blk.{level}.{index}.{name}": shape for name, shape in block.items()}
    tensors |= normed("v.msfa.ffn.pw_exp", 3840, 1920) | normed("v.msfa.ffn.pw_proj", 2048, 3840)
    tensors |= dict.fromkeys(("v.msfa.norm", "mm.soft_emb_norm", "mm.hard_emb_norm"), (2048,))
    tensors |= {"mm.input_projection": (2048, 2048), "mm.embedding": (128, 2048)}
    return Encoder("gemma3nv", 2048, (768, 768), sizes(768, 3, 2048), tensors)


ENCODERS: dict[str, Callable[[], Encoder]] = {"gemma4": gemma4, "gemma4-unified": gemma4_unified, "gemma3n": gemma3n}


def tensor(name: str, shape: tuple[int, ...]) -> Tensor:
    if name.endswith(("_min", "_max")):
        return Tensor.of(name, np.full(shape, -10.0 if name.endswith("_min") else 10.0))
    if name.endswith((".bias", ".gamma")):
        return Tensor.of(name, np.full(shape, 0.1))
    if len(shape) == 1:
        return Tensor.of(f"{name}.weight", np.full(shape, 0.3))
    exact = "position" in name or (len(shape) == 4 and shape[1] == 3)
    return matrix(f"{name}.weight", F32 if exact else F16, *shape)


def write(encoder: Encoder, folder: Path) -> tuple[Path, Path]:
    """llama.cpp opens no encoder without a text model of its width."""
    model, mmproj = (folder / f"{prefix}random-{encoder.projector}.gguf" for prefix in ("", "mmproj-"))
    if not mmproj.exists():
        write_gguf(model, *Llama(1, encoder.width, 256, encoder.width // 128, 1, 512).contents(Q8_0))
        usual = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "attention.layer_norm_epsilon": 1e-6}
        settings = usual | {"projection_dim": encoder.width} | encoder.settings
        metadata = {"general.architecture": "clip", "clip.has_vision_encoder": True, "clip.use_gelu": True}
        metadata |= {"clip.projector_type": encoder.projector}
        metadata |= {f"clip.vision.{key}": value for key, value in settings.items()}
        tensors = [tensor(name, shape) for name, shape in encoder.tensors.items()]
        write_gguf(mmproj, metadata, {made.name: made for made in tensors})
    return model, mmproj


def compare(encoder: Encoder, files: tuple[Path, Path], backend: CpuBackend, repeats: int) -> None:
    from peer import SeeingPeer

    ours, image, rows = Vision(open_checkpoint(files[1])).encoder, sign(*encoder.picture), {}

    def in_plait() -> None:
        run = Runner(backend)
        rows["plait"] = np.concatenate([ours.encode(tile, run) for tile in ours.tiles(image)])

    def in_peer() -> None:
        rows["llama.cpp"] = np.concatenate(peer.rows(image, encoder.width))

    # plait reads the weights on first use, and llama.cpp as it starts.
    in_plait()
    if repeats:
        with closing(SeeingPeer(*files, backend.threads, 512)) as peer:
            race({"plait": in_plait, "llama.cpp": in_peer}, repeats)
        theirs = rows["llama.cpp"]
        error = np.sum((rows["plait"][: len(theirs)] - theirs) ** 2) / np.sum(theirs**2)
        print(f"{len(theirs)} rows, which differ by an NMSE of {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the files go; those already there are kept")
    parser.add_argument("--encoders", nargs="+", choices=ENCODERS, default=list(ENCODERS))
    parser.add_argument("--repeats", type=int, default=3, help="0 only writes the files and compiles the kernels")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.encoders:
        encoder = ENCODERS[name]()
        with closing(CpuBackend(args.threads)) as backend:
            print(f"{name}, F16, {backend.threads} threads, {backend.isa.name}", flush=True)
            compare(encoder, write(encoder, args.folder), backend, args.repeats)


if __name__ == "__main__":
    main()
