"""Models with recurrent layers."""

from tests.recipes import DECODER, rope
from tests.recipes.grids import QWEN35 as _VISION
from tests.recipes.grids import seeing


def remember_long(model):
    """Spread the heads from forgetting within a row or two to remembering the whole prompt."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.sub_(weight.new_tensor(range(len(weight))) * 6 / len(weight))


DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    # llama.cpp normalises queries and keys with this, and transformers always with 1e-6.
    "rms_norm_eps": 1e-6,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 96}
_QWEN35 = rope(mrope_section=[3, 3, 2], partial_rotary_factor=0.25) | DELTA
_MAMBA = DECODER | {
    "head_dim": 32,
    "layer_norm_epsilon": 0.01,
    "mamba_num_heads": 4,
    "mamba_head_dim": 48,
    "n_groups": 2,
    "ssm_state_size": 32,
    "chunk_size": 16,
}
_NEMOTRON_EXPERTS = _EXPERTS | {
    "n_routed_experts": 4,
    "moe_shared_expert_intermediate_size": 96,
    "moe_latent_size": 64,
    "routed_scaling_factor": 2.5,
}

DECODERS = {
    name: (kind, config, remember_long)
    for name, (kind, config) in {
        "qwen3next": ("Qwen3NextForCausalLM", rope(partial_rotary_factor=0.25) | DELTA | QWEN_EXPERTS),
        "qwen35": ("Qwen3_5ForConditionalGeneration", {"text_config": _QWEN35, "vision_config": _VISION}),
        "qwen35-text": ("Qwen3_5ForCausalLM", _QWEN35 | {"linear_num_key_heads": 6, "tie_word_embeddings": True}),
        "qwen35moe": (
            "Qwen3_5MoeForConditionalGeneration",
            {"text_config": _QWEN35 | QWEN_EXPERTS, "vision_config": _VISION},
        ),
        "qwen35moe-text": ("Qwen3_5MoeForCausalLM", _QWEN35 | QWEN_EXPERTS),
        "nemotron-h": ("NemotronHForCausalLM", _MAMBA | {"hybrid_override_pattern": "M-*", "mlp_bias": True}),
        "nemotron-h-moe": ("NemotronHForCausalLM", _MAMBA | _NEMOTRON_EXPERTS | {"hybrid_override_pattern": "*ME"}),
    }.items()
}
VISION = {name: seeing(DECODERS[name], "Qwen3VL", 16) for name in ("qwen35", "qwen35moe")}
