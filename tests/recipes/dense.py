"""The other dense decoders, and the mixtures of experts that share their attention."""

from tests.recipes import LAYERS, VOCAB, WIDTH, rope

_NO_PAD = {"pad_token_id": None}
GRANITE = rope() | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3}
_LONG_ROPE = rope(
    "longrope",
    short_factor=[1 + i / 10 for i in range(12)],
    long_factor=[2 + i * 1.5 for i in range(12)],
    partial_rotary_factor=0.75,
)
# The tests' contexts are no larger than the original length.
_LENGTHS = {"original_max_position_embeddings": 1024, "max_position_embeddings": 4096}
_GPT2 = {"vocab_size": VOCAB, "n_embd": WIDTH, "n_layer": LAYERS, "n_head": 4, "n_positions": 512}
_GLM4_MOE = {
    "head_dim": 32,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "moe_intermediate_size": 64,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.8,
}
_QWEN3_MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "norm_topk_prob": True}

DECODERS = {
    # llama.cpp expects certain tokens of any model whose name has "phi3" in it.
    "phi": ("Phi3ForCausalLM", _LONG_ROPE | _NO_PAD | _LENGTHS),
    "smollm3": ("SmolLM3ForCausalLM", rope() | _NO_PAD | {"num_hidden_layers": 4}),
    "granite": ("GraniteForCausalLM", GRANITE),
    "glm4": ("Glm4ForCausalLM", rope() | _NO_PAD | {"head_dim": 32}),
    "gpt2": ("GPT2LMHeadModel", _GPT2 | {"layer_norm_epsilon": 0.01, "bos_token_id": 2, "eos_token_id": 2}),
    "granitemoe": ("GraniteMoeForCausalLM", GRANITE | _EXPERTS),
    "mixtral": ("MixtralForCausalLM", rope() | _EXPERTS),
    "qwen3moe": ("Qwen3MoeForCausalLM", rope() | _QWEN3_MOE),
    "glm4moe": ("Glm4MoeForCausalLM", rope() | _GLM4_MOE),
}
# Seed 0 has a near tie in a router; see test_experts.py.
SEEDS = {"glm4moe": 1}
