"""transformers' RoPE parameters as GGUF keys."""

import math

import numpy as np

from plait.errors import FileError
from plait.formats.settings import Settings
from plait.models import keys
from plait.models.blocks.rope import ROPE_PATTERN, base_frequencies, yarn_magnitude
from plait.models.hf.source import Draft
from plait.quant.tensor import Tensor


def rope_parameters(config: Settings) -> Settings:
    """Older files have `rope_scaling`, which transformers prefers if both are there."""
    return config.section("rope_scaling" if config.get("rope_scaling", {}) else "rope_parameters")


def _plain(draft: Draft, parameters: Settings) -> None:
    """No scaling."""


def end_at(draft: Draft, length: int) -> None:
    draft.settings["context_length"] = draft.settings[keys.MAX_POSITION] = length


def _dynamic(draft: Draft, parameters: Settings) -> None:
    """Dynamic NTK is plain RoPE up to the trained length. Past it, every new row would change all the stored keys."""
    end_at(draft, draft.settings["context_length"])


def _linear(draft: Draft, parameters: Settings) -> None:
    draft.settings.update({"rope.scaling.type": "linear", "rope.scaling.factor": parameters.positive("factor")})


def _yarn(draft: Draft, parameters: Settings) -> None:
    settings = draft.settings
    trained = parameters.integer("original_max_position_embeddings", settings["context_length"])
    factor = parameters.positive("factor", settings["context_length"] / trained)
    settings["context_length"] = max(settings["context_length"], int(trained * factor))
    settings["rope.scaling.type"] = "yarn"
    settings["rope.scaling.factor"] = factor
    settings["rope.scaling.original_context_length"] = trained
    for key in ("beta_fast", "beta_slow"):
        if parameters.number(key, 0):
            settings[f"rope.scaling.yarn_{key}"] = parameters.number(key)
    if not parameters.flag("truncate", True):
        settings["rope.scaling.yarn_truncate"] = False
    usual = magnitude = yarn_magnitude(factor)
    if (slope := parameters.number("mscale", 0)) and (all_slope := parameters.number("mscale_all_dim", 0)):
        magnitude = yarn_magnitude(factor, slope) / yarn_magnitude(factor, all_slope)
    if (magnitude := parameters.positive("attention_factor", magnitude)) != usual:
        # llama.cpp multiplies the usual magnitude by this key.
        settings["rope.scaling.attn_factor"] = magnitude / usual


def _llama3(draft: Draft, parameters: Settings) -> None:
    """Frequencies that turn seldom within the trained length are slowed, with a ramp up to those that turn often."""
    if draft.settings["rope.dimension_count"] < 2:
        raise FileError("the head width and partial_rotary_factor leave no columns to rotate")
    frequencies = base_frequencies(draft.settings["rope.freq_base"], draft.settings["rope.dimension_count"])
    trained = parameters.integer("original_max_position_embeddings", draft.settings["context_length"])
    low, high = parameters.positive("low_freq_factor"), parameters.positive("high_freq_factor")
    kept = np.clip((trained * frequencies / (2 * math.pi) - low) / max(high - low, 1e-9), 0, 1)
    divisors = 1 / (kept + (1 - kept) / parameters.positive("factor"))
    draft.tensors["rope_freqs.weight"] = Tensor.of("rope_freqs.weight", divisors)


def translate_rope(draft: Draft, parameters: Settings | None = None, *, partial: float | None = None) -> None:
    """A family that can rotate a part of each head gives its usual share as `partial`."""
    config = draft.config
    parameters = parameters or rope_parameters(config)
    key, share = "partial_rotary_factor", 1.0
    if partial is None:
        config.expect(key, 1)
        parameters.expect(key, 1)
    else:
        share = parameters.positive(key, config.positive(key, partial))
    base = parameters if "rope_theta" in parameters else config
    draft.settings["rope.freq_base"] = base.number("rope_theta", low=1)
    draft.settings["rope.dimension_count"] = int(draft.settings["attention.key_length"] * min(share, 1))
    scalings = {
        "default": _plain,
        "mrope": _plain,
        "dynamic": _dynamic,
        "linear": _linear,
        "yarn": _yarn,
        "llama3": _llama3,
    }
    parameters.choice("rope_type" if "rope_type" in parameters else "type", scalings, "default")(draft, parameters)


def translate_rotating(draft: Draft) -> list[bool]:
    """Which layers have positions. Despite its name, `no_rope_layers` has a 1 for each that does."""
    config, layers = draft.config, draft.settings["block_count"]
    period = config.integer("no_rope_layer_interval", 4)
    flags = config.items("no_rope_layers", int, []) or [(layer + 1) % period for layer in range(layers)]
    if len(flags) < layers:
        config.malformed("no_rope_layers", f"a list of {layers} items", flags)
    rotating = draft.settings[ROPE_PATTERN] = [bool(flag) for flag in flags[:layers]]
    return rotating


def translate_sections(draft: Draft, default: list[int]) -> None:
    """M-RoPE: how many frequencies follow time, y and x. GGUF counts a fourth axis too."""
    sections = rope_parameters(draft.config).items("mrope_section", int, default, count=3)
    draft.settings["rope.dimension_sections"] = [*sections, 0]
