"""Grok 1 and 2: experts, a norm on both sides of each block, and soft caps. Grok 2 adds a dense FFN."""

from dataclasses import replace
from types import MappingProxyType

from plait.graph.ops import Node
from plait.models.blocks.attention import attention
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.moe import experts, router
from plait.models.blocks.norm import rms_norm, sandwich
from plait.models.blocks.rope import rope
from plait.models.family import Block, Family, Layer, Network, Parts
from plait.models.hf.experts import translate_experts
from plait.models.hf.rope import translate_rope
from plait.models.hf.shared import DECODER_NAMES, translate_head, translate_sizes
from plait.models.hf.source import Draft, Source
from plait.models.trunk import capped

_ACTIVATION = "gelu_pytorch_tanh"
# Grok 1's. Its first GGUF files have neither.
_INPUT_SCALE, _LOGIT_SCALE = 6144**0.5, 3**-0.5


def _feed(parts: Parts, layer: int) -> Block:
    choose, routed = router(parts, layer, normalize=False), experts(parts, layer, _ACTIVATION)
    cap = parts.settings.number("router_logit_softcapping", 0)

    def mixture(x: Node) -> Node:
        route = choose(x)
        return routed(x, replace(route, logits=capped(route.logits, cap)))

    if f"blk.{layer}.ffn_up.weight" not in parts.weights:
        return mixture
    dense = feed_forward(parts, layer, _ACTIVATION)
    return lambda x: (dense(x) + mixture(x)) * 0.5**0.5


def build(parts: Parts) -> Network:
    settings, turn = parts.settings, rope(parts)
    scale = settings.positive("attention.output_scale", parts.key_width**-0.5)
    cap = settings.positive("attn_logit_softcapping", 30)
    length = (
        settings.integer("attention.temperature_length", low=2) if "attention.temperature_length" in settings else 0
    )

    def layer(i: int) -> Layer:
        last = "layer_output" if f"blk.{i}.layer_output_norm.weight" in parts.weights else "post_ffw"
        norms = [rms_norm(parts, f"blk.{i}.{name}_norm") for name in ("attn", "attn_output", "ffn", last)]
        mix = attention(parts, i, rope=turn, scale=scale, soft_cap=cap, sharpen_after=length)
        return Layer(sandwich(norms[0], mix, norms[1]), sandwich(norms[2], _feed(parts, i), norms[3]))

    return Network(
        [layer(i) for i in range(parts.layers)],
        input_scale=settings.positive("embedding_scale", _INPUT_SCALE),
        output_norm=rms_norm(parts, "output_norm"),
        logit_scale=settings.positive("logit_scale", _LOGIT_SCALE),
        logit_cap=settings.number("final_logit_softcapping", 0),
    )


def _translate(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    # "original" leaves the frequencies as they are, whatever the scaling factor says.
    config.expect("rope_type", "original")
    config.expect("rope_rotate_half_dims", False)
    config.expect("attn_logit_softcapping_method", "tanh")
    config.expect("sliding_window_size", -1)
    config.expect("residual_moe", "blk.0.ffn_up.weight" in draft.tensors)
    translate_sizes(draft)
    translate_rope(draft)
    translate_head(draft)
    translate_experts(draft)
    settings |= {
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-5),
        "attention.output_scale": config.positive("attn_output_multiplier", settings["attention.key_length"] ** -0.5),
        "attn_logit_softcapping": config.positive("attn_logit_softcapping", 30),
        "router_logit_softcapping": config.number("router_logit_softcapping", 0),
        "final_logit_softcapping": config.number("final_logit_softcapping", 0),
        "embedding_scale": config.positive("embedding_multiplier_scale", _INPUT_SCALE),
        "logit_scale": config.positive("output_multiplier_scale", _LOGIT_SCALE),
    }
    if (length := config.integer("attn_temperature_len", -1, low=-1)) > 0:
        settings["attention.temperature_length"] = length


# A layer's tensors in GGUF -> their names in Grok 1's port to transformers, and in Grok 2.
_LAYER = {
    "attn_norm": ("rms_norm", "pre_attn_norm"),
    "attn_output_norm": ("rms_norm_1", "post_attn_norm"),
    "ffn_norm": ("rms_norm_2", "pre_moe_norm"),
    "layer_output_norm": ("rms_norm_3", "post_moe_norm"),
    "attn_q": ("multi_head_attention.query", "self_attn.q_proj"),
    "attn_k": ("multi_head_attention.key", "self_attn.k_proj"),
    "attn_v": ("multi_head_attention.value", "self_attn.v_proj"),
    "attn_output": ("multi_head_attention.linear", "self_attn.o_proj"),
    "ffn_gate_inp": ("router", "block_sparse_moe.gate"),
    "ffn_gate_exps": ("moe.{}.linear", "block_sparse_moe.experts.{}.w1"),
    "ffn_down_exps": ("moe.{}.linear_1", "block_sparse_moe.experts.{}.w2"),
    "ffn_up_exps": ("moe.{}.linear_v", "block_sparse_moe.experts.{}.w3"),
}
_FIRST = MappingProxyType(
    {"in_out_embed": "token_embd", "rms_norm": "output_norm", "lm_head": "output"}
    | {f"decoder_layer.{{}}.{first}": f"blk.{{}}.{ours}" for ours, (first, _) in _LAYER.items()}
)
_SECOND = MappingProxyType(
    DECODER_NAMES | {f"layers.{{}}.{second}": f"blk.{{}}.{ours}" for ours, (_, second) in _LAYER.items()}
)
GROK = Family(
    "grok",
    build,
    (
        Source("grok", _FIRST, _translate, {"tie_word_embeddings": True}, prefix=r"transformer\."),
        # xAI gave Grok 2 the `model_type` of an unrelated model.
        Source(
            "git",
            _SECOND,
            _translate,
            {"router_logit_softcapping": 30},
            applies=lambda config: "Grok1ForCausalLM" in config.items("architectures", str, []),
        ),
    ),
    notes="[Grok 1 and 2](grok.md). Checked against a plain reference, as transformers has none",
)
