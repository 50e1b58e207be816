"""Ling 3, GLM-5.3-Flash and Qwen4-Exp: KDA, several streams, pooled indexers and n-gram embeddings."""

import sys
from unittest.mock import patch

from tests.recipes import DECODER, FIRST_MARKER, rope
from tests.recipes.grids import QWEN35 as _VISION
from tests.recipes.grids import seeing
from tests.recipes.hybrid import DELTA, QWEN_EXPERTS, remember_long
from tests.recipes.latent import LATENT


def _remember_long(model):
    """A bounded gate takes its pace from its bias, and not from its rate."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.sub_(1)
        elif name.endswith("dt_bias"):
            weight.sub_(weight.new_tensor(range(len(weight))) % 9)


def _masked_logits(model, ids, first, end):
    """The indexer's choices are the only mask. Each row of the span chooses by its own scores, from the span's end."""
    import torch

    module = sys.modules[type(model).__module__]
    select = module.select_compression_indices

    def ahead(scores, *arguments, **options):
        chosen = select(scores, *arguments, **options)
        for row in range(first, end):
            chosen[:, row] = select(scores[:, [row]].expand_as(scores), *arguments, **options)[:, end - 1]
        return chosen

    with patch.object(module, "select_compression_indices", ahead):
        return model(torch.tensor([ids])).logits[0]


_LING = (
    rope()
    | LATENT
    | {
        "layer_types": DELTA["layer_types"],
        "num_experts": 8,
        "head_dim": 32,
        "pad_token_id": None,
        "kda_lower_bound": -4.0,
        "expert_swiglu_limit_list": [0, 0.8, 0],
        "share_expert_swiglu_limit_list": [0, 0.5, 1.1],
    }
)
# Eight groups of four rows are chosen, which a drafting test's rows all fit in, and a conformance test's do not.
_GLM = (
    DECODER
    | LATENT
    | {
        "layer_types": ["linear_attention", "indexed_attention", "indexed_attention"],
        "indexer_types": ["full", "full", "shared"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "q_lora_rank": 64,
        "qk_rope_head_dim": 0,
        "rms_norm_eps": 0.01,
        "pad_token_id": None,
        "linear_attn_config": {"head_dim": 32, "num_heads": 4, "gate_lower_bound": -4.0},
        "index_n_heads": 16,
        "index_head_dim": 32,
        "index_topk": 32,
        "index_kpool": 4,
        "swiglu_limit": 0.8,
        "hc_sinkhorn_iters": 3,
    }
)
_UNUSED_ENCODER = {"depth": 1, "hidden_size": 16, "num_heads": 1, "patch_size": 2} | dict.fromkeys(
    ("intermediate_size", "out_hidden_size", "projection_intermediate_size"), 16
)
_QWEN = (
    rope(mrope_section=[6, 5, 5], partial_rotary_factor=0.5)
    | DELTA
    | QWEN_EXPERTS
    | {
        "hc_lowrank": 32,
        "ple_layer_ids": [3],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 100,
        "split_ngram_parts": 2,
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 64,
        "indexer_budget": 32,
        "indexer_compress_ratio": 4,
    }
)

DECODERS = {
    "bailingmoe3": ("BailingHybridForCausalLM", _LING, _remember_long),
    "glm5-next": (
        "Glm5NextForConditionalGeneration",
        {"text_config": _GLM, "vision_config": _UNUSED_ENCODER},
        _remember_long,
    ),
    "qwen4exp": (
        "Qwen4ExpForConditionalGeneration",
        {
            "text_config": _QWEN | {"output_gate_type": "sigmoid"},
            "vision_config": _VISION,
            "image_token_id": FIRST_MARKER,
        },
        remember_long,
    ),
    "qwen4exp-text": ("Qwen4ExpForCausalLM", _QWEN, remember_long),
}
VISION = {"qwen4exp": seeing(DECODERS["qwen4exp"], "Qwen3VL", 16)}
# llama.cpp always gates DeltaNet's results with a sigmoid.
DIFFERENT_THERE = {"qwen4exp-text"}
SEEDS = {"qwen4exp": 1}
HIDDEN_BEFORE_NORM = {"qwen4exp", "qwen4exp-text"}
MASKED = dict.fromkeys(("glm5-next", "qwen4exp", "qwen4exp-text"), _masked_logits)
STAND_INS = {"qwen4exp": FIRST_MARKER, "qwen4exp-text": DECODER["eos_token_id"]}
