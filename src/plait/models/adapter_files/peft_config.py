"""adapter_config.json: what it says of each module's scale, and the features that plait does not apply."""

import math
import re
from collections.abc import Mapping
from reprlib import repr as short
from typing import Any

from plait.errors import UnsupportedError
from plait.formats.settings import Settings

# These say how it was trained, or what its tensors' names and shapes say too. Any other must be off.
_UNDERSTOOD = frozenset(
    "peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode "  # noqa: SIM905
    "r rank_pattern lora_alpha alpha_pattern use_rslora lora_dropout fan_in_fan_out bias init_lora_weights "
    "target_modules target_parameters exclude_modules layers_to_transform layers_pattern alora_invocation_tokens "
    "megatron_core qalora_group_size eva_config corda_config astra_config lora_ga_config loftq_config "
    "runtime_config ensure_weight_tying target_modules_to_tie".split()
)
# The other ways to start, such as PiSSA, alter the base model's weights as well.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_NAME = re.compile(r"\^?[\w.]+")
# A pattern can take for ever to match, so one with more repeats or groups than this is refused.
MAX_PATTERNS, MAX_PATTERN_LENGTH, MAX_REPEATS, MAX_GROUPS = 64, 256, 3, 3


class PeftConfig:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.settings = settings = Settings(values, "adapter_config.json's ")
        settings.choice("peft_type", {"LORA": None})
        for key, value in settings.values.items():
            if value and key not in _UNDERSTOOD:
                raise UnsupportedError(f"{settings.label}{short(key)[1:-1]} = {short(value)} is not supported")
        settings.expect("bias", "none")
        settings.expect("init_lora_weights", *_PLAIN_STARTS)
        self._stabilised = settings.flag("use_rslora", False)
        self._alpha = settings.number("lora_alpha", 8)
        alphas = settings.section("alpha_pattern")
        self._alphas = [alphas.number(key) for key in alphas.values]
        # A file may name each of thousands of modules, so plain names are looked up and not matched in turn.
        self._names = {key: place for place, key in enumerate(alphas.values) if _NAME.fullmatch(key)}
        patterns = {key: place for place, key in enumerate(alphas.values) if key not in self._names}
        if len(patterns) > MAX_PATTERNS:
            raise UnsupportedError(f"{settings.label}alpha_pattern has more than {MAX_PATTERNS} regular expressions")
        self._patterns = {_compiled(key, settings): place for key, place in patterns.items()}

    def gain(self, module: str, rank: int) -> float:
        """The first key of `alpha_pattern` that matches the end of the module's name gives its alpha."""
        parts = module.split(".")
        endings = [f"^{module}", *(".".join(parts[start:]) for start in range(len(parts)))]
        places = [self._names[ending] for ending in endings if ending in self._names]
        places += [place for pattern, place in self._patterns.items() if pattern.match(module)]
        alpha = self._alphas[min(places)] if places else self._alpha
        return alpha / (math.sqrt(rank) if self._stabilised else rank)

    def targets(self, parameter: str) -> bool:
        """Whether `target_parameters` names it."""
        return any(f".{parameter}".endswith(f".{key}") for key in self.settings.items("target_parameters", str, []))

    @property
    def model_type(self) -> str:
        """transformers' name for the base model's kind, or "". Only some files have it."""
        found = re.match(
            r"transformers\.models\.(\w+)", self.settings.section("auto_mapping").text("parent_library", "")
        )
        return found[1] if found else ""


def _compiled(pattern: str, settings: Settings) -> re.Pattern[str]:
    repeats, groups = len(re.findall(r"[*+?{]", pattern)), pattern.count("(")
    if (
        len(pattern) > MAX_PATTERN_LENGTH
        or repeats > MAX_REPEATS
        or groups > MAX_GROUPS
        or re.search(r"\)[*+{]", pattern)
    ):
        raise UnsupportedError(f"{settings.label}alpha_pattern has {short(pattern)}, which is too complex")
    try:
        return re.compile(rf"(.*\.)?({pattern})$")
    except (re.error, OverflowError):
        settings.malformed("alpha_pattern", "keyed by names or regular expressions", pattern)
