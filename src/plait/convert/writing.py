"""A model as a GGUF file, and its vision encoder as another."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from plait.convert.mixes import HEAD, TABLES, Mix, Shape, mix_named
from plait.convert.recoding import Recoder, quantizer
from plait.errors import FileError, InputError, UnsupportedError
from plait.formats import Checkpoint, open_checkpoint
from plait.models import describe, recognise
from plait.models.drafters import architecture_in, drafter_architecture
from plait.quant.layouts import F16, F32, FLOATS
from plait.quant.tensor import Tensor
from plait.runtime.checks import whole

_Contents = tuple[Mapping[str, Any], Mapping[str, Tensor]]


class Converted(NamedTuple):
    files: list[Path]
    # Why the model's vision encoder was not written, if it has one that plait cannot read.
    left_out: str | None
    # The matrices that the importance matrix has nothing for.
    unguided: list[str]


def _check_target(path: Path, overwrite: bool) -> None:
    if os.path.isdir(path):
        raise FileError(f"{path} is a folder; name the file to write")
    if os.path.lexists(path) and not (overwrite and os.path.isfile(path)):
        raise FileError(f"{path} already exists; choose another name, or ask to overwrite it")


def _contents(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], recoder: Recoder) -> _Contents:
    from plait.backends.cpu.encode import encoded

    # The source's notes on how it was quantized are not true of this file.
    kept = {key: value for key, value in metadata.items() if not key.startswith("quantize.")}
    # llama.cpp computes with norms, biases and position tables only as F32.
    return kept | {"general.file_type": recoder.mix.number, "general.quantization_version": 2}, {
        name: tensor if tensor.name in recoder.seen or tensor.layout not in FLOATS else encoded(tensor, F32)
        for name, tensor in tensors.items()
    }


def _drafting(tensors: Mapping[str, Tensor], recoder: Recoder) -> dict[str, Tensor]:
    """The blocks that predict further tokens. No graph asks for their matrices, so shapes and names must tell."""
    exact: tuple[str, ...] = (
        "bias",
        "_fn.weight",
        "_ape.weight",
        "gate_inp.weight",
        "gate_inp_shexp.weight",
        "compressor_gate.weight",
    )
    exact += tuple(f"indexer.{part}.weight" for part in ("proj", "q_proj", "k_proj"))
    return {
        name: recoder(tensor) if len(tensor.shape) > 1 and not name.endswith(exact) else tensor
        for name, tensor in tensors.items()
    }


def _screen(config: Mapping[str, Any]) -> None:
    if not architecture_in(config):
        recognise(config)


def _drafter(checkpoint: Checkpoint, model: Checkpoint | None, recoder: Recoder) -> _Contents:
    """llama.cpp wants a drafter's file to hold its model's tokenizer, and settings that follow from that model's."""
    from plait.models.drafters.description import DrafterDescription
    from plait.text.export import gguf_metadata

    plain = DrafterDescription(checkpoint)
    recoder.shape = Shape.of(plain.metadata, plain.tensors)
    drafter, tokenizer = DrafterDescription(checkpoint, recoder), {}
    metadata = drafter.metadata
    if model:
        target = describe(model)
        metadata = drafter.metadata_for(target)
        stored = {key: value for key, value in model.metadata.items() if key.startswith("tokenizer.")}
        tokenizer = gguf_metadata(model.path, target.vocab_size) if model.kind == "hf" else stored
    elif checkpoint.kind == "hf" and (checkpoint.path / "tokenizer.json").exists():
        tokenizer = gguf_metadata(checkpoint.path)
    return _contents({**tokenizer, **metadata}, drafter.tensors, recoder)


def _importance(path: str | os.PathLike[str], mix: Mix) -> Mapping[str, Any]:
    from plait.formats.imatrix import read_imatrix

    if mix.is_uniform:
        raise InputError(f"an importance matrix changes nothing in {mix.name}; leave it out, or choose a smaller type")
    return read_imatrix(path)


