"""`load`: from a name to a `Model`."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from plait.api.starting import collector_paused, memory_for
from plait.errors import InputError

if TYPE_CHECKING:
    from plait.api.devices import Devices, Spread
    from plait.api.drafters import Speculate
    from plait.api.model import Model
    from plait.engine.images import Eyes
    from plait.formats import Checkpoint
    from plait.models import Description
    from plait.models.vision.description import Vision
    from plait.models.weights import Recode

MAX_SEQUENCES = 4096


def load(
    source: str | os.PathLike[str],
    *,
    mmproj: str | os.PathLike[str] | None = None,
    image_max_tokens: int | None = None,
    draft: str | os.PathLike[str] | None = None,
    speculate: "Speculate" = None,
    draft_max: int | None = None,
    draft_min: int = 0,
    quant: str | None = None,
    threads: int | None = None,
    device: "str | Sequence[str] | Spread" = "cpu",
    gpu_layers: int | None = None,
    cpu_moe: bool | int = False,
    tensor_devices: Mapping[str, str] | None = None,
    expert_cache: int | str | None = None,
    kv_type: str = "F16",
    context_size: int | None = None,
    micro_batch: int = 512,
    max_sequences: int = 64,
    chat_template: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> "Model":
    """Load a GGUF file, a Hugging Face folder, or a hub name such as `org/repo` or `org/repo:Q4_K_M`.

    Args:
        mmproj: The GGUF file of a vision encoder. By default, the one beside a GGUF model or in its repository.
        image_max_tokens: The most rows that a picture becomes, where its size may vary. By default, the model's own.
        draft: A small model with the same vocabulary, or a drafting head, named as `source` is.
        speculate: False for no speculation, or "draft" for no n-gram lookup. On a GPU, unless this or `draft` is
            given, greedy and seeded answers take no guesses.
        draft_max: The most tokens guessed for one answer in one step. By default, 16.
        draft_min: Check this many guesses even where that seems not to pay.
        quant: A type such as "Q8_0" or "Q4_K_M", to quantize float weights as they are read. By default, none.
        threads: By default, one for each core that the process may use.
        device: "cpu", an NVIDIA GPU as "cuda" or "cuda:N", or a list of GPUs. What does not fit stays on the CPU.
        gpu_layers: The most layers on GPUs. By default, as many as fit.
        cpu_moe: Keep the experts on the host: all of them if True, or those of the first so many layers.
        tensor_devices: A device for the weights whose GGUF names match each regular expression; the first match wins.
        expert_cache: The most bytes of experts on the device, such as "200M", or "off". By default, on if needed.
        kv_type: How keys and values are rounded: "F16" or "Q8_0".
        context_size: The most rows in memory, over all requests. By default, the model's trained length.
        micro_batch: The most prompt rows computed at once.
        max_sequences: The most answers generated at once; others wait.
        chat_template: Jinja source to use instead of the model's own.
        overrides: GGUF settings to replace, named without the architecture, such as {"rope.freq_base": 1e6}.
        quiet: Print no notices or progress bars on stderr.
    """
    as_stored = device == "cpu" and quant is None and expert_cache is None
    with collector_paused(), memory_for(source if as_stored else None) as touched:
        # These come late so that they run while the weights' pages are cleared.
        from plait.api.devices import Devices
        from plait.api.drafters import Drafters
        from plait.api.loaded import Setup
        from plait.api.model import Model
        from plait.formats import open_checkpoint
        from plait.models import describe, recognise
        from plait.runtime.capacity import kv_layout
        from plait.runtime.checks import whole

        kv_layout(kv_type, ())
        if not isinstance(chat_template, str | None):
            raise InputError(f"chat_template must be a template's text, not {type(chat_template).__name__}")
        _check_keywords("overrides", overrides)
        _check_keywords("tensor_devices", tensor_devices)
        setup = Setup(
            None if context_size is None else whole("context_size", context_size, 1),
            whole("micro_batch", micro_batch, 1),
            kv_type,
            whole("max_sequences", max_sequences, 1, MAX_SEQUENCES),
            chat_template,
            quiet,
        )
        image_rows = None if image_max_tokens is None else whole("image_max_tokens", image_max_tokens, 1)
        if quant is not None:
            from plait.convert import quantizer
            from plait.convert.mixes import mix_named

        mix = None if quant is None else mix_named(quant)
        devices = Devices(device, threads, gpu_layers, cpu_moe, tensor_devices, expert_cache, setup, touched)
        drafters = Drafters(draft, speculate, draft_max, draft_min)
        checkpoint = open_checkpoint(source, screen=recognise)
        recode = quantizer(mix.name, checkpoint, overrides) if mix else None
        description = drafters.describe(
            checkpoint, describe(checkpoint, recode=recode, overrides=overrides), recode, quiet
        )
        backend = devices.load(description, recoded=recode is not None)
        drafters.load(devices)
        eyes = _eyes(checkpoint, description, devices, mmproj, quantizer(mix.for_encoders) if mix else None, image_rows)
        return Model(checkpoint, description, backend, eyes, drafters, setup)


def _eyes(
    checkpoint: "Checkpoint",
    description: "Description",
    devices: "Devices",
    mmproj: str | os.PathLike[str] | None,
    recode: "Recode | None",
    image_rows: int | None,
) -> "Eyes":
    """An encoder that was named or limited is checked now. Any other waits for the first picture: text pays nothing."""
    from plait.engine.images import Eyes

    def find() -> "Vision | None":
        from plait.formats.mmproj import open_mmproj

        # A server asks this of every model, and need not import the encoders to hear "no".
        if mmproj is None and not (
            "vision_config" in checkpoint.metadata if checkpoint.kind == "hf" else open_mmproj(checkpoint, None)
        ):
            return None
        from plait.models.vision.description import find_vision

        return find_vision(checkpoint, description, mmproj, recode=recode)

    advice = "; if it has an mmproj file, name that with --mmproj" if checkpoint.kind == "gguf" else ""
    lack = f"{checkpoint.name} reads no images: plait finds no vision encoder for it{advice}"
    eyes = Eyes(find, devices.for_encoder, lack if image_rows is None else f"image_max_tokens is set, but {lack}")
    if image_rows is not None:
        eyes.vision.limit(image_rows)
    elif mmproj is not None:
        _ = eyes.vision
    return eyes


def _check_keywords(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise InputError(f"{name} must be a dict whose keys are names")
