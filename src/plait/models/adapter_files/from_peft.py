"""A PEFT folder's pairs, under the names and in the row order of the GGUF tensors that they change."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from plait.adapter import Floats, LowRank
from plait.errors import FileError, UnsupportedError
from plait.formats.checkpoint import Checkpoint
from plait.formats.settings import Settings
from plait.models.adapter_files.fitting import HEAD, TABLE, check_origin, paired, values
from plait.models.adapter_files.peft_config import PeftConfig
from plait.models.adapter_files.peft_experts import Stacked, gathered, stack_shape, unflattened
from plait.models.description import Description
from plait.models.families import FAMILIES
from plait.models.hf.source import Draft
from plait.models.hf.translate import Place, place_of
from plait.models.rows import cut
from plait.quant.tensor import Tensor

_ROOT = "base_model.model."
_HALF = re.compile(r"(.+)\.(lora_[AB])\.weight|(.+)\.(lora_embedding_[AB])")
# PEFT wraps a module once for each of its parameters that is adapted, and the inner wrappers get this name.
_WRAPPED = ".base_layer"
_COMPARED_ROWS = 64


def pairs(files: Checkpoint, model: Description, base_config: Mapping[str, Any]) -> dict[str, LowRank]:
    config = PeftConfig(files.metadata)
    check_origin(config.model_type, model)
    found: dict[str, LowRank] = {}
    experts = defaultdict[str, dict[int, LowRank]](dict)
    stacked: dict[str, Stacked] = {}
    for module, a, b in _modules(files.tensors, model, config):
        if not (place := _place(module, model)):
            # Targets such as "q_proj" also match a vision encoder's, which training on text leaves at zero.
            if b.any():
                raise UnsupportedError(f"{module} is no part of the {model.architecture} text model that plait adapts")
            continue
        name, expert = place
        if name in found or name in stacked or (expert in experts[name] if name in experts else False):
            raise FileError(f"{module} is adapted twice, under different names")
        if expert is not None:
            experts[name][expert] = LowRank(a, b, config.gain(module, len(a)))
        elif name.endswith("_exps.weight"):
            stacked[name] = Stacked(module, a, b, stack_shape(name, model))
        else:
            found[name] = LowRank(a, b, config.gain(module, len(a)))
    found = _arranged(found, model, base_config) | unflattened(stacked, model, config)
    return found | {name: gathered(name, members, model) for name, members in experts.items()}


def _modules(
    tensors: Mapping[str, Tensor], model: Description, config: PeftConfig
) -> Iterator[tuple[str, Floats, Floats]]:
    """Each adapted module or parameter, with its A and B."""
    grouped = defaultdict[str, dict[str, Tensor]](dict)
    for name, tensor in tensors.items():
        if match := _HALF.fullmatch(name := name.removeprefix(_ROOT)):
            grouped[match[1] or match[3]][match[2] or match[4]] = tensor
        else:
            _check_copy(name, tensor, model)
    for wrapper, halves in grouped.items():
        lookup = "lora_embedding_A" in halves or "lora_embedding_B" in halves
        a, b = paired(wrapper, halves, ("lora_embedding_A", "lora_embedding_B") if lookup else ("lora_A", "lora_B"))
        if a.ndim > 2 or b.ndim > 2 or len(a) != b.shape[1]:
            raise FileError(f"the halves of {wrapper} are {list(a.shape)} and {list(b.shape)}, which do not multiply")
        module = wrapper.removesuffix(_WRAPPED)
        if module.endswith(".experts"):
            # The file does not name the parameter. The down projection comes last, so its wrapper is the outer one.
            down = wrapper == module and (module + _WRAPPED in grouped or config.targets(f"{module}.down_proj"))
            module += ".down_proj" if down else ".up_proj" if config.targets(f"{module}.up_proj") else ".gate_up_proj"
        yield (module, b.T, a.T) if lookup else (module, a, b)


def _place(module: str, model: Description) -> Place | None:
    """A GGUF file does not say which kind of checkpoint it came from, so each of its family's is tried."""
    for source in FAMILIES[model.architecture].sources:
        # A stack of experts is a parameter itself.
        for name in (module, f"{module}.weight"):
            if (place := place_of(source, name)) and place.name.endswith(".weight"):
                return place
    return None


def _check_copy(name: str, copy: Tensor, model: Description) -> None:
    """PEFT saves the base model's table and head beside their pairs. Those must be what the model has."""
    place = _place(name.removesuffix(".weight").removesuffix(_WRAPPED), model) if name.endswith(".weight") else None
    if not place or place.name not in (TABLE, HEAD):
        raise UnsupportedError(f"tensor {name} is not half of a LoRA pair, and plait replaces no whole tensor")
    own = model.tensors.get(place.name, model.tensors[TABLE])
    if copy.shape != own.shape:
        raise UnsupportedError(f"tensor {name} is {list(copy.shape)}, but the model's is {list(own.shape)}")
    # New tokens go at the end. The margin is for the model's own rounding.
    count, margin = min(_COMPARED_ROWS, own.rows), 0.5 if own.layout.block > 1 else 0.01
    for first in (0, own.rows - count):
        theirs, ours = (values(cut(tensor, first, count)) for tensor in (copy, own))
        if not np.linalg.norm(theirs - ours) <= margin * np.linalg.norm(ours):
            raise UnsupportedError(f"tensor {name} differs from the model's, and plait replaces no whole tensor")


def _arranged(found: Mapping[str, LowRank], model: Description, config: Mapping[str, Any]) -> dict[str, LowRank]:
    """The family rearranges the numbers of each matrix's rows and columns, and B and A follow those."""
    prefix = f"{model.architecture}."
    own = Settings({key.removeprefix(prefix): value for key, value in model.metadata.items() if key.startswith(prefix)})
    settings = {key: own.get(key) for key in own.values}
    head_width = settings.setdefault(
        "attention.key_length", model.width // int(np.max(own.get("attention.head_count")))
    )
    settings.setdefault("rope.dimension_count", head_width)

    def moved(numbers: Mapping[str, Any]) -> dict[str, Any]:
        draft = Draft(Settings(config), {name: Tensor.of(name, each) for name, each in numbers.items()}, settings)
        FAMILIES[model.architecture].arrange(draft)
        return {name: tensor.floats().ravel().astype(np.intp) for name, tensor in draft.tensors.items()}

    rows = moved({name: np.arange(len(pair.b))[:, None] for name, pair in found.items()})
    columns = moved({name: np.arange(pair.a.shape[1])[None] for name, pair in found.items()})
    return {
        name: replace(pair, a=pair.a.take(columns[name], axis=1), b=pair.b[rows[name]]) for name, pair in found.items()
    }
