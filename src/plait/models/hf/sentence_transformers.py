"""What sentence-transformers keeps beside a model: pooling, Dense modules, normalising and the longest input."""

from pathlib import Path
from typing import Any

from plait.errors import FileError, UnsupportedError
from plait.formats.files import read_json, read_object
from plait.formats.safetensors import WEIGHTS, read_safetensors
from plait.formats.settings import Settings
from plait.models import keys
from plait.models.hf.source import Draft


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


def _add_dense(draft: Draft, folder: Path, place: str) -> None:
    """GGUF holds two, which are plain products, and numbers them as EmbeddingGemma's folders are."""
    name = "dense_3" if "dense_2.weight" in draft.tensors else "dense_2"
    config = _settings(folder, f"{place}/config.json", optional=False)
    config.choice("activation_function", {"torch.nn.modules.linear.Identity": None}, "torch.nn.modules.activation.Tanh")
    config.expect("use_residual", False)
    tensors = read_safetensors(folder / place / WEIGHTS)
    if list(tensors) != ["linear.weight"] or f"{name}.weight" in draft.tensors:
        raise UnsupportedError(f"the Dense module in {place!r} is not supported (only two, with no biases)")
    draft.add(f"{name}.weight", weight := tensors["linear.weight"])
    draft.settings.update({f"{name}_feat_in": weight.width, f"{name}_feat_out": weight.rows})


def embedding_keys(folder: Path, takes_dense: Draft | None) -> tuple[keys.Pooling | None, dict[str, Any]]:
    """The pooling, and plait's own keys for the rest. A folder without modules.json has neither.

    Dense modules are added to `takes_dense`, and refused without it.
    """
    if not (path := folder / "modules.json").exists():
        return None, {}
    if not isinstance(listed := read_json(path), list) or not all(isinstance(module, dict) for module in listed):
        raise FileError(f"{path} does not hold a list of modules")
    pooling, normalize = None, False
    for module in (Settings(values, "modules.json's ") for values in listed):
        kind, place = module.text("type").rpartition(".")[2], module.text("path", "")
        inside = place.replace("_", "").isalnum()
        if kind == "Pooling" and inside:
            pooling = _pooling(_settings(folder, f"{place}/config.json", optional=False))
        elif kind == "Dense" and inside and takes_dense and not normalize:
            _add_dense(takes_dense, folder, place)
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
