"""Gemma 3n's checkpoints."""

import math
from dataclasses import replace

import numpy as np

from plait.formats.settings import Settings
from plait.models.hf.gemma import (
    far_rope_parameters,
    gemma_source,
    per_layer_names,
    translate_gemma,
    translate_local_rope,
)
from plait.models.hf.rope import translate_rope
from plait.models.hf.source import Draft
from plait.models.rows import concatenated, cut
from plait.quant.tensor import Tensor

CUTOFFS, SHARED = "activation_sparsity_scale", "attention.shared_kv_layers"
# What a layer that shares keys and values has no use for.
UNREAD = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")

_IN_A_LAYER = {
    "altup.correct_output_scale": "altup_correct_scale.weight",
    "altup.correction_coefs": "altup_correct_coef",
    "altup.prediction_coefs": "altup_predict_coef",
    "altup.modality_router": "altup_router",
    "altup.router_norm": "altup_router_norm",
    "laurel.linear_left": "laurel_l",
    "laurel.linear_right": "laurel_r",
    "laurel.post_laurel_norm": "laurel_post_norm",
}
_NAMES = {
    **per_layer_names(_IN_A_LAYER),
    "altup_projections.{}": "altup_proj",
    "altup_unembed_projections.{}": "altup_unembd_proj",
}


def _cutoffs(config: Settings, layers: int) -> list[float]:
    """How many deviations above the mean of a normal distribution each layer's share of gates ends."""
    from statistics import NormalDist

    key = "activation_sparsity_pattern"
    usual: list[object] = [0.95 if layer < 10 < layers else 0 for layer in range(layers)]
    shares = [Settings({key: x}, config.label).number(key) for x in config.items(key, object, usual, count=layers)]
    if max(shares) >= 1:
        config.malformed(key, "below 1 for each layer", shares)
    return [NormalDist().inv_cdf(share) if share else -math.inf for share in shares]


def _extend_table(draft: Draft) -> None:
    """The tokens for pictures and sound have no per-layer embeddings, and take those of token 0."""
    name = "per_layer_token_embd.weight"
    table, tokens = draft.tensors.get(name), draft.tensors.get("token_embd.weight")
    if table and tokens and len(table.shape) == 2 and 0 < table.rows < tokens.rows:
        draft.tensors[name] = concatenated(name, [table, *[cut(table, 0, 1)] * (tokens.rows - table.rows)])


def _zeros(like: Tensor) -> Tensor:
    return replace(like, read=lambda start, stop: np.zeros((stop - start, like.row_bytes), np.uint8))


def translate(draft: Draft) -> None:
    config, settings, tensors = draft.config, draft.settings, draft.tensors
    # Each layer may have an FFN of its own width.
    listed = isinstance(config.get("intermediate_size"), list)
    translate_gemma(draft, period=5, inner=1 if listed else None)
    layers = settings["block_count"]
    if listed:
        settings["feed_forward_length"] = config.items("intermediate_size", int, count=layers)
    translate_rope(draft, far_rope_parameters(config))
    translate_local_rope(draft)
    config.expect("altup_active_idx", 0)
    settings.update(
        {
            "altup.active_idx": 0,
            "altup.num_inputs": config.integer("altup_num_inputs", 4),
            "embedding_length_per_layer_input": config.integer("hidden_size_per_layer_input", 256),
            SHARED: config.integer("num_kv_shared_layers", 15, low=0, high=layers - 1),
            CUTOFFS: _cutoffs(config, layers),
        }
    )
    _extend_table(draft)
    if not config.flag("altup_correct_scale", True):
        for name in [name for name in tensors if name.endswith("altup_correct_scale.weight")]:
            tensors[name] = Tensor.of(name, np.ones(tensors[name].width))
    # Newer checkpoints leave these out. llama.cpp wants them, and reads only their shapes.
    for layer in range(layers - settings[SHARED], layers):
        for part in UNREAD:
            if (name := f"blk.{layer}.{part}") not in tensors and (like := tensors.get(f"blk.0.{part}")):
                draft.add(name, _zeros(like))


_TEXT = gemma_source(
    "gemma3n_text",
    translate,
    _NAMES,
    hidden_size=2048,
    intermediate_size=16_384,
    num_hidden_layers=35,
    num_key_value_heads=2,
    max_position_embeddings=32_768,
    sliding_window=512,
    final_logit_softcapping=30,
    rope_theta=1e6,
)
SOURCES = (_TEXT, replace(_TEXT, model_type="gemma3n"))
