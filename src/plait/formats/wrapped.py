"""Decision models whose config.json describes a wrapper, with the language model somewhere inside."""

from collections.abc import Mapping
from typing import Any

from plait.formats.settings import Settings

BACKBONE = "backbone"
# Every decision model has one of these beside its config.json.
DECISION_SETTINGS = ("decision_config.json", "judge_config.json", "decision.json")


def is_package(config: Mapping[str, Any]) -> bool:
    """A vLLM Decision package keeps the language model in the folder `BACKBONE`."""
    if config.get("decision_format") != "vllm-sr-decision":
        return False
    pointer = Settings(config, "config.json's ")
    pointer.expect("format_version", 2)
    pointer.expect("model_config", "decision_config.json")
    pointer.section("backbone").choice("config", {f"{BACKBONE}/config.json": None})
    return True


def is_saved_head(config: Mapping[str, Any]) -> bool:
    """transformers saves a decision model as a head, whose `text_config` is the language model's whole config."""
    return config.get("model_type") == "jev"


def unwrapped(config: dict[str, Any]) -> dict[str, Any]:
    if not is_saved_head(config):
        return config
    Settings(config, "config.json's ").section("text_config")
    return config.get("text_config") or {}
