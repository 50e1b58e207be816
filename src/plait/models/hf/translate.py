"""Turns a Hugging Face checkpoint into the GGUF file that it would convert to. Matrices stay in their files."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from plait.errors import FileError, UnsupportedError
from plait.formats.checkpoint import Checkpoint
from plait.formats.files import read_object
from plait.formats.settings import Settings
from plait.formats.wrapped import DECISION_SETTINGS
from plait.models import keys
from plait.models.families import FAMILIES
from plait.models.family import Family
from plait.models.hf.further import FURTHER_NAMES, numbered_on, translate_further
from plait.models.hf.quantized import check_quantization, plain_tensors
from plait.models.hf.sentence_transformers import embedding_keys
from plait.models.hf.shards import joined
from plait.models.hf.source import Draft, Source
from plait.models.rows import stack
from plait.quant.tensor import Tensor

_LABEL = "config.json's "
_NUMBER = re.compile(r"(?<=\.)\d{1,9}(?=\.)")
# The first BERT checkpoints name their norms' tensors after the paper's letters.
_KINDS = MappingProxyType({"weight": "weight", "bias": "bias", "gamma": "weight", "beta": "bias"})


def _target(source: Source, pattern: str) -> str | None:
    module, _, kind = pattern.rpartition(".")
    if module in source.names and kind in _KINDS:
        return f"{source.names[module]}.{_KINDS[kind]}"
    return source.names.get(pattern)


class Place(NamedTuple):
    name: str  # in GGUF
    expert: int | None  # for a member of a stack


def _bare(source: Source, name: str) -> tuple[str, list[int]]:
    """A tensor's name without its prefix, and the numbers in it."""
    bare = re.sub(f"^(?:{source.prefix})", "", name)
    return bare, [int(number) for number in _NUMBER.findall(bare)]


def place_of(source: Source, name: str) -> Place | None:
    bare, numbers = _bare(source, name)
    if not (target := _target(source, _NUMBER.sub("{}", bare))) or "{" in bare:
        return None
    return Place(target.format(*numbers), numbers[-1] if len(numbers) > target.count("{}") else None)


def rename(source: Source, tensors: Mapping[str, Tensor], draft: Draft) -> int:
    """Returns the number of blocks that predict further tokens."""
    config, stacks = draft.config, defaultdict[str, dict[int, Tensor]](dict)
    further, with_further = set[int](), replace(source, names={**source.names, **FURTHER_NAMES})
    for name, tensor in tensors.items():
        bare, _ = _bare(source, name)
        moved = (source.further or numbered_on)(bare, config)
        if re.fullmatch(source.ignored, bare) or (moved and not source.further):
            continue
        if moved:
            further.update(_bare(source, moved)[1][:1])
        if not (place := place_of(with_further, moved) if moved else place_of(source, name)):
            raise UnsupportedError(f"tensor {name} is no part of the {source.model_type} model that plait runs")
        if place.expert is None:
            draft.add(place.name, tensor)
        else:
            stacks[place.name][place.expert] = tensor
    for name, members in stacks.items():
        if missing := set(range(len(members))) - set(members):
            raise FileError(f"expert {min(missing)} of tensor {name} is missing")
        draft.add(name, stack(name, [members[number] for number in sorted(members)]))
    return len(further)


def _config(source: Source, given: Mapping[str, Any]) -> Settings:
    whole = Settings(given, _LABEL)
    # A vision-language model keeps its text side's settings in a section of their own. Either part may tie the head.
    # A null there stands, as it does in a flat config: Mistral's `sliding_window` means no window, not the default.
    text = given["text_config"] if whole.section("text_config").values else {}
    given = {**given, **text, "architectures": whole.get("architectures", [])}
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


def model_type_of(values: Mapping[str, Any]) -> str:
    config = Settings(values, _LABEL)
    if not config.text("model_type", ""):
        classes = config.items("architectures", str, [])
        for source in (source for family in FAMILIES.values() for source in family.sources):
            if source.saved_from in classes:
                return source.model_type
    return config.text("model_type")


def recognise(values: Mapping[str, Any]) -> tuple[Family, Source]:
    """The kind of model that a config.json describes. This can refuse one before its weights are at hand."""
    config = Settings({**values, "model_type": model_type_of(values)}, _LABEL)
    sources = defaultdict[str, list[tuple[Family, Source]]](list)
    for family in FAMILIES.values():
        for source in family.sources:
            sources[source.model_type].append((family, source))
    if (model_type := config.text("model_type")) not in sources:
        from plait.models.families.plugins import reading

        if registered := reading(model_type, frozenset(FAMILIES)):
            sources[model_type] = [(registered, each) for each in registered.sources if each.model_type == model_type]
    if not (fitting := [pair for pair in config.choice("model_type", sources) if pair[1].applies(config)]):
        raise UnsupportedError(f"this kind of {model_type} model is not supported")
    family, source = fitting[0]
    check_quantization(config, source.quantized)
    return family, source


def translate(checkpoint: Checkpoint) -> Checkpoint:
    """The result has no tokenizer keys, but for a decision model's template."""
    if any((checkpoint.path / name).exists() for name in DECISION_SETTINGS):
        from plait.models.hf.decision import translate_decider

        return translate_decider(checkpoint, _language_model)
    return _language_model(checkpoint)


def _language_model(checkpoint: Checkpoint) -> Checkpoint:
    family, source = recognise(checkpoint.metadata)
    return translate_as(checkpoint, family.architecture, source, family.arrange)


def translate_as(
    checkpoint: Checkpoint, architecture: str, source: Source, arrange: Callable[[Draft], None] = lambda draft: None
) -> Checkpoint:
    draft = Draft(_config(source, checkpoint.metadata), {})
    further = rename(source, plain_tensors(Settings(checkpoint.metadata, _LABEL), joined(checkpoint.tensors)), draft)
    source.translate(draft)
    if further:
        translate_further(draft, further)
    arrange(draft)
    pooling, embedding = embedding_keys(checkpoint.path, draft if source.dense_modules else None)
    if pooling:
        draft.settings["pooling_type"] = keys.POOLINGS.index(pooling)
    metadata = {
        "general.architecture": architecture,
        # A folder's name need not be valid Unicode.
        "general.name": checkpoint.name.encode(errors="replace").decode(),
        **_sampling_keys(checkpoint.path),
        **{f"{architecture}.{key}": value for key, value in draft.settings.items()},
        **embedding,
    }
    return replace(checkpoint, kind="gguf", metadata=metadata, tensors=draft.tensors)
