"""DeepSeek V4, with one layer of each kind of attention."""

from tests.recipes import DECODER


def _note_media(mixture, args, kwargs):
    mixture.gate.media = kwargs["input_ids"].reshape(-1, 1) == 0


def _route_media(gate, args, routed):
    logits, weights, experts = routed
    scores = gate.score_fn(logits)
    chosen = (scores + gate.bias_vl).topk(gate.top_k).indices
    best = scores.gather(1, chosen)
    shares = gate.routed_scaling_factor * best / best.sum(1, keepdim=True)
    return logits, shares.where(gate.media, weights), chosen.where(gate.media, experts)


def adjust(model):
    """Fills the tables of experts, and adds the routing of media that transformers lacks. Token 0 stands for media."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for mixture in (layer.mlp for layer in model.model.layers):
        gate = mixture.gate
        if mixture.is_hash:
            gate.tid2eid.random_(gate.num_experts, generator=generator)
        gate.register_buffer("bias_vl", 0.3 * torch.randn(gate.num_experts, generator=generator))
        mixture.register_forward_pre_hook(_note_media, with_kwargs=True)
        gate.register_forward_hook(_route_media)


def masked_logits(model, ids, first, end):
    """The window hides no row of the span from the others. Groups stay causal, and their mask counts the rows."""
    import torch

    rows = torch.arange(len(ids))
    behind, inside = rows[:, None] - rows, (rows >= first) & (rows < end)
    seen = (behind >= 0) & (behind < model.config.sliding_window) | (inside[:, None] & inside)
    masks = {
        "sliding_attention": torch.where(seen, 0, -1e30)[None, None],
        "compression": torch.arange(len(ids) + 1)[None],
    }
    return model(torch.tensor([ids]), attention_mask=masks).logits[0]


# As the publisher's config.json spells them.
SETTINGS = {key: value for key, value in DECODER.items() if key != "intermediate_size"} | {
    "num_key_value_heads": 1,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 64,
    "sliding_window": 24,
    "compress_ratios": [0, 4, 128],
    "index_n_heads": 8,
    # llama.cpp needs a multiple of 64, and crashes if it is `head_dim`.
    "index_head_dim": 128,
    "index_topk": 10,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "num_hash_layers": 2,
    "swiglu_limit": 1.5,
    "hc_eps": 0.01,
    "hc_sinkhorn_iters": 3,
    "rope_theta": 500.0,
    "compress_rope_theta": 2000.0,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
}
DECODERS = {"deepseek-v4": ("DeepseekV4ForCausalLM", SETTINGS, adjust)}
HIDDEN_BEFORE_NORM = ("deepseek-v4",)
MASKED = {"deepseek-v4": masked_logits}
