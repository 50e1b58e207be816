"""Grok 1, under the names of its port to transformers, and Grok 2."""

from tests.recipes import DECODER

_SHARED = DECODER | {
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "rope_theta": 500.0,
    "embedding_multiplier_scale": 2.5,
    "output_multiplier_scale": 0.6,
}
# llama.cpp makes the experts' weights add up to 1, which the next norm undoes only if its epsilon is small.
_FIRST = {"intermediate_size": 64, "attn_output_multiplier": 0.3, "tie_word_embeddings": True, "rms_norm_eps": 1e-5}
_SECOND = {
    "moe_intermediate_size": 64,
    "residual_moe": True,
    "tie_word_embeddings": False,
    "attn_logit_softcapping": 2.0,
    "router_logit_softcapping": 1.5,
    "final_logit_softcapping": 3.0,
    "attn_temperature_len": 6,
    "sliding_window_size": -1,
    "rope_type": "original",
    "scaling_factor": 4.0,
    "original_max_position_embeddings": 128,
}
DECODERS = {"grok-2": ("tests.references.grok:Grok1ForCausalLM", _SHARED | _SECOND)}
VARIANTS = {"grok-1": ("tests.references.grok:GrokForCausalLM", _SHARED | _FIRST)}
DIFFERENT_THERE = ("grok-2",)
SEEDS = {"grok-1": 1}
