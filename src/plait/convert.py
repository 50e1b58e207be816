"""Changes the type of a model's weights: into a GGUF file, or as the model is loaded."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import MappingProxyType

from plait.errors import FileError, InputError, UnsupportedError
from plait.formats import open_checkpoint
from plait.models import describe, recognise
from plait.models.weights import Recode
from plait.quant.layouts import BF16, F16, F32, FLOATS, MXFP4, Q4_0, Q8_0, Layout
from plait.quant.tensor import Tensor

# The types that a file can be written in, with their numbers in `general.file_type`.
FILE_TYPES = MappingProxyType({F32: 0, F16: 1, BF16: 32, Q8_0: 7})
LOAD_TYPES = (Q8_0, Q4_0)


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


def convert(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    weight_type: str = "F16",
    *,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Write a model as one GGUF file. `progress` gets the bytes written and the bytes in all."""
    from plait.formats.gguf_writer import write_gguf
    from plait.text.export import gguf_metadata

    layout, path = _named(weight_type, tuple(FILE_TYPES)), Path(os.path.expanduser(target))
    if os.path.isdir(path):
        raise FileError(f"{path} is a folder; name the file to write")
    if os.path.lexists(path) and not (overwrite and os.path.isfile(path)):
        raise FileError(f"{path} already exists; choose another name, or ask to overwrite it")
    checkpoint = open_checkpoint(source, screen=recognise)
    recode, matrices = _recoder(layout, leftover=F16), set()

    def note(tensor: Tensor) -> Tensor:
        matrices.add(tensor.name)
        return recode(tensor)

    description = describe(checkpoint, recode=note)
    # llama.cpp computes with norms, biases and position tables only as F32.
    widen = _recoder(F32)
    tensors = {
        name: tensor if name in matrices or tensor.layout not in FLOATS else widen(tensor)
        for name, tensor in description.tensors.items()
    }
    metadata = {**description.metadata, "general.file_type": FILE_TYPES[layout], "general.quantization_version": 2}
    if checkpoint.kind == "hf":
        metadata |= gguf_metadata(checkpoint.path, description.vocab_size)
        if description.tag_count:
            metadata["tokenizer.ggml.token_type_count"] = description.tag_count
    write_gguf(path, metadata, tensors | description.skipped, progress)
