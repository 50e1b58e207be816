"""A drafter's checkpoint, understood: enough to write it as a file, or to fit it to a target."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from types import MappingProxyType
from typing import Any

from plait.errors import UnsupportedError
from plait.formats.checkpoint import Checkpoint
from plait.formats.settings import Settings
from plait.models.description import Description, refuse_unread
from plait.models.drafters import drafter_architecture
from plait.models.drafters.dflash import DFlash
from plait.models.drafters.eagle3 import Eagle3
from plait.models.drafters.gemma4_assistant import Assistant
from plait.models.drafters.shared import MOST_PADDING, Network, require_fit
from plait.models.drafters.sources import translate_drafter
from plait.models.family import Parts
from plait.models.fingerprint import fingerprint
from plait.models.head import Head
from plait.models.weights import Recode, Weights
from plait.quant.tensor import Tensor

_NETWORKS: Mapping[str, Callable[[Parts, Settings], Network]] = MappingProxyType(
    {"dflash": DFlash, "eagle3": Eagle3, "gemma4-assistant": Assistant}
)
# Adapters, scales and devices find a model's tensors by name, and must not take a drafter's for them.
_PREFIX = "draft."


class DrafterDescription:
    """Building one checks every setting and shape. `prefix` is put before the names that its tensors go by."""

    def __init__(self, checkpoint: Checkpoint, recode: Recode | None = None, prefix: str = "") -> None:
        architecture = drafter_architecture(checkpoint)
        assert architecture
        self.architecture, self._source = architecture, checkpoint
        with checkpoint.named_in_errors():
            file = translate_drafter(checkpoint, architecture) if checkpoint.kind == "hf" else checkpoint
            self.metadata, label = file.metadata, f"{architecture}."
            own = {key.removeprefix(label): value for key, value in file.metadata.items() if key.startswith(label)}
            # The assistant's files count all of its blocks as ones that follow a trunk.
            own.pop("nextn_predict_layers", None)
            settings, general = Settings(own, label), Settings(file.metadata)
            self._weights = Weights(
                {name: replace(tensor, name=prefix + name) for name, tensor in file.tensors.items()},
                _under(prefix, recode) if recode else None,
            )
            self._network = _NETWORKS[architecture](Parts(settings, self._weights, causal=True), general)
            self._vocab_size = settings.integer(
                "vocab_size", len(general.items("tokenizer.ggml.tokens", str, [])), low=0
            )
            refuse_unread(settings)
            if unused := [name for name in file.tensors if name not in self._weights.taken]:
                raise UnsupportedError(f"tensor {unused[0]} is no part of the {architecture} drafter that plait runs")
        # By their GGUF names, after `recode`.
        self.tensors = self._weights.taken

    def head(self, target: Description) -> Head:
        """Refuse a target that this drafter does not fit."""
        with self._source.named_in_errors():
            require_fit(target.generates, f"this {target.architecture} model generates no text")
            ours, theirs = self._vocab_size or target.vocab_size, target.vocab_size
            require_fit(abs(ours - theirs) <= MOST_PADDING, f"it knows {ours} tokens, and this model has {theirs}")
            return self._network.head(target, cache(self._fingerprint))

    def metadata_for(self, target: Description) -> dict[str, Any]:
        """With what follows from a target, which it must fit."""
        self.head(target)
        implied = {f"{self.architecture}.{key}": value for key, value in self._network.implied(target).items()}
        return implied | dict(self.metadata)

    def _fingerprint(self) -> str:
        return fingerprint(self._source, {}, {name: tensor.layout.name for name, tensor in self.tensors.items()})


def _under(prefix: str, recode: Recode) -> Recode:
    def recoded(tensor: Tensor) -> Tensor:
        return replace(recode(replace(tensor, name=tensor.name.removeprefix(prefix))), name=tensor.name)

    return recoded


def trained_head(checkpoint: Checkpoint, target: Description, recode: Recode | None = None) -> Head:
    return DrafterDescription(checkpoint, recode, _PREFIX).head(target)
