"""How a family says what its Hugging Face checkpoints look like."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from plait.formats.settings import Settings
from plait.quant.tensor import Tensor


@dataclass(frozen=True)
class Draft:
    """A translation under way. The tensors have their GGUF names; the settings lack the architecture prefix."""

    config: Settings
    tensors: dict[str, Tensor]
    settings: dict[str, Any] = field(default_factory=dict)

    def is_a(self, suffix: str) -> bool:
        """Whether the checkpoint was saved from a class whose name ends so."""
        return any(name.endswith(suffix) for name in self.config.items("architectures", str, []))


@dataclass(frozen=True)
class Source:
    """One `model_type` of transformers."""

    model_type: str
    # Module -> GGUF tensor, both without ".weight" or ".bias", and with {} for a layer's number.
    names: Mapping[str, str]
    # Fills in a draft's settings, and changes the tensors that GGUF stores differently.
    translate: Callable[[Draft], None]
    # What transformers assumes when config.json is silent.
    defaults: Mapping[str, Any]
    # Patterns for what may come before a module's name, and for the tensors that are left out.
    prefix: str = r"model\."
    ignored: str = r".*rotary_emb\.inv_freq"
    # A key that older files use -> today's.
    aliases: Mapping[str, str] = field(default_factory=dict)
