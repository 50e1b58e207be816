"""Makes the GGUF files that the other benchmarks read: F16 with plait, and the rest with llama.cpp's quantizer.

python benchmarks/files.py FOLDER
"""

import argparse
import ctypes
import os
from pathlib import Path

from peer import silent_llama_cpp

from plait.convert import convert
from plait.formats.files import atomic_path
from plait.formats.imatrix import read_imatrix

DEFAULTS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["Q8_0", "Q4_K_M"],
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": ["Q4_K_M", "Q4_0", "Q8_0"],
}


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the files go; those already there are kept")
    parser.add_argument("--models", nargs="+", default=list(DEFAULTS), help="hub names or folders")
    parser.add_argument("--types", nargs="*", help="llama.cpp's names, such as Q5_K_M")
    parser.add_argument("--threads", type=int, default=0, help="for the quantizer; 0 uses every core")
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    for model in args.models:
        original = args.folder / f"{Path(model).name}-F16.gguf"
        if not original.exists():
            convert(model, original, "F16")
        print(original, flush=True)
        for kind in DEFAULTS.get(model, ["Q8_0"]) if args.types is None else args.types:
            target = args.folder / f"{Path(model).name}-{kind}.gguf"
            if not target.exists():
                quantize(original, target, kind, args.threads)
            print(target, flush=True)


if __name__ == "__main__":
    main()
