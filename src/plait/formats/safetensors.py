"""Reads Hugging Face folders: config.json and safetensors weights, in one file or in shards."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from types import MappingProxyType

from plait.errors import FileError, UnsupportedError
from plait.formats.checkpoint import Checkpoint
from plait.formats.files import Entry, Reader, parse_json, read_object
from plait.formats.settings import Settings
from plait.formats.wrapped import BACKBONE, is_package, unwrapped
from plait.quant.layouts import FLOATS, Layout
from plait.quant.tensor import Tensor

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
# Grok 2 has no index. Each of its files is for one of the GPUs that share the model, or for all of them.
_FOR_GPU = re.compile(r"pytorch_model-[0-9]+-TP-(?:common|([0-9]{1,9}))\.safetensors")

_OTHER_TYPES = {1: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0", 2: "I16 U16", 4: "I32 U32", 8: "I64 U64 F64"}
_TYPES = MappingProxyType(
    {name: Layout(name, -1, 1, size) for size, names in _OTHER_TYPES.items() for name in names.split()}
    | {layout.name: layout for layout in FLOATS}
)


def read_safetensors(path: Path) -> dict[str, Tensor]:
    reader = Reader(path)
    length = int.from_bytes(reader.read(0, min(8, reader.size)).tobytes(), "little")
    header = parse_json(reader, 8, length, "a safetensors file")
    if not isinstance(header, dict) or not all(name.isprintable() for name in header):
        reader.refuse_as_not("a safetensors file")
    header.pop("__metadata__", None)
    listing, entries = Settings(header, f"{path}: "), []
    for name in header:
        fields = listing.section(name)
        layout = fields.choice("dtype", _TYPES)
        start, end = fields.items("data_offsets", int, count=2)
        entry = Entry(name, layout, tuple(fields.items("shape", int)) or (1,), start)
        if len(entry.shape) > 8 or math.prod(entry.shape) * layout.block_bytes != end - start:
            reader.refuse(f"is damaged: the shape and the size of {name} disagree")
        entries.append(entry)
    return reader.tensors(entries, 8 + length)


def _read_slices(files: Iterable[re.Match[str]], folder: Path) -> dict[str, Tensor]:
    """GPU N's slice of X.weight is named X.slice_N.weight."""
    tensors = {}
    for file in files:
        for name, tensor in read_safetensors(folder / file[0]).items():
            module, _, kind = name.rpartition(".")
            if (label := f"{module}.slice_{int(file[1])}.{kind}" if file[1] else name) in tensors:
                raise FileError(f"{folder / file[0]} has {name!r}, which another file has too")
            tensors[label] = tensor
    return tensors


def _read_weights(folder: Path) -> dict[str, Tensor]:
    if (folder / WEIGHTS).exists():
        return read_safetensors(folder / WEIGHTS)
    if not (folder / INDEX).exists():
        if files := [file for path in sorted(folder.glob("*")) if (file := _FOR_GPU.fullmatch(path.name))]:
            return _read_slices(files, folder)
        if any(folder.glob("*.bin")) or any(folder.glob("*.pt*")):
            raise UnsupportedError(f"{folder} has only pickled weights, which can run code; plait needs safetensors")
        raise FileError(f"{folder} has no {WEIGHTS} and no {INDEX}")
    index = Settings(read_object(folder / INDEX), f"{folder / INDEX}: ").section("weight_map")
    shards: dict[str, dict[str, Tensor]] = {}
    tensors = {}
    for name in index.values:
        shard = index.text(name)
        if shard not in shards:
            if Path(shard).name != shard or not shard.isprintable():
                raise FileError(f"{folder / INDEX} names {shard!r}, which is not a file in its folder")
            shards[shard] = read_safetensors(folder / shard)
        if name not in shards[shard]:
            raise FileError(f"{folder / shard} lacks {name!r}, which {INDEX} puts there")
        tensors[name] = shards[shard][name]
    return tensors


def read_folder(folder: Path, *, weights: bool = True) -> Checkpoint:
    config = read_object(folder / "config.json", optional=not weights)
    home = folder / BACKBONE if is_package(config) else folder
    config = unwrapped(config) if home is folder else read_object(home / "config.json", optional=not weights)
    return Checkpoint("hf", folder.resolve().name, folder, config, _read_weights(home) if weights else {})
