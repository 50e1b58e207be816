"""Hunyuan's Hy3: normed queries and keys, and experts chosen by a biased sigmoid beside a shared one."""

from collections.abc import Callable
from functools import partial
from types import MappingProxyType

from plait.formats.settings import Settings
from plait.models.blocks.decoder import decoder_layers, stacked
from plait.models.blocks.moe import mixture
from plait.models.blocks.rope import rope
from plait.models.family import Family, Layer, Mtp, Parts
from plait.models.hf.experts import expert_names, translate_experts
from plait.models.hf.further import MTP_ALIASES, numbered_on
from plait.models.hf.shared import DECODER_NAMES, translate_decoder
from plait.models.hf.source import Draft, Source

_MLP = "layers.{}.mlp"
_NAMES = MappingProxyType(
    {
        **DECODER_NAMES,
        **expert_names(),
        **{f"{_MLP}.shared_mlp.{part}_proj": f"blk.{{}}.ffn_{part}_shexp" for part in ("gate", "up", "down")},
        **{f"{_MLP}.{name}": "blk.{}.exp_probs_b" for name in ("expert_bias", "e_score_correction_bias")},
        f"{_MLP}.router.gate": "blk.{}.ffn_gate_inp",
    }
)
_DEFAULTS = MappingProxyType({"rope_theta": 11_158_840, "rms_norm_eps": 1e-5, "head_dim": 128})


def _layers(parts: Parts) -> Callable[[int], Layer]:
    return decoder_layers(parts, rope(parts), feed=partial(mixture, score="sigmoid", normalize=False), qk_norm=True)


def _further(name: str, config: Settings) -> str | None:
    return numbered_on(name.replace(".final_layernorm.", ".shared_head.norm."), config)


def translate(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    config.expect("moe_router_use_sigmoid", True)
    translate_decoder(draft)
    translate_experts(draft)
    shared = config.integer("num_shared_experts", 1) * config.integer("moe_intermediate_size")
    settings["expert_shared_feed_forward_length"] = shared
    settings["expert_weights_norm"] = config.flag("route_norm", True)
    settings["expert_weights_scale"] = config.positive("router_scaling_factor", 2.826)


HY_V3 = Family(
    "hy_v3",
    lambda parts: stacked(parts, _layers(parts)),
    (Source("hy_v3", _NAMES, translate, _DEFAULTS, aliases=MTP_ALIASES, further=_further),),
    mtp=Mtp(_layers),
    notes="Hunyuan's [Hy3](other-families.md)",
)
