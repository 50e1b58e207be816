"""The adapters that the server was started with. Clients know a LoRA only by its number, and never name a file."""

from collections.abc import Mapping
from reprlib import repr as short
from types import MappingProxyType

from plait.adapter import Adapter
from plait.engine.options import LARGE
from plait.errors import InputError

_NONE: Mapping[Adapter, float] = MappingProxyType({})
# What GET /lora-adapters adds to each entry. A client may send those back, and they change nothing.
_DESCRIPTIVE = ("path", "task_name", "prompt_prefix", "alora_invocation_string", "alora_invocation_tokens")


class Adapters:
    """`loras` has every LoRA in order, with its scale for requests that choose none. Control vectors always apply."""

    def __init__(
        self, loras: Mapping[Adapter, float] = _NONE, control_vectors: Mapping[Adapter, float] = _NONE
    ) -> None:
        self.loras = loras
        self._control_vectors = control_vectors

    def scales(self, lora: object = None) -> dict[Adapter, float]:
        """For a request with this `lora` field. As in llama-server, an empty list is the same as none."""
        return {**(self.loras if lora in (None, []) else self.chosen(lora)), **self._control_vectors}

    def chosen(self, given: object) -> dict[Adapter, float]:
        """From a list of {"id", "scale"}. A LoRA that it leaves out gets 0."""
        if not isinstance(given, list) or not all(isinstance(entry, dict) for entry in given):
            raise InputError('lora must be a list such as [{"id": 0, "scale": 1.0}]')
        loaded = list(self.loras)
        scales: dict[Adapter, float] = {}
        for entry in given:
            number, scale = entry.get("id"), entry.get("scale")
            if type(number) is not int or not 0 <= number < len(loaded):
                known = f"the ids are 0 to {len(loaded) - 1}" if loaded else "the server was started with no --lora"
                raise InputError(f"lora: no adapter has the id {short(number)}; {known}")
            if type(scale) not in (int, float) or not abs(scale) <= LARGE:
                raise InputError(f"lora: a scale must be a number from {-LARGE:g} to {LARGE:g}, not {short(scale)}")
            if unknown := entry.keys() - {"id", "scale", *_DESCRIPTIVE}:
                raise InputError(f"lora: {short(min(unknown))} is not supported")
            if loaded[number] in scales:
                raise InputError(f"lora: the id {number} is given twice")
            scales[loaded[number]] = float(scale)
        return dict.fromkeys(loaded, 0.0) | scales

    def listed(self) -> list[dict[str, float]]:
        """The present scales, as a `lora` field."""
        return [{"id": number, "scale": scale} for number, scale in enumerate(self.loras.values())]