def _unguided(recoder: Recoder) -> list[str]:
    if not recoder.importance:
        return []
    if not recoder.seen.keys() & recoder.importance.keys():
        raise InputError("the importance matrix is for another model: it names none of this one's matrices")
    # The tables are looked up, and the head is measured only on request.
    covered = {*recoder.importance, *TABLES, HEAD}
    return [name for name, rounded in recoder.seen.items() if rounded and name not in covered]


def _write(
    files: Mapping[Path, _Contents], overwrite: bool, threads: int, progress: Callable[[int, int], None] | None
) -> None:
    from plait.formats.gguf_writer import write_gguf

    sizes = {path: sum(tensor.nbytes for tensor in tensors.values()) for path, (_, tensors) in files.items()}
    before = 0

    def report(done: int, total: int) -> None:
        if progress:
            progress(before + done, sum(sizes.values()))
        if done == total:
            # Minutes may have passed since the name was found free.
            _check_target(path, overwrite)

    for path, contents in files.items():
        write_gguf(path, *contents, report, threads)
        before += sizes[path]


def convert(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    weight_type: str = "F16",
    *,
    imatrix: str | os.PathLike[str] | None = None,
    drafts_for: str | os.PathLike[str] | None = None,
    requantize: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Converted:
    """Write a model as one GGUF file, and its vision encoder beside it, with "mmproj-" before the name.

    Args:
        weight_type: A float type, or a quantized one such as "Q8_0", "Q4_K_M" or "IQ4_XS".
        imatrix: A file from `plait imatrix` or llama.cpp, which says what columns to round with most care.
        drafts_for: If the source is a drafter, its model. plait needs none, but llama.cpp loads no file made without.
        requantize: Accept weights that are already quantized. The two losses add up.
        overwrite: Replace the files if they exist.
        threads: By default, one for each core that the process may use. The bytes do not depend on it.
        progress: Gets the bytes written and the bytes in all.
    """
    from plait.backends.cpu.system import default_threads
    from plait.formats.mmproj import mmproj_path
    from plait.models.vision.description import find_vision
    from plait.text.export import gguf_metadata

    mix, path = mix_named(weight_type), Path(os.path.expanduser(target))
    threads = default_threads() if threads is None else whole("threads", threads, 1, 1024)
    _check_target(path, overwrite)
    importance = {} if imatrix is None else _importance(imatrix, mix)
    checkpoint = open_checkpoint(source, screen=_screen)
    if drafter_architecture(checkpoint):
        model = None if drafts_for is None else open_checkpoint(drafts_for, screen=recognise)
        recoder = Recoder(mix, importance=importance, requantize=requantize, leftover=F16)
        files, unguided = {path: _drafter(checkpoint, model, recoder)}, _unguided(recoder)
        _write(files, overwrite, threads, progress)
        return Converted([path], None, unguided)
    if drafts_for is not None:
        raise InputError(f"{checkpoint.name} is no EAGLE-3, DFlash or Gemma 4 assistant, so it takes no target model")
    recoder = replace(quantizer(mix.name, checkpoint), importance=importance, requantize=requantize, leftover=F16)
    description = describe(checkpoint, recode=recoder)
    if description.decision and (folder := description.decision.adapter):
        raise UnsupportedError(
            f"{checkpoint.name} decides with the LoRA in {folder}/, which one GGUF file cannot hold; load the folder, "
            "with --quant if you wish"
        )
    metadata, unguided = dict(description.metadata), _unguided(recoder)
    if checkpoint.kind == "hf":
        metadata |= gguf_metadata(checkpoint.path, description.vocab_size)
        if description.tag_count:
            metadata["tokenizer.ggml.token_type_count"] = description.tag_count
    files = {path: _contents(metadata, description.tensors | _drafting(description.skipped, recoder), recoder)}

    recoder = Recoder(mix_named(mix.for_encoders), requantize=requantize, leftover=F16)
    try:
        vision, left_out = find_vision(checkpoint, description, recode=recoder), None
    except (FileError, UnsupportedError) as error:
        vision, left_out = None, str(error)
    if vision:
        _check_target(mmproj_path(path), overwrite)
        files[mmproj_path(path)] = _contents(vision.metadata, vision.tensors, recoder)
    _write(files, overwrite, threads, progress)
    return Converted(list(files), left_out, unguided)
