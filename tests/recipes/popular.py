"""Mistral 3, Llama 4, LFM2, Granite 4, Hy3, Cohere's mixtures, MiMo-V2 and Step 3.5.

Their configs have the keys that the publishers use, many of which transformers spells otherwise when it saves them.
"""

import numpy as np

from tests.recipes import DECODER, SIZES, rope
from tests.recipes.dense import GRANITE
from tests.recipes.hybrid import remember_long

_PLAIN = DECODER | {"head_dim": 32, "rope_theta": 500.0}
_EYES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {"factor": 32.0, "original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}
_MINISTRAL = rope("yarn", **_YARN, llama_4_scaling_beta=0.4) | {"head_dim": 32}
_PIXTRAL = _EYES | {"model_type": "pixtral", "patch_size": 14}
_LLAMA4 = _PLAIN | {
    "rope_scaling": _LLAMA3,
    "intermediate_size": 64,
    "intermediate_size_mlp": 160,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "interleave_moe_layer_step": 2,
}
_CHUNKS = {"attention_chunk_size": 24, "no_rope_layers": [1, 0, 1], "floor_scale": 10, "attn_scale": 0.4}
_LLAMA4_EYES = _EYES | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32)
_LFM2 = SIZES | {"num_key_value_heads": 2, "norm_eps": 0.01, "rope_theta": 500.0}
_LFM2_DENSE = {"full_attn_idxs": [1], "block_ff_dim": 230, "block_multiple_of": 32}
_LFM2_EXPERTS = {
    "layer_types": ["conv", "full_attention", "conv"],
    "num_dense_layers": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "tie_embedding": False,
}
_GRANITE = GRANITE | {
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "intermediate_size": 64,
    "shared_intermediate_size": 96,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 32,
    "mamba_chunk_size": 16,
}
_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_HY = _PLAIN | _EXPERTS | {"num_experts": 4, "num_shared_experts": 2, "first_k_dense_replace": 1}
_COHERE = _PLAIN | {
    "rms_norm_eps": None,
    "layer_norm_eps": 0.01,
    "intermediate_size": 64,
    "prefix_dense_intermediate_size": 160,
    "first_k_dense_replace": 1,
    "sliding_window": 24,
    "sliding_window_pattern": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_shared_experts": 2,
    "expert_selection_fn": "sigmoid",
    "logit_scale": 0.8,
    "tie_word_embeddings": False,
}
_COHERE_OTHERWISE = {"rms_norm_eps": 0.01, "expert_selection_fn": "softmax", "norm_topk_prob": False}
_MIMO = (
    SIZES
    | _EXPERTS
    | {
        "num_key_value_heads": 1,
        "swa_num_key_value_heads": 2,
        "head_dim": 48,
        "v_head_dim": 32,
        "partial_rotary_factor": 0.334,
        "rope_theta": 5_000_000,
        "swa_rope_theta": 10_000,
        "layernorm_epsilon": 1e-5,
        "sliding_window": 23,
        "sliding_window_size": 23,
        "hybrid_layer_pattern": [0, 1, 1],
        "moe_layer_freq": [0, 1, 1],
        "n_routed_experts": 4,
        "n_shared_experts": None,
        "routed_scaling_factor": None,
    }
)
_SLIDING = [False, True, True]
_STEP = SIZES | {
    "head_dim": 32,
    "rms_norm_eps": 0.01,
    "num_attention_groups": 2,
    "attention_other_setting": {"num_attention_heads": 6, "num_attention_groups": 2},
    "sliding_window": 24,
    "layer_types": ["sliding_attention" if slides else "full_attention" for slides in _SLIDING],
    "rope_theta": [90.0 if slides else 500.0 for slides in _SLIDING],
    "partial_rotary_factors": [1.0 if slides else 0.5 for slides in _SLIDING],
    "rope_scaling": _LLAMA3,
    "yarn_only_types": ["full_attention"],
    "moe_layers_enum": "1,2",
    "moe_num_experts": 4,
    "moe_top_k": 2,
    "moe_intermediate_size": 64,
    "share_expert_dim": 96,
    "moe_router_scaling_factor": 1.5,
    "swiglu_limits": [0, 0, 0.5],
    "swiglu_limits_shared": [0.8, 0.6, 0],
}


