"""Turns a Hugging Face checkpoint into the GGUF file that it would convert to. Matrices stay in their files."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from plait.errors import FileError, UnsupportedError
from plait.formats.checkpoint import Checkpoint
from plait.formats.files import read_object
from plait.formats.settings import Settings
from plait.models import keys
from plait.models.families import FAMILIES
from plait.models.family import Family
from plait.models.hf.sentence_transformers import embedding_keys
from plait.models.hf.source import Draft, Source
from plait.quant.tensor import Tensor

_LABEL = "config.json's "
_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


def _renamed(source: Source, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    result = {}
    for name, tensor in tensors.items():
        bare = re.sub(f"^(?:{source.prefix})", "", name)
        if re.fullmatch(source.ignored, bare):
            continue
        module, _, kind = _LAYER.sub("{}", bare).rpartition(".")
        if module not in source.names or "{" in bare:
            raise UnsupportedError(f"tensor {name} is no part of the {source.model_type} model that plait runs")
        # The first BERT checkpoints name their norms' tensors after the paper's letters.
        kind = {"gamma": "weight", "beta": "bias"}.get(kind, kind)
        target = f"{source.names[module].format(*_LAYER.findall(bare))}.{kind}"
        if target in result:
            raise FileError(f"tensor {name} is stored twice, under different names")
        result[target] = replace(tensor, name=target)
    return result


def _config(source: Source, given: Mapping[str, Any]) -> Settings:
    whole = Settings(given, _LABEL)
    # A vision-language model keeps its text side's settings in a section of their own. Either part may tie the head.
    given = {**given, **whole.section("text_config").values, "architectures": whole.get("architectures", [])}
    if whole.flag("tie_word_embeddings", False):
        given["tie_word_embeddings"] = True
    aliased = {new: given[old] for old, new in source.aliases.items() if given.get(old) is not None}
    return Settings({**source.defaults, **aliased, **given}, _LABEL)


def _sampling_keys(folder: Path) -> dict[str, Any]:
    config = Settings(read_object(folder / "generation_config.json", optional=True), "generation_config.json's ")
    names = {"temperature": "temperature", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "repeat_penalty"}
    found = {ours: config.number(theirs) for theirs, ours in names.items() if theirs in config}
    if "top_k" in config:
        found["top_k"] = config.integer("top_k", low=-1)
    if not config.flag("do_sample", True):
        found["temperature"] = 0.0
    return {keys.SAMPLING[name]: value for name, value in found.items()}


def recognise(values: Mapping[str, Any]) -> tuple[Family, Source]:
    """The kind of model that a config.json describes. This can refuse one before its weights are at hand."""
    config = Settings(values, _LABEL)
    for key in ("quantization_config", "quantization"):
        if key in config:
            method = config.section(key).text("quant_method", key)
            raise UnsupportedError(f"weights quantized with {method!r} are not supported; use the original or a GGUF")
    sources = {source.model_type: (family, source) for family in FAMILIES.values() for source in family.sources}
    return config.choice("model_type", sources)


def translate(checkpoint: Checkpoint) -> Checkpoint:
    """The result has no tokenizer keys."""
    family, source = recognise(checkpoint.metadata)
    draft = Draft(_config(source, checkpoint.metadata), _renamed(source, checkpoint.tensors))
    source.translate(draft)
    pooling, embedding = embedding_keys(checkpoint.path)
    if pooling:
        draft.settings["pooling_type"] = keys.POOLINGS.index(pooling)
    metadata = {
        "general.architecture": family.architecture,
        # A folder's name need not be valid Unicode.
        "general.name": checkpoint.name.encode(errors="replace").decode(),
        **_sampling_keys(checkpoint.path),
        **{f"{family.architecture}.{key}": value for key, value in draft.settings.items()},
        **embedding,
    }
    return replace(checkpoint, kind="gguf", metadata=metadata, tensors=draft.tensors)
