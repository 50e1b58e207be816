"""Gemma 2, with soft caps; Gemma 3, with QK-norm in their place; and EmbeddingGemma, a Gemma 3 that sees both ways."""

from dataclasses import replace

from plait.formats.settings import Settings
from plait.models import keys
from plait.models.blocks.attention import attention, windows
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.gemma import ACTIVATION, gemma_layer, gemma_network
from plait.models.blocks.linear import projection
from plait.models.blocks.norm import rms_norm
from plait.models.blocks.rope import local_rope, rope
from plait.models.family import Block, Family, Layer, Network, Parts
from plait.models.hf.gemma import far_rope_parameters, gemma_source, translate_gemma, translate_local_rope
from plait.models.hf.norms import add_one
from plait.models.hf.rope import translate_rope
from plait.models.hf.source import Draft


def _layer(parts: Parts, layer: int, mix: Block) -> Layer:
    return gemma_layer(parts, layer, mix, feed_forward(parts, layer, ACTIVATION))


def _scale(parts: Parts, layers_of_27b: int) -> float | None:
    """The 27B models scale their scores in a way of their own. llama.cpp's files tell only by their depth."""
    return (parts.width // parts.heads) ** -0.5 if parts.layers == layers_of_27b else None


def build_gemma2(parts: Parts) -> Network:
    turn, scale, cap = rope(parts), _scale(parts, 46), parts.settings.number("attn_logit_softcapping", 50)
    layers = [
        _layer(parts, i, attention(parts, i, rope=turn, window=window, scale=scale, soft_cap=cap))
        for i, window in enumerate(windows(parts, period=2, size=4096))
    ]
    return gemma_network(parts, layers, logit_cap=30)


def build_gemma3(parts: Parts) -> Network:
    far, near, scale = rope(parts), local_rope(parts, parts.key_width), _scale(parts, 62)
    layers = [
        _layer(parts, i, attention(parts, i, rope=near if window else far, window=window, scale=scale, qk_norm=True))
        for i, window in enumerate(windows(parts, period=6))
    ]
    return gemma_network(parts, layers)


def build_embedding(parts: Parts) -> Network:
    network, weights = build_gemma3(parts), parts.weights
    if "dense_2.weight" not in weights:
        return network
    # sentence-transformers applies these after pooling. They are linear, so applying them to each row is the same.
    norm, out = rms_norm(parts, "output_norm"), projection(weights, "dense_2", parts.width, None)
    back = projection(weights, "dense_3", out.weight.rows, parts.width)
    for name, weight in (("dense_2", out.weight), ("dense_3", back.weight)):
        parts.settings.expect(f"{name}_feat_in", weight.width)
        parts.settings.expect(f"{name}_feat_out", weight.rows)
    return replace(network, output_norm=lambda x: back(out(norm(x))))


def _translate(draft: Draft, period: int) -> None:
    translate_gemma(draft, period)
    add_one(draft)
    draft.settings["attention.scale"] = draft.config.positive("query_pre_attn_scalar", 256) ** -0.5


def translate_gemma2(draft: Draft) -> None:
    draft.config.expect("use_bidirectional_attention", False)
    _translate(draft, period=2)
    translate_rope(draft)
    draft.settings["attn_logit_softcapping"] = draft.config.number("attn_logit_softcapping", 0)


def _embeds(config: Settings) -> bool:
    return config.flag("use_bidirectional_attention", False)


def translate_gemma3(draft: Draft) -> None:
    config = draft.config
    config.expect("attn_logit_softcapping", 0)
    _translate(draft, config.integer("sliding_window_pattern", 6))
    translate_rope(draft, far_rope_parameters(config))
    translate_local_rope(draft)
    if _embeds(config):
        draft.settings.update({"attention.causal": False, "pooling_type": keys.POOLINGS.index("mean")})


_GEMMA2 = {
    "rope_theta": 10_000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
}
_TEXT = gemma_source("gemma3_text", translate_gemma3, rope_theta=1e6)
GEMMA2 = Family("gemma2", build_gemma2, (gemma_source("gemma2", translate_gemma2, **_GEMMA2),))
GEMMA3 = Family(
    "gemma3",
    build_gemma3,
    (replace(_TEXT, applies=lambda config: not _embeds(config)), replace(_TEXT, model_type="gemma3")),
    notes="With [vision](images.md#gemma-3)",
)
GEMMA_EMBEDDING = Family(
    "gemma-embedding",
    build_embedding,
    (replace(_TEXT, applies=_embeds, dense_modules=True),),
    causal=False,
    notes="With sentence-transformers' Dense modules",
)
