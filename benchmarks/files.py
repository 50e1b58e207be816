"""Makes the GGUF files that the other benchmarks read: F16 with plait, and the rest with llama.cpp's quantizer.

python benchmarks/files.py FOLDER
"""

import argparse
import ctypes
import os
import sys
from pathlib import Path

from peer import silent_llama_cpp

from plait.convert import convert
from plait.formats.files import atomic_path
from plait.formats.imatrix import read_imatrix

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULTS = {SMALL: ["Q8_0", "Q4_K_M"], LARGE: ["Q4_K_M", "Q4_0", "Q8_0"], EXPERTS: ["Q4_K_M"]}


def quantize(source: Path, target: Path, kind: str, threads: int, imatrix: Path | None = None) -> None:
    llama = silent_llama_cpp()
    params = llama.llama_model_quantize_default_params()
    params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    params.nthread = threads
    if imatrix:
        entry, floats = llama.llama_model_imatrix_data, ctypes.POINTER(ctypes.c_float)
        means = read_imatrix(imatrix)
        entries = [entry(name.encode(), values.ctypes.data_as(floats), values.size) for name, values in means.items()]
        # The list ends with an entry that has no name.
        params.imatrix = (entry * (len(entries) + 1))(*entries)
    with atomic_path(target) as partial:
        if llama.llama_model_quantize(os.fsencode(source), os.fsencode(partial), ctypes.byref(params)):
            raise SystemExit(f"llama.cpp could not quantize {source} to {kind}")


def made(folder: Path, model: str, kind: str, threads: int = 0) -> Path:
    """The model's file of this type, which is made if it is missing."""
    target = folder / f"{Path(model).name}-{kind}.gguf"
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        original = None if kind == "F16" else made(folder, model, "F16")
        print(f"making {target}", file=sys.stderr, flush=True)
        if original:
            quantize(original, target, kind, threads)
        else:
            convert(model, target, "F16")
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the files go; those already there are kept")
    parser.add_argument("--models", nargs="+", default=list(DEFAULTS), help="hub names or folders")
    parser.add_argument("--types", nargs="*", help="llama.cpp's names, such as Q5_K_M")
    parser.add_argument("--threads", type=int, default=0, help="for the quantizer; 0 uses every core")
    args = parser.parse_args()

    for model in args.models:
        for kind in ["F16", *(DEFAULTS.get(model, ["Q8_0"]) if args.types is None else args.types)]:
            print(made(args.folder, model, kind, args.threads), flush=True)


if __name__ == "__main__":
    main()
