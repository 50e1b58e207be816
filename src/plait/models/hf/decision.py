"""The files that make a Hugging Face checkpoint a decision model, translated to GGUF's settings and tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.errors import FileError, UnsupportedError
from plait.formats.checkpoint import Checkpoint
from plait.formats.files import read_object, read_text
from plait.formats.safetensors import read_safetensors
from plait.formats.settings import Settings
from plait.formats.wrapped import is_package, is_saved_head
from plait.models import keys
from plait.models.decision import KINDS, TEMPLATE_KEY, Kind
from plait.models.hf import decision_prompts as prompts
from plait.models.hf.source import Draft
from plait.quant.tensor import Tensor

# transformers saves a head among the weights, under the names that it had when it was loaded.
_HEAD = ("proj.weight", "proj.bias", "weight")
_PAIR_NAMES = MappingProxyType({"candidate_norm": "option_norm", "candidate_mlp": "option_mlp", "scalar": "scorer_out"})
_PAIR_ARCHITECTURES = tuple(f"{base}-text-endpoints-global-query-shared-bilinear-mlp" for base in ("qwen3", "qwen3.5"))


def _settings(folder: Path, name: str, *, optional: bool = False) -> Settings:
    return Settings(read_object(folder / name, optional=optional), f"{name}'s ")


def _refuse(config: Settings, *names: str) -> None:
    """These files also hold notes on training, so only the keys that are known to change the model are refused."""
    if found := [name for name in names if config.values.get(name)]:
        raise UnsupportedError(f"{config.label}{found[0]} is not supported")


def _temperatures(draft: Draft, given: Settings) -> None:
    draft.settings.update({f"decision.temperature.{kind}": given.positive(kind, 1.0) for kind in KINDS})


def _scattered(rows: Tensor, tokens: Sequence[int], count: int) -> Tensor:
    """`count` rows, of which those that are not at `tokens` are zero."""
    places = np.array(tokens)

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        found = np.zeros((stop - start, rows.row_bytes), np.uint8)
        for row in np.flatnonzero((places >= start) & (places < stop)).tolist():
            found[places[row] - start] = rows.read(row, row + 1)[0]
        return found

    return replace(rows, shape=(count, rows.width), read=read)


def _coded(draft: Draft, source: Checkpoint) -> str:
    """d3 and pplx-decider."""
    config, stored = (
        _settings(source.path, "decision_config.json"),
        read_safetensors(source.path / "readout.safetensors"),
    )
    config.expect("format_id", "d3-code-readout-v1", "code-readout-v1")
    config.expect("pooling", "last")
    _refuse(config, "midloop", "layout")
    causal = config.choice("attention_mode", {"causal": True, "noncausal_full_attention": False}, "causal")
    codes, vocabulary = config.items("codes", str), draft.tensors["token_embd.weight"].rows
    tokens = config.items("token_ids", int, count=len(codes))
    if len(set(tokens)) < len(tokens) or not all(0 <= token < vocabulary for token in tokens):
        config.malformed("token_ids", f"different tokens below {vocabulary}", tokens)
    if list(stored) != ["weight"] or stored["weight"].shape[:-1] != (len(codes),):
        raise FileError(f"readout.safetensors must hold only a weight, with a row for each of {len(codes)} codes")
    draft.add("output.weight", _scattered(stored["weight"], tokens, vocabulary))
    kind = "pplx-decider" if causal else "vllm-d3"
    draft.settings.update({keys.DECISION: kind, keys.LABELS: codes, keys.LABEL_TOKENS: tokens})
    draft.settings["attention.causal"] = causal
    if "max_length" in config:
        draft.settings[keys.DECISION_LENGTH] = config.integer("max_length")
    _temperatures(draft, Settings(dict.fromkeys(KINDS, config.positive("temperature"))))
    return config.choice("prompt", prompts.CODED, "pplx")


def _slots(
    draft: Draft, head: Mapping[str, Tensor], slots: Mapping[Kind, tuple[int, list[str]]], config: Settings
) -> None:
    """`slots` has each kind's first row and labels."""
    for name, tensor in head.items():
        draft.add(f"decision.readout.{name.removeprefix('proj.')}", tensor)
    draft.settings.update({keys.DECISION: "jev", keys.DECISION_CAP: config.number("softcap", 0)})
    for kind, (offset, labels) in slots.items():
        draft.settings.update({f"{keys.LABEL_OFFSET}.{kind}": offset, f"{keys.LABELS}.{kind}": labels})


