"""Mistral Small 3 and Ministral 3: Llama, with attention that sharpens past the trained length."""

from dataclasses import replace
from types import MappingProxyType

from plait.formats.settings import Settings
from plait.graph.ops import Temperature
from plait.models.blocks.decoder import decoder
from plait.models.blocks.moe import mixture
from plait.models.blocks.rope import rope, yarn_magnitude
from plait.models.families import llama
from plait.models.family import Family, Network, Parts
from plait.models.hf.llava import text_side
from plait.models.hf.rope import rope_parameters
from plait.models.hf.shared import DECODER_NAMES
from plait.models.hf.source import Draft, Source

_SHARPENING, _TRAINED = "attention.temperature_scale", "rope.scaling.original_context_length"
_YARN = MappingProxyType(
    {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }
)


def build(parts: Parts) -> Network:
    settings, rotation = parts.settings, rope(parts, adjacent=True)
    # llama.cpp's converter writes `mscale_all_dim` here, which divides YaRN's magnitude.
    slope = settings.number("rope.scaling.yarn_log_multiplier", 0)
    if slope and settings.text("rope.scaling.type", "linear") == "yarn":
        magnitude = rotation.angles.magnitude / yarn_magnitude(settings.number("rope.scaling.factor", 1), slope)
        rotation = replace(rotation, angles=replace(rotation.angles, magnitude=magnitude))
    scale = settings.number(_SHARPENING, 0)
    temperature = Temperature(scale, settings.integer(_TRAINED)) if scale else None
    return decoder(parts, rotation, feed=mixture, temperature=temperature)


def translate(draft: Draft) -> None:
    llama.translate_mistral(draft)
    parameters = rope_parameters(draft.config)
    draft.settings[_SHARPENING] = parameters.number("llama_4_scaling_beta")
    draft.settings[_TRAINED] = parameters.integer("original_max_position_embeddings")


_MINISTRAL = Source(
    "ministral3", DECODER_NAMES, translate, {"head_dim": 128, "rms_norm_eps": 1e-5, "rope_parameters": dict(_YARN)}
)
_TEXTS = MappingProxyType({text.model_type: text for text in (llama.MISTRAL, _MINISTRAL)})


def _wrapped(text: Source) -> Source:
    def applies(config: Settings) -> bool:
        return config.section("text_config").choice("model_type", _TEXTS, "mistral") is text

    return text_side(text, "mistral3", {"tie_word_embeddings": True}, applies)


MISTRAL3 = Family(
    "mistral3",
    build,
    (_MINISTRAL, *map(_wrapped, _TEXTS.values())),
    arrange=llama.arrange,
    notes="[Ministral 3](other-families.md) and Mistral Small 3.1 and 3.2, text only",
)
