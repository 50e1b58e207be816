"""Granite, dense or with experts: Llama with scales on its input, attention, residual branches and logits.

Granite 4 has Mamba2 in place of most of its attention, and a shared expert.
"""

from dataclasses import replace
from types import MappingProxyType

from plait.formats.settings import Settings
from plait.models.blocks.decoder import decoder
from plait.models.blocks.moe import mixture
from plait.models.blocks.recurrent import mamba2
from plait.models.blocks.rope import rope
from plait.models.families import llama
from plait.models.family import Family, Network, Parts
from plait.models.hf.experts import expert_names, part_gate_and_up, translate_experts
from plait.models.hf.recurrent import recurrent_names, translate_attending, translate_mamba2
from plait.models.hf.shared import DECODER_NAMES, layer_kinds, translate_decoder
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
_HYBRID_NAMES = MappingProxyType(
    {
        **_MOE_NAMES,
        **recurrent_names("layers.{}.mamba"),
        "layers.{}.shared_mlp.input_linear": "blk.{}.ffn_gate_up_shexp",
        "layers.{}.shared_mlp.output_linear": "blk.{}.ffn_down_shexp",
    }
)
_ATTENDS = MappingProxyType({"attention": True, "full_attention": True, "mamba": False, "linear_attention": False})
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
        decoder(parts, ropes, feed=mixture, recurrent=mamba2, residual_scale=settings.number("residual_scale", 1) or 1),
        input_scale=settings.number("embedding_scale", 1) or 1,
        logit_scale=1 / settings.positive("logit_scale"),
    )


def translate(draft: Draft) -> None:
    translate_decoder(draft)
    draft.settings.update({ours: draft.config.positive(theirs, 1) for theirs, ours in _SCALES.items()})


def translate_moe(draft: Draft) -> None:
    translate(draft)
    translate_experts(draft)


def translate_hybrid(draft: Draft) -> None:
    """The shared expert is the plain FFN if there are no routed ones."""
    config, settings = draft.config, draft.settings
    translate(draft)
    part_gate_and_up(draft, "_shexp")
    inner = config.integer("shared_intermediate_size", 1024)
    if config.integer("num_local_experts", 0, low=0):
        translate_experts(draft)
        settings["expert_shared_feed_forward_length"] = inner
    else:
        settings["feed_forward_length"] = inner
        for name in [name for name in draft.tensors if "_shexp." in name]:
            draft.add(name.replace("_shexp", ""), draft.tensors.pop(name))
    rotates = config.choice("position_embedding_type", {"nope": False, "rope": True}, "nope")
    settings["rope.scaling.finetuned"] = rotates
    if all(attending := layer_kinds(draft, _ATTENDS, [False] * settings["block_count"])):
        return
    translate_attending(draft, attending)
    heads = config.integer("mamba_n_heads", 128)
    translate_mamba2(
        draft,
        heads=heads,
        head_width=config.integer("mamba_expand", 2) * settings["embedding_length"] // heads,
        groups=config.integer("mamba_n_groups", 1),
        key_width=config.integer("mamba_d_state", 256),
        taps=config.integer("mamba_d_conv", 4),
    )


def _all_attend(config: Settings) -> bool:
    kinds = config.items("layer_types" if "layer_types" in config else "layers_block_type", str, ["mamba"])
    return all(_ATTENDS.get(kind) for kind in kinds)


_HYBRID = Source(
    "granitemoehybrid",
    _HYBRID_NAMES,
    translate_hybrid,
    {**llama.DEFAULTS, "num_local_experts": 8, "num_experts_per_tok": 2},
    aliases={"layers_block_type": "layer_types"},
    applies=lambda config: not _all_attend(config),
)
GRANITE = Family(
    "granite",
    build,
    # llama.cpp cannot run a hybrid that has no Mamba layer.
    (Source("granite", DECODER_NAMES, translate, llama.DEFAULTS), replace(_HYBRID, applies=_all_attend)),
    arrange=llama.arrange,
    notes="Also Granite 4 with no Mamba layers",
    checked=("granite-4.0-350m",),
)
GRANITE_HYBRID = Family(
    "granitehybrid",
    build,
    (_HYBRID,),
    arrange=llama.arrange,
    notes="[Granite 4](other-families.md), dense or with experts",
)
GRANITE_MOE = Family(
    "granitemoe",
    build,
    (Source("granitemoe", _MOE_NAMES, translate_moe, llama.DEFAULTS),),
    arrange=llama.arrange,
    checked=("granite-3.1-1b-a400m-instruct",),
)
