"""Models with latent attention."""

from tests.recipes import rope

LATENT = {
    "num_key_value_heads": 4,
    # llama.cpp gives the latents' norms this epsilon too, where transformers always takes 1e-6.
    "rms_norm_eps": 1e-6,
    "kv_lora_rank": 96,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.8,
}


def yarn(**more):
    return rope("yarn", factor=4.0, original_max_position_embeddings=128, **more)


DECODERS = {
    # As V2-Lite is: no latent for the queries, and groups that play no part.
    "deepseek-v2": (
        "DeepseekV2ForCausalLM",
        yarn(mscale=0.707, mscale_all_dim=0.707) | LATENT | {"q_lora_rank": None},
    ),
    "deepseek-v3": ("DeepseekV3ForCausalLM", yarn(mscale=1.0, mscale_all_dim=1.0) | LATENT | {"q_lora_rank": 64}),
}
