"""Which of a repository's or a folder's files make up the model."""

import re
from collections.abc import Sequence

from plait.errors import FileError, UnsupportedError
from plait.formats.gguf_reader import SHARD
from plait.formats.safetensors import INDEX, WEIGHTS
from plait.formats.wrapped import BACKBONE, DECISION_SETTINGS

PEFT_CONFIG = "adapter_config.json"

_PREFERRED = ("Q4_K_M", "Q8_0")
_SETTINGS = re.compile(
    r"(config|generation_config|modules|sentence_bert_config|config_sentence_transformers|\d+_\w+/config"
    r"|tokenizer|tokenizer_config|special_tokens_map|added_tokens|chat_template|vocab|(pre)?processor_config)\.json"
    r"|(chat_template|additional_chat_templates/\w+)\.jinja|vocab\.txt|merges\.txt|tokenizer\.model"
)
_DECISION_SETTINGS = re.compile(
    rf"(decision|decision_config|judge_config|calibration|score_bias|{BACKBONE}/config)\.json|decision_template\.jinja"
)
_DECISION_WEIGHTS = re.compile(
    rf"(readout|head|decision_head)\.safetensors|{BACKBONE}/model[-.\w]*\.safetensors(\.index\.json)?"
    r"|[\w-]+/adapter_(config\.json|model\.safetensors)"
)


def _tagged(models: Sequence[str], tag: str) -> list[str]:
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}(\.gguf)?$", re.IGNORECASE)
    return [model for model in models if pattern.search(model)]


def gguf_files(owner: str, files: Sequence[str], tag: str | None) -> list[str]:
    parts: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.lower().endswith(".gguf") and not re.search(r"mmproj|imatrix\.gguf$", file, re.IGNORECASE):
            parts.setdefault(SHARD.sub("", file), []).append(file)
    models = list(parts)
    if not models:
        raise FileError(f"{owner} has no GGUF file" + (" to pick from" if tag else " and no config.json"))
    if not tag and len(models) == 1:
        return parts[models[0]]
    for wanted in [tag] if tag else _PREFERRED:
        if found := _tagged(models, wanted):
            # A longer name has a prefix on its type, such as UD-Q4_K_M, or is another model.
            shortest = min(found, key=len)
            if all(model == shortest or _tagged([model], f"UD-{wanted}") for model in found):
                return parts[shortest]
            models = found
            break
    problem = f"no single GGUF file of type {tag}" if tag else "several GGUF files"
    raise FileError(f"{owner} has {problem}; name one of {', '.join(models)}")


def select(owner: str, files: Sequence[str], tag: str | None, *, weights: bool = True) -> list[str]:
    """The files needed. If they are GGUF files, the one to open comes first."""
    stored = [file for file in files if re.fullmatch(r"model[-.\w]*-of-\d+\.safetensors", file)]
    stored = [WEIGHTS] if WEIGHTS in files else [INDEX, *stored] if INDEX in files else []
    settings = [file for file in files if _SETTINGS.fullmatch(file)]
    if settings and any(name in files for name in DECISION_SETTINGS):
        settings += filter(_DECISION_SETTINGS.fullmatch, files)
        stored += filter(_DECISION_WEIGHTS.fullmatch, files)
    has_gguf = any(file.lower().endswith(".gguf") for file in files)
    if weights and PEFT_CONFIG in files and not (stored or has_gguf):
        raise FileError(f"{owner} is a LoRA, not a model: name the model, and give this with --lora or load_adapter")
    if tag or not settings or (not stored and has_gguf):
        return gguf_files(owner, files, tag)
    if weights and not stored:
        raise UnsupportedError(f"{owner} has no {WEIGHTS}; plait never loads pickled weights, which can run code")
    # sentence-transformers keeps each Dense module's weights in a folder of its own.
    stored += [file for file in files if re.fullmatch(r"\d+_Dense/model\.safetensors", file)]
    return settings + stored if weights else settings