def _judge(draft: Draft, source: Checkpoint) -> str:
    """JEV, as it is published."""
    config = _settings(source.path, "judge_config.json")
    slots = config.section("slots")
    labels, ranges = slots.items("verbalizers", str), slots.section("ranges")
    bounds = {kind: ranges.items(kind, int, count=2) for kind in KINDS}
    head = read_safetensors(source.path / "head.safetensors")
    _slots(draft, head, {kind: (start, labels[start:end]) for kind, (start, end) in bounds.items()}, config)
    _temperatures(draft, _settings(source.path, "calibration.json").section("per_kind"))
    # A null says that the LoRA has been merged.
    if read_object(source.path / "judge_config.json").get("adapter_subfolder", True):
        draft.settings[keys.DECISION_ADAPTER] = config.text("adapter_subfolder", "adapter")
    return "<bos>" * ("gemma" in source.metadata["model_type"]) + prompts.JEV


def _saved(draft: Draft, source: Checkpoint) -> str:
    """Any of those, after transformers' `save_pretrained`."""
    config, asking = _settings(source.path, "config.json"), _settings(source.path, "decision.json")
    offsets, labels, rows = config.section("offsets"), asking.section("labels"), config.integer("num_verbalizers", 24)
    slots = {}
    for kind, usual in zip(KINDS, (0, 8, 2), strict=True):
        start = offsets.integer(kind, usual, low=0)
        named = labels.items(kind, str, []) or (["Yes", "No"] if kind == "noul" else list(ascii_uppercase))
        slots[kind] = start, named[: max(rows - start, 0)]
    _slots(draft, {name: tensor for name, tensor in source.tensors.items() if name in _HEAD}, slots, config)
    _temperatures(draft, asking.section("temperature"))
    draft.settings[keys.TRUE_FIRST] = asking.items("noul_options", str, ["true", "false"], count=2)[0] == "true"
    draft.settings[keys.DECISION_ADAPTER] = asking.text("adapter", "")
    return prompts.adapted(read_text(source.path / "decision_template.jinja"))


def _package(draft: Draft, source: Checkpoint) -> str:
    """vLLM's Decision 2.0."""
    folder = source.path
    config, pointer = _settings(folder, "decision_config.json"), _settings(folder, "config.json")
    config.choice("architecture", dict.fromkeys(_PAIR_ARCHITECTURES))
    config.expect("head_variant", "shared")
    config.expect("checkpoint_format", "full")
    config.expect("prompt_version", "decision2-segmented-options-global-query-v1")
    _refuse(config, "dec_residual")
    for name, tensor in read_safetensors(folder / "decision_head.safetensors").items():
        module, _, kind = name.rpartition(".")
        draft.add(f"decision.{_PAIR_NAMES.get(module, module)}.{kind}", tensor)
    draft.settings.update({keys.DECISION: "vllm-decision2", "attention.layer_norm_epsilon": 1e-5})
    if "max_input_tokens" in pointer:
        draft.settings[keys.DECISION_LENGTH] = pointer.integer("max_input_tokens")
    if (folder / "calibration.json").exists():
        calibration = _settings(folder, "calibration.json")
        calibration.get("temperature_by_type")
        _temperatures(draft, calibration.section("temperature_by_type"))
    offsets = _settings(folder, "score_bias.json", optional=True).section("offsets")
    for count in offsets.values:
        for level, offset in enumerate(offsets.items(count, object)):
            draft.settings[f"decision.score_bias.{count}.{level}"] = float(offset) if type(offset) is int else offset
    return prompts.PAIRED


def _reader(folder: Path) -> Callable[[Draft, Checkpoint], str] | None:
    """It adds the head to a draft, and returns the template."""
    config = read_object(folder / "config.json", optional=True)
    if is_saved_head(config):
        return _saved
    if is_package(config):
        return _package
    if "codes" in read_object(folder / "decision_config.json", optional=True):
        return _coded
    return _judge if (folder / "judge_config.json").exists() else None


def translate_decider(checkpoint: Checkpoint, translate: Callable[[Checkpoint], Checkpoint]) -> Checkpoint:
    """`translate` does the language model, which is all that there is if the files turn out to hold no head."""
    if not (read := _reader(checkpoint.path)):
        return translate(checkpoint)
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in (*_HEAD, "lm_head.weight")}
    headless = {**checkpoint.metadata, "architectures": ["Model"]}
    backbone = translate(replace(checkpoint, metadata=headless, tensors=tensors))
    if "token_embd.weight" not in backbone.tensors:
        raise FileError("tensor embed_tokens.weight is missing")
    architecture = backbone.metadata["general.architecture"]
    general: dict[str, Any] = {}
    draft = Draft(Settings({}), dict(backbone.tensors))
    for key, value in backbone.metadata.items():
        own = key.removeprefix(f"{architecture}.")
        (general if own == key else draft.settings)[own] = value
    draft.settings.pop("pooling_type", None)
    general[TEMPLATE_KEY] = read(draft, checkpoint)
    if read is _package and architecture == "qwen3":
        general["general.architecture"] = architecture = "vllm-decision2"
    own_keys = {f"{architecture}.{key}": value for key, value in draft.settings.items()}
    return replace(backbone, metadata=general | own_keys, tensors=draft.tensors)
