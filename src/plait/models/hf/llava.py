"""LLaVA's checkpoints, whose text side is a model of another family."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from plait.formats.settings import Settings
from plait.models.hf.source import Source

# Published configs leave out whatever equals its default, which for a 7B model is nearly everything.
_7B = MappingProxyType({"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32})
_DEFAULTS = MappingProxyType(
    {
        "llama": _7B | {"intermediate_size": 11_008},
        "mistral": _7B | {"intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 131_072},
        "qwen2": _7B | {"intermediate_size": 22_016, "num_key_value_heads": 32, "max_position_embeddings": 32_768},
    }
)


def text_side(
    text: Source, model_type: str, defaults: Mapping[str, Any], applies: Callable[[Settings], bool]
) -> Source:
    """The source that reads `text` from a checkpoint that is laid out as LLaVA's are."""
    return replace(
        text,
        model_type=model_type,
        defaults={**defaults, **text.defaults},
        prefix=r"(model\.)?(language_model\.)?(model\.)?",
        ignored=rf"(vision_tower|multi_modal_projector)\..*|{text.ignored}",
        applies=applies,
    )


def inside_llava(text: Source) -> Source:
    """The source that reads `text` from a LLaVA checkpoint."""
    defaults = _DEFAULTS[text.model_type]

    def applies(config: Settings) -> bool:
        return config.section("text_config").choice("model_type", _DEFAULTS, "llama") is defaults

    return text_side(text, "llava", defaults, applies)
