"""DeepSeek V3.2 and GLM-5: DeepSeek V3, with an indexer that chooses the rows for attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from plait.models.blocks.decoder import stacked
from plait.models.blocks.indexer import TYPES, Chooser, indexer, inherited
from plait.models.blocks.rope import Rope
from plait.models.families.deepseek import V3, latent_layers, translate_v3
from plait.models.family import Family, Layer, Mtp, Network, Parts
from plait.models.hf.indexer import INDEXER_NAMES, scheduled, translate_indexer, translate_sharing
from plait.models.hf.source import Draft

_NAMES = MappingProxyType({**V3.names, **INDEXER_NAMES})
_V32 = MappingProxyType({**V3.defaults, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048})
_GLM_SIZES = {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32}
_GLM = MappingProxyType({**_V32, **_GLM_SIZES, "n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5})
# GLM-5.2's first files do not list the layers that share choices. llama.cpp knows them by this context length.
_GLM_52_CONTEXT = 1 << 20


def _deepseek_layers(parts: Parts) -> Callable[[int], Layer]:
    return latent_layers(parts, lambda layer, rope: indexer(parts, layer, replace(rope, adjacent=False)))


def _owners(parts: Parts) -> list[int]:
    """For each layer, the one whose indexer chooses for it."""
    own = [bool(flag) for flag in parts.per_layer(TYPES, 1)]
    if TYPES not in parts.settings and parts.context_length >= _GLM_52_CONTEXT:
        own = scheduled(parts.layers, period=4, leading=3)
    if not own[0]:
        parts.settings.malformed(TYPES, "a list in which the first layer has an indexer", own)
    return [next(owner for owner in range(layer, -1, -1) if own[owner]) for layer in range(parts.layers)]


def _glm_chooser(parts: Parts, owners: list[int], layer: int, rope: Rope) -> Chooser | None:
    if layer < parts.blocks - parts.settings.integer("nextn_predict_layers", 0, low=0):
        return indexer(parts, layer, rope) if owners[layer] == layer else inherited(owners[layer])
    # An MTP block cannot see the trunk's choices, so one without an indexer reads every row.
    return indexer(parts, layer, rope) if f"blk.{layer}.indexer.proj.weight" in parts.weights else None


def _glm_layers(parts: Parts) -> Callable[[int], Layer]:
    return latent_layers(parts, partial(_glm_chooser, parts, _owners(parts)))


def build_glm(parts: Parts) -> Network:
    # Some files give every layer an indexer's tensors.
    idle = [f"blk.{layer}.indexer." for layer, owner in enumerate(_owners(parts)) if owner != layer]
    return replace(stacked(parts, _glm_layers(parts)), idle=idle)


def translate_v32(draft: Draft) -> None:
    config = draft.config
    config.expect("rope_interleave", True)
    translate_v3(draft)
    translate_indexer(draft)
    if "mlp_layer_types" in config:
        kinds = config.items("mlp_layer_types", str, count=draft.settings["block_count"])
        draft.settings["leading_dense_block_count"] = [*kinds, "sparse"].index("sparse")


def translate_glm(draft: Draft) -> None:
    draft.config.expect("indexer_rope_interleave", True)
    translate_v32(draft)
    translate_sharing(draft)


DEEPSEEK32 = Family(
    "deepseek32",
    lambda parts: stacked(parts, _deepseek_layers(parts)),
    (replace(V3, model_type="deepseek_v32", names=_NAMES, translate=translate_v32, defaults=_V32),),
    mtp=Mtp(_deepseek_layers),
    notes="DeepSeek V3.2, with [sparse attention](sparse-attention.md)",
)
GLM_DSA = Family(
    "glm-dsa",
    build_glm,
    (replace(V3, model_type="glm_moe_dsa", names=_NAMES, translate=translate_glm, defaults=_GLM),),
    mtp=Mtp(_glm_layers),
    notes="GLM-5 to 5.2, with [sparse attention](sparse-attention.md)",
)
