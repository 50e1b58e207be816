"""The settings that sentence-transformers keeps beside a model: pooling, normalising and the longest input."""

from pathlib import Path
from typing import Any

from plait.errors import FileError, UnsupportedError
from plait.formats.files import read_json, read_object
from plait.formats.settings import Settings
from plait.models import keys


def _settings(folder: Path, name: str, *, optional: bool = True) -> Settings:
    return Settings(read_object(folder / name, optional=optional), f"{name}'s ")


def _pooling(config: Settings) -> keys.Pooling:
    modes: dict[str, keys.Pooling] = {"mean": "mean", "cls": "cls", "lasttoken": "last"}
    if "pooling_mode" in config:
        return config.choice("pooling_mode", modes)
    # Older files have a flag for each mode.
    flags = [key for key in config.values if key.startswith("pooling_mode_") and config.flag(key, False)]
    modes |= {"mean_tokens": "mean", "cls_token": "cls"}
    if len(flags) != 1 or (mode := flags[0].removeprefix("pooling_mode_")) not in modes:
        raise UnsupportedError(f"pooling by {flags} is not supported (only one of mean, CLS and last token)")
    return modes[mode]


def _refuse_changes_to_text(folder: Path, model: Settings) -> None:
    if model.flag("do_lower_case", False) and not _settings(folder, "tokenizer_config.json").get("do_lower_case", 0):
        raise UnsupportedError(f"{model.label}do_lower_case is not supported with a tokenizer that keeps case")
    config = _settings(folder, "config_sentence_transformers.json")
    if config.section("prompts").get(config.text("default_prompt_name", ""), ""):
        raise UnsupportedError(f"{config.label}default_prompt_name is not supported")


def embedding_keys(folder: Path) -> tuple[keys.Pooling | None, dict[str, Any]]:
    """The pooling, and plait's own keys for the rest. A folder without modules.json has neither."""
    if not (path := folder / "modules.json").exists():
        return None, {}
    if not isinstance(listed := read_json(path), list) or not all(isinstance(module, dict) for module in listed):
        raise FileError(f"{path} does not hold a list of modules")
    pooling, normalize = None, False
    for module in (Settings(values, "modules.json's ") for values in listed):
        kind, place = module.text("type").rpartition(".")[2], module.text("path", "")
        if kind == "Pooling" and place.replace("_", "").isalnum():
            pooling = _pooling(_settings(folder, f"{place}/config.json", optional=False))
        elif kind == "Normalize":
            normalize = True
        elif kind != "Transformer" or place:
            raise UnsupportedError(f"the sentence-transformers module {kind!r} in {place!r} is not supported")
    model = _settings(folder, "sentence_bert_config.json")
    _refuse_changes_to_text(folder, model)
    found: dict[str, Any] = {keys.NORMALIZE: normalize}
    if "max_seq_length" in model:
        found[keys.MAX_LENGTH] = model.integer("max_seq_length")
    return pooling, found
