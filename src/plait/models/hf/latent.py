"""The names and settings of latent attention."""

from dataclasses import replace
from types import MappingProxyType

import numpy as np

from plait.formats.settings import Settings
from plait.models.blocks.latent import LATENT_EPS, Widths, split_heads
from plait.models.family import MAX_HEAD_WIDTH
from plait.models.hf.shared import translate_decoder
from plait.models.hf.source import Draft
from plait.models.rows import reorder

_MODULES = (
    ("q_a_proj", "q_a"),
    ("q_a_layernorm", "q_a_norm"),
    ("q_b_proj", "q_b"),
    ("kv_a_proj_with_mqa", "kv_a_mqa"),
    ("kv_a_layernorm", "kv_a_norm"),
    ("kv_b_proj", "kv_b"),
)
LATENT_NAMES = MappingProxyType(
    {f"layers.{{}}.self_attn.{theirs}": f"blk.{{}}.attn_{ours}" for theirs, ours in _MODULES}
)
# transformers' epsilon for the latents' norms, whatever the config says of the others.
_EPS = 1e-6


def interleave(draft: Draft) -> None:
    """Make neighbours of the outputs that the checkpoint rotates half against half."""
    settings = draft.settings
    latent = settings["attention.kv_lora_rank"]
    rotated = settings["attention.key_length"] - latent
    pairs = np.arange(rotated).reshape(2, -1).T.ravel()
    for name, tensor in draft.tensors.items():
        part = name.split(".")[-2]
        before = latent if part == "attn_kv_a_mqa" else settings["attention.key_length_mla"] - rotated
        # A shape that does not fit is refused when the model is built.
        if part in ("attn_q", "attn_q_b", "attn_kv_a_mqa") and tensor.shape[0] % (before + rotated) == 0:
            order = np.arange(tensor.shape[0]).reshape(-1, before + rotated)
            order[:, before:] = order[:, before + pairs]
            draft.tensors[name] = reorder(tensor, order.ravel())


def translate_latent_decoder(draft: Draft, *, rotates: bool = True) -> None:
    config, settings = draft.config, draft.settings
    keys = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    widths = Widths(*(config.integer(key, low=int(rotates or "_rope" not in key), high=MAX_HEAD_WIDTH) for key in keys))
    if widths.rotated % 2:
        config.malformed("qk_rope_head_dim", "even", widths.rotated)
    # To RoPE, a head is its rotated part.
    translate_decoder(replace(draft, config=Settings({**config.values, "head_dim": widths.rotated or 1}, config.label)))
    settings["rope.dimension_count"] = widths.rotated
    heads = settings["attention.head_count"]
    config.expect("num_key_value_heads", heads)
    settings.update(
        {
            "attention.head_count_kv": 1,
            # llama.cpp needs this key even if there is no such latent.
            "attention.q_lora_rank": config.integer("q_lora_rank", 0, low=0),
            "attention.kv_lora_rank": widths.latent,
            "attention.key_length": widths.latent + widths.rotated,
            "attention.value_length": widths.latent,
            "attention.key_length_mla": widths.plain + widths.rotated,
            "attention.value_length_mla": widths.value,
        }
    )
    if settings["attention.layer_norm_rms_epsilon"] != _EPS:
        settings[LATENT_EPS] = _EPS
    for name in [name for name in draft.tensors if name.endswith(".attn_kv_b.weight")]:
        for part, stack in zip(("k_b", "v_b"), split_heads(draft.tensors.pop(name), heads, widths), strict=True):
            draft.add(name.replace("kv_b", part), stack)
