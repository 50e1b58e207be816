"""Cohere's mixtures of experts. Attention and the FFN work side by side, and few layers without a window rotate."""

from collections.abc import Callable
from functools import partial
from types import MappingProxyType

from plait.models.blocks.attention import attention, windows
from plait.models.blocks.decoder import parallel
from plait.models.blocks.moe import mixture
from plait.models.blocks.norm import layer_norm, rms_norm
from plait.models.blocks.rope import rope
from plait.models.family import Block, Family, Layer, Mtp, Network, Parts
from plait.models.hf.experts import expert_names, translate_experts
from plait.models.hf.further import MTP_ALIASES, numbered_on
from plait.models.hf.shared import DECODER_NAMES, layer_kinds, translate_decoder, translate_windows
from plait.models.hf.source import Draft, Source

_RMS_EPS = "attention.layer_norm_rms_epsilon"
# llama.cpp has no keys for these. It always takes the mean of shared and routed experts, and rotates in dense layers.
_SUMMED, _DENSE_ROPE = "plait.sum_shared_experts", "plait.dense_layers_rotate"
_DEFAULTS = MappingProxyType(
    {"rope_theta": 10_000, "head_dim": 128, "sliding_window": 4096, "tie_word_embeddings": True}
)


def _norm(parts: Parts, name: str) -> Block:
    return rms_norm(parts, name) if parts.settings.number(_RMS_EPS, 0) else layer_norm(parts, name)


def _layers(parts: Parts, *, further: bool = False) -> Callable[[int], Layer]:
    settings, rotation, spans = parts.settings, rope(parts, adjacent=True), windows(parts, period=4, full_first=True)
    summed, dense_rope = settings.flag(_SUMMED, False), settings.flag(_DENSE_ROPE, True)

    def layer(i: int) -> Layer:
        rotates = further or spans[i] or (dense_rope and f"blk.{i}.ffn_up.weight" in parts.weights)
        mix = attention(parts, i, rope=rotation if rotates else None, window=spans[i])
        feed = mixture(parts, i, score="sigmoid", normalize=False)
        share = 1 if summed or f"blk.{i}.ffn_up_shexp.weight" not in parts.weights else 0.5
        return parallel(_norm(parts, f"blk.{i}.attn_norm"), mix, lambda x: feed(x) * share)

    return layer


def build(parts: Parts) -> Network:
    layers, scale = list(map(_layers(parts), range(parts.layers))), parts.settings.number("logit_scale", 1) or 1
    return Network(layers, output_norm=_norm(parts, "output_norm"), logit_scale=scale)


def _translate_layers(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    layers, first = range(settings["block_count"]), config.integer("first_k_dense_replace", 0, low=0)
    before, after = (
        config.integer("prefix_dense_sliding_window_pattern", 1),
        config.integer("sliding_window_pattern", 4),
    )
    sliding = [((i + 1) % before if i < first else (i - first + 1) % after) > 0 for i in layers]
    settings["attention.sliding_window"] = 0
    translate_windows(draft, config.integer("sliding_window", 0, low=0), sliding)
    dense = layer_kinds(draft, {"dense": True, "sparse": False}, [i < first for i in layers], "mlp_layer_types")
    settings["leading_dense_block_count"] = [*dense, False].index(False)
    if before != 1:
        settings[_DENSE_ROPE] = False


def translate(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    config.expect("use_parallel_block", True)
    config.expect("rotary_pct", 1)
    # The published checkpoints hold biases of zero, which llama.cpp has no place for.
    for name, tensor in list(draft.tensors.items()):
        if name.endswith(".bias") and not tensor.floats().any():
            del draft.tensors[name]
    translate_decoder(draft)
    translate_experts(draft)
    _translate_layers(draft)
    if "rms_norm_eps" not in config:
        del settings[_RMS_EPS]
        settings["attention.layer_norm_epsilon"] = config.number("layer_norm_eps", 1e-5)
    inner = settings["expert_feed_forward_length"] = settings["feed_forward_length"]
    settings["feed_forward_length"] = config.integer("prefix_dense_intermediate_size", inner)
    settings["expert_shared_count"] = config.integer("num_shared_experts", 0, low=0)
    settings["expert_gating_func"] = score = config.choice(
        "expert_selection_fn", {"softmax": 1, "sigmoid": 2}, "softmax"
    )
    # The softmax is taken over the chosen experts alone.
    settings["expert_weights_norm"] = config.flag("norm_topk_prob", True) or score == 1
    if config.choice("shared_expert_combination_strategy", {"average": False, "sum": True}, "average"):
        settings[_SUMMED] = True
    settings["logit_scale"] = config.positive("logit_scale", 0.0625)


_NAMES = MappingProxyType({**DECODER_NAMES, **expert_names()})
COHERE2_MOE = Family(
    "cohere2moe",
    build,
    (Source("cohere2_moe", _NAMES, translate, _DEFAULTS, aliases=MTP_ALIASES, further=numbered_on),),
    mtp=Mtp(partial(_layers, further=True), norm=_norm),
    notes="Cohere's [North](other-families.md)",
)
