"""How a family says what its Hugging Face checkpoints look like."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from plait.errors import FileError
from plait.formats.settings import Settings
from plait.quant.tensor import Tensor


@dataclass(frozen=True)
class Draft:
    """A translation under way. The tensors have their GGUF names; the settings lack the architecture prefix."""

    config: Settings
    tensors: dict[str, Tensor]
    settings: dict[str, Any] = field(default_factory=dict)

    def add(self, name: str, tensor: Tensor) -> None:
        if name in self.tensors:
            raise FileError(f"tensor {name} is stored twice, under different names")
        self.tensors[name] = replace(tensor, name=name)

    def is_a(self, suffix: str) -> bool:
        """Whether the checkpoint was saved from a class whose name ends so."""
        return any(name.endswith(suffix) for name in self.config.items("architectures", str, []))


@dataclass(frozen=True)
class Source:
    """One `model_type` of transformers."""

    model_type: str
    # Module -> GGUF tensor, both without ".weight" or ".bias", and with {} for a layer's number.
    # Modules with one more {} than their target are stacked by it. A parameter that is neither a weight nor a bias
    # is listed by its whole name, and so is its target.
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
    # The values of `quant_method` that `translate` understands, beside those that quantized.py reads for every family.
    quantized: tuple[str, ...] = ()
    # Whether the family applies sentence-transformers' Dense modules.
    dense_modules: bool = False
    # For a tensor of a block that predicts further tokens, its name as if the block were one more layer. Given a name
    # without its prefix, and the config. If this is not set, such blocks are left out.
    further: Callable[[str, Settings], str | None] | None = None
    # Where two architectures share the `model_type`, whether a config is this one's.
    applies: Callable[[Settings], bool] = lambda config: True
    # For a publisher whose configs have no `model_type`, the class that they name in `architectures`.
    saved_from: str | None = None
