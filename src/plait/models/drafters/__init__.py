"""Drafters that are trained for one model, and can run only beside it. This much is imported to tell them apart."""

from collections.abc import Mapping
from typing import Any

from plait.formats.checkpoint import Checkpoint
from plait.formats.settings import Settings

ARCHITECTURES = ("dflash", "eagle3", "gemma4-assistant")


def architecture_in(values: Mapping[str, Any]) -> str | None:
    """The kind of drafter that a config.json describes, if any. Many give the `model_type` of an ordinary model."""
    config = Settings(values, "config.json's ")
    model_type = config.text("model_type", "")
    classes = " ".join([*config.items("architectures", str, []), config.text("speculators_model_type", "")]).lower()
    if model_type in ("gemma4_assistant", "gemma4_unified_assistant"):
        return "gemma4-assistant"
    if model_type == "muse_glimmer_assistant" or "dflash" in classes or "dflash_config" in config:
        return "dflash"
    return "eagle3" if "eagle3" in classes or "draft_vocab_size" in config else None


def drafter_architecture(checkpoint: Checkpoint) -> str | None:
    """None for a model that runs by itself."""
    if checkpoint.kind == "hf":
        return architecture_in(checkpoint.metadata)
    named = Settings(checkpoint.metadata).text("general.architecture", "")
    return named if named in ARCHITECTURES else None