def _inputs_first(model):
    """These stacks are scaled for the wrong axis."""
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight *= (weight.shape[2] / weight.shape[1]) ** 0.5


def _norms_near_one(model):
    for name, weight in model.get_decoder().named_parameters():
        if name.endswith("norm.weight"):
            weight -= 1


def _chunk_masked(model, ids, first, end):
    import torch

    row, column = np.indices((len(ids), len(ids)))
    seen = (column <= row) | ((row >= first) & (column < end) & (row < end))
    chunk = _CHUNKS["attention_chunk_size"]
    sights = {"full_attention": seen, "chunked_attention": seen & (column >= row // chunk * chunk)}
    masks = {kind: torch.tensor(np.where(x, 0, -1e30), dtype=torch.float32)[None, None] for kind, x in sights.items()}
    return model(torch.tensor([ids]), attention_mask=masks).logits[0]


def _mistral3(text):
    return ("Mistral3ForConditionalGeneration", {"text_config": text, "vision_config": _PIXTRAL})


DECODERS = {
    "mistral3": _mistral3(_MINISTRAL | {"model_type": "ministral3"}),
    "llama4": (
        "Llama4ForConditionalGeneration",
        {"text_config": _LLAMA4 | _CHUNKS, "vision_config": _LLAMA4_EYES},
        _inputs_first,
    ),
    "lfm2": ("Lfm2ForCausalLM", _LFM2 | _LFM2_DENSE),
    "granitehybrid": ("GraniteMoeHybridForCausalLM", _GRANITE, remember_long),
    "hy-v3": ("HYV3ForCausalLM", _HY),
    "cohere2moe": ("Cohere2MoeForCausalLM", _COHERE),
    "mimo2": ("MiMoV2FlashForCausalLM", _MIMO),
    "step35": ("Step3p7ForConditionalGeneration", {"text_config": _STEP, "vision_config": _EYES}, _norms_near_one),
}
VARIANTS = {
    "ministral3": ("Ministral3ForCausalLM", _MINISTRAL),
    "mistral-small": _mistral3(_PLAIN | {"model_type": "mistral", "sliding_window": None}),
    # llama.cpp has Llama 4's chunks, temperature and pattern of layers built in.
    "llama4-text": ("Llama4ForCausalLM", _LLAMA4 | {"num_hidden_layers": 4, "no_rope_layers": []}, _inputs_first),
    "llama4-unnormed": ("Llama4ForCausalLM", _LLAMA4 | {"use_qk_norm": False, "attention_chunk_size": None}),
    "lfm2moe": ("Lfm2MoeForCausalLM", _LFM2 | _LFM2_EXPERTS),
    "lfm2-biases": ("Lfm2ForCausalLM", _LFM2 | _LFM2_DENSE | {"conv_bias": True}),
    "granitehybrid-dense": ("GraniteMoeHybridForCausalLM", _GRANITE | _NO_EXPERTS, remember_long),
    "granitehybrid-no-mamba": (
        "GraniteMoeHybridForCausalLM",
        _GRANITE | _NO_EXPERTS | {"layer_types": ["attention"] * 3},
    ),
    "cohere2moe-rms": ("Cohere2MoeForCausalLM", _COHERE | _COHERE_OTHERWISE | {"num_shared_experts": 0}),
    "cohere2moe-sum": (
        "Cohere2MoeForCausalLM",
        _COHERE
        | {
            "shared_expert_combination_strategy": "sum",
            "prefix_dense_sliding_window_pattern": 2,
            "first_k_dense_replace": 2,
        },
    ),
    "step35-text": ("tests.references.step:Step3p5ForCausalLM", _STEP, _norms_near_one),
}
DIFFERENT_THERE = {"llama4", "llama4-unnormed", "lfm2-biases", "cohere2moe-sum"}
SEEDS = {"hy-v3": 1}
HIDDEN_BEFORE_NORM = {"mimo2", "step35"}
MASKED = {"llama4": _chunk_masked}
