"""Times SmolVLM's encoder against transformers, and a picture's first token against llama.cpp, alternating them.

python benchmarks/images.py tile
python benchmarks/images.py first MODEL.gguf
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import plait
from plait.backends.cpu.backend import CpuBackend
from plait.convert import quantizer
from plait.formats import open_checkpoint
from plait.models import describe
from plait.models.vision.description import find_vision
from plait.runtime.stages import Runner

QUESTION = "What does the sign say?"


def sign(width: int, height: int, number: int = 0) -> Image.Image:
    image = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(image).text((width / 2, height / 2), f"GATE {number}", "black", anchor="mm", font_size=height / 3)
    return image


def race(engines: dict[str, Callable], repeats: int) -> None:
    """Each engine's median time, and its ratio to each of plait's."""
    seconds = {name: [] for name in engines}
    for _ in range(repeats):
        for name, run in engines.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    ours = [name for name in engines if name.startswith("plait")]
    for name, median in medians.items():
        ratios = "" if name in ours else "".join(f"   {own} is {median / medians[own]:.2f}x" for own in ours)
        print(f"{name:22}{median:7.2f} s{ratios}")


def tile(args: argparse.Namespace) -> None:
    import torch
    import transformers

    checkpoint, backend = open_checkpoint(args.model), CpuBackend(args.threads)
    torch.set_num_threads(backend.threads)
    torch.set_grad_enabled(False)
    side = checkpoint.metadata["vision_config"]["image_size"]
    image, engines = sign(side, side), {}
    for name, recode in [("plait", None), ("plait Q8_0", quantizer("Q8_0"))]:
        encoder = find_vision(checkpoint, describe(checkpoint), recode=recode).encoder
        engines[name] = partial(encoder.encode, image, Runner(backend))
    pixels = torch.tensor(np.asarray(image) / 127.5 - 1).permute(2, 0, 1)[None]

    def reference(model):
        return model.connector(model.vision_model(pixels.to(model.dtype)).last_hidden_state)[0].float().numpy()

    for dtype in args.dtypes:
        model = transformers.AutoModel.from_pretrained(checkpoint.path, dtype=dtype)
        engines[f"transformers {dtype}"] = partial(reference, model)
    rows = {name: encode() for name, encode in engines.items()}
    print(f"one tile of {side} pixels, {backend.threads} threads, {backend.isa.name}")
    race(engines, args.repeats)
    *others, last = rows
    for name in others:
        print(f"NMSE of {name} from {last}: {np.sum((rows[name] - rows[last]) ** 2) / np.sum(rows[last] ** 2):.1e}")


def first(args: argparse.Namespace) -> None:
    from peer import SeeingPeer

    from plait.formats.mmproj import mmproj_path

    path, mmproj = Path(args.model), args.mmproj or mmproj_path(Path(args.model))
    model = plait.load(path, mmproj=mmproj, threads=args.threads, quiet=True)
    peer = SeeingPeer(path, mmproj, model.backend.threads, 4096)
    # Every picture is new, so that no cache helps.
    pictures = (sign(*args.size, number) for number in itertools.count())
    rows = {}

    def ours() -> None:
        content = [{"type": "image", "image": next(pictures)}, {"type": "text", "text": QUESTION}]
        rows["plait"] = model.chat([{"role": "user", "content": content}], max_tokens=1).usage.prompt_tokens

    def theirs() -> None:
        prompt = f"<|im_start|>User:{peer.marker}{QUESTION}<end_of_utterance>\nAssistant:"
        rows["llama.cpp"] = peer.read(prompt, next(pictures))[0]

    # plait reads the encoder's weights on first use, and llama.cpp as it starts.
    ours()
    race({"plait": ours, "llama.cpp": theirs}, args.repeats)
    print(f"a picture of {args.size[0]} by {args.size[1]}, {model.backend.threads} threads; prompt rows: {rows}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["tile", "first"])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--mmproj", type=Path, help="if it is not where `plait convert` writes it")
    parser.add_argument("--size", type=int, nargs=2, default=[1600, 400], help="the picture's width and height")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"], help="transformers' types to time")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    {"tile": tile, "first": first}[args.measure](args)


if __name__ == "__main__":
    main()
