"""Granite, dense or with experts: Llama with scales on its input, attention, residual branches and logits."""

from dataclasses import replace
from types import MappingProxyType

from plait.models.blocks.decoder import decoder
from plait.models.blocks.moe import mixture
from plait.models.blocks.rope import rope
from plait.models.families import llama
from plait.models.family import Family, Network, Parts
from plait.models.hf.experts import expert_names, translate_experts
from plait.models.hf.shared import DECODER_NAMES, translate_decoder
from plait.models.hf.source import Draft, Source

_MOE = "layers.{}.block_sparse_moe"
_MOE_NAMES = MappingProxyType(
    {
        **DECODER_NAMES,
        **expert_names(_MOE),
        f"{_MOE}.router": "blk.{}.ffn_gate_inp",
        f"{_MOE}.router.layer": "blk.{}.ffn_gate_inp",
        f"{_MOE}.input_linear": "blk.{}.ffn_gate_up_exps",
        f"{_MOE}.output_linear": "blk.{}.ffn_down_exps",
    }
)
_SCALES = MappingProxyType(
    {
        "embedding_multiplier": "embedding_scale",
        "attention_multiplier": "attention.scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    }
)


def build(parts: Parts) -> Network:
    settings, rotation = parts.settings, rope(parts, adjacent=True)
    # Files of Granite 4's dense models also describe the Mamba layers and shared experts that they do not have.
    for key in settings.unread():
        if key.startswith("ssm.") or key == "expert_shared_feed_forward_length":
            settings.get(key)
    # llama.cpp gives this key a meaning of its own for Granite.
    ropes = [rotation if settings.flag("rope.scaling.finetuned", True) else None] * parts.layers
    return replace(
        decoder(parts, ropes, feed=mixture, residual_scale=settings.number("residual_scale", 1) or 1),
        input_scale=settings.number("embedding_scale", 1) or 1,
        logit_scale=1 / settings.positive("logit_scale"),
    )


def translate(draft: Draft) -> None:
    translate_decoder(draft)
    draft.settings.update({ours: draft.config.positive(theirs, 1) for theirs, ours in _SCALES.items()})


def translate_moe(draft: Draft) -> None:
    translate(draft)
    translate_experts(draft)


GRANITE = Family(
    "granite", build, (Source("granite", DECODER_NAMES, translate, llama.DEFAULTS),), arrange=llama.arrange
)
GRANITE_MOE = Family(
    "granitemoe",
    build,
    (Source("granitemoe", _MOE_NAMES, translate_moe, llama.DEFAULTS),),
    arrange=llama.arrange,
    checked=("granite-3.1-1b-a400m-instruct",),
)
