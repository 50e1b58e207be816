"""Changes the type of a model's weights: into a GGUF file, or as the model is loaded."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from plait.errors import FileError, InputError, UnsupportedError
from plait.formats import open_checkpoint
from plait.models import describe, recognise
from plait.models.weights import Recode
from plait.quant.layouts import BF16, F16, F32, FLOATS, MXFP4, Q4_0, Q8_0, Layout
from plait.quant.tensor import Tensor

# The types that a file can be written in, with their numbers in `general.file_type`.
FILE_TYPES = MappingProxyType({F32: 0, F16: 1, BF16: 32, Q8_0: 7})
LOAD_TYPES = (Q8_0, Q4_0)

_Contents = tuple[Mapping[str, Any], Mapping[str, Tensor]]


def _named(name: str, layouts: Sequence[Layout]) -> Layout:
    for layout in layouts:
        if layout.name == str(name).upper():
            return layout
    raise InputError(f"the weight type must be one of {', '.join(map(str, layouts))}, not {name!r}")


def _recoder(layout: Layout, leftover: Layout | None = None) -> Recode:
    """Rows that are no whole number of blocks are stored as `leftover`, or stay as they are."""
    from plait.backends.cpu.encode import encoded

    def recode(tensor: Tensor) -> Tensor:
        wanted = layout if tensor.width % layout.block == 0 else leftover or tensor.layout
        # Four bits in the head cost far more accuracy than they save; llama.cpp spares it too.
        if wanted == Q4_0 and tensor.name in ("token_embd.weight", "output.weight"):
            wanted = Q8_0
        # Models are published with their experts in MXFP4, so those are the originals.
        if tensor.layout in (wanted, MXFP4):
            return tensor
        if tensor.layout not in FLOATS:
            raise UnsupportedError(
                f"its weights are already quantized ({tensor.layout}), so they cannot become {layout}"
            )
        return encoded(tensor, wanted)

    return recode


def quantizer(name: str) -> Recode:
    """What `describe` needs to quantize a model's matrices as they are read."""
    return _recoder(_named(name, LOAD_TYPES))


class Converted(NamedTuple):
    files: list[Path]
    # Why the model's vision encoder was not written, if it has one that plait cannot read.
    left_out: str | None


class _Matrices:
    """Recodes a model's matrices, and then widens its other tensors."""

    def __init__(self, layout: Layout) -> None:
        self._recode, self._seen = _recoder(layout, leftover=F16), set[str]()

    def __call__(self, tensor: Tensor) -> Tensor:
        self._seen.add(tensor.name)
        return self._recode(tensor)

    def finished(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        # llama.cpp computes with norms, biases and position tables only as F32.
        widen = _recoder(F32)
        return {
            name: tensor if tensor.name in self._seen or tensor.layout not in FLOATS else widen(tensor)
            for name, tensor in tensors.items()
        }


def _check_target(path: Path, overwrite: bool) -> None:
    if os.path.isdir(path):
        raise FileError(f"{path} is a folder; name the file to write")
    if os.path.lexists(path) and not (overwrite and os.path.isfile(path)):
        raise FileError(f"{path} already exists; choose another name, or ask to overwrite it")


def _write(files: Mapping[Path, _Contents], progress: Callable[[int, int], None] | None) -> None:
    from plait.formats.gguf_writer import write_gguf

    sizes = {path: sum(tensor.nbytes for tensor in tensors.values()) for path, (_, tensors) in files.items()}
    before = 0

    def report(done: int, _: int) -> None:
        if progress:
            progress(before + done, sum(sizes.values()))

    for path, contents in files.items():
        write_gguf(path, *contents, report)
        before += sizes[path]


def convert(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    weight_type: str = "F16",
    *,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Converted:
    """Write a model as one GGUF file, and its vision encoder beside it, with "mmproj-" before the name.

    `progress` gets the bytes written and the bytes in all.
    """
    from plait.formats.mmproj import mmproj_path
    from plait.models.vision.description import find_vision
    from plait.text.export import gguf_metadata

    layout, path = _named(weight_type, tuple(FILE_TYPES)), Path(os.path.expanduser(target))
    _check_target(path, overwrite)
    checkpoint, matrices = open_checkpoint(source, screen=recognise), _Matrices(layout)
    description = describe(checkpoint, recode=matrices)
    typed = {"general.file_type": FILE_TYPES[layout], "general.quantization_version": 2}
    metadata = {**description.metadata, **typed}
    if checkpoint.kind == "hf":
        metadata |= gguf_metadata(checkpoint.path, description.vocab_size)
        if description.tag_count:
            metadata["tokenizer.ggml.token_type_count"] = description.tag_count
    files: dict[Path, _Contents] = {path: (metadata, matrices.finished(description.tensors) | description.skipped)}
    try:
        vision, left_out = find_vision(checkpoint, description, recode=matrices), None
    except (FileError, UnsupportedError) as error:
        vision, left_out = None, str(error)
    if vision:
        _check_target(mmproj_path(path), overwrite)
        files[mmproj_path(path)] = ({**vision.metadata, **typed}, matrices.finished(vision.tensors))
    _write(files, progress)
    return Converted(list(files), left_out)
