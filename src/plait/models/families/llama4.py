"""Llama 4: three layers in four see only their own chunk of the text, and the fourth has no positions."""

from dataclasses import replace
from types import MappingProxyType

from plait.graph.ops import Temperature
from plait.models.blocks.attention import attention, windows
from plait.models.blocks.decoder import serial, stacked
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.moe import experts, router
from plait.models.blocks.norm import plain_norm
from plait.models.blocks.rope import rope, rotating_layers
from plait.models.family import Block, Family, Layer, Network, Parts
from plait.models.hf.experts import expert_names, translate_experts
from plait.models.hf.rope import translate_rotating
from plait.models.hf.shared import DECODER_NAMES, layer_kinds, translate_decoder
from plait.models.hf.source import Draft, Source
from plait.models.rows import transposed

# llama.cpp has no key for this, and takes the model with 128 experts, Maverick, to be the only one without.
_QK_NORM = "plait.qk_norm"
_CHUNK = 8192
_FFN = "layers.{}.feed_forward"
_NAMES = MappingProxyType(
    {
        **DECODER_NAMES,
        **expert_names(_FFN),
        **{f"{_FFN}.{part}_proj": f"blk.{{}}.ffn_{part}" for part in ("gate", "up", "down")},
        f"{_FFN}.router": "blk.{}.ffn_gate_inp",
    }
)
_DEFAULTS = MappingProxyType(
    {
        "rope_theta": 5e5,
        "rms_norm_eps": 1e-5,
        "head_dim": 128,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
        "attention_chunk_size": _CHUNK,
    }
)


def _feed(parts: Parts, layer: int) -> Block:
    if f"blk.{layer}.ffn_gate_inp.weight" not in parts.weights:
        return feed_forward(parts, layer)
    route, routed = router(parts, layer, score="sigmoid", normalize=False), experts(parts, layer, weigh_input=True)
    shared = feed_forward(parts, layer, suffix="_shexp", inner=parts.per_layer("expert_feed_forward_length")[layer])
    return lambda x: routed(x, route(x)) + shared(x)


def build(parts: Parts) -> Network:
    settings, rotation, chunks = parts.settings, rope(parts, adjacent=True), windows(parts, period=4, size=_CHUNK)
    # Their tensors tell which layers have experts, and a model with none still gives their width.
    settings.integer("interleave_moe_layer_step", 1, low=0)
    parts.per_layer("expert_feed_forward_length", 0)
    rotating = rotating_layers(parts, 4 if any(chunks) else 0)
    norm = plain_norm(parts, parts.key_width)
    normed = settings.flag(_QK_NORM, settings.integer("expert_count", 0, low=0) != 128)
    positioned: Block = (lambda x: norm(rotation(x))) if normed else rotation
    length = settings.integer("attention.temperature_length", _CHUNK)
    scale = settings.number("attention.temperature_scale", 0.1 if any(chunks) else 0)
    temperature = Temperature(scale, length, offset=1) if scale else None

    def layer(i: int) -> Layer:
        turn, sharpen = (positioned, None) if rotating[i] else (None, temperature)
        mix = attention(parts, i, rope=turn, temperature=sharpen, window=chunks[i], chunked=bool(chunks[i]))
        return serial(parts, i, mix, _feed(parts, i))

    return stacked(parts, layer)


def translate(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    translate_decoder(draft)
    # A fused stack has each expert's inputs first.
    for name in [name for name in draft.tensors if name.endswith(".ffn_gate_up_exps.weight")]:
        for stack in (name, name.replace("gate_up", "down")):
            if stack in draft.tensors and len(draft.tensors[stack].shape) == 3:
                draft.tensors[stack] = transposed(draft.tensors[stack])
    if any(".ffn_gate_inp." in name for name in draft.tensors):
        translate_experts(draft)
    rotating, chunk = translate_rotating(draft), config.integer("attention_chunk_size", 0, low=0)
    chunked = layer_kinds(draft, {"chunked_attention": True, "full_attention": False}, rotating)
    # The first configs have a 4 here.
    tuned = config.get("attn_temperature_tuning", True)
    settings.update(
        {
            "expert_feed_forward_length": settings["feed_forward_length"],
            "feed_forward_length": config.integer("intermediate_size_mlp", 16_384),
            "interleave_moe_layer_step": config.integer("interleave_moe_layer_step", 1, low=0),
            "attention.sliding_window": chunk if any(chunked) else 0,
            "attention.sliding_window_pattern": chunked,
            "attention.temperature_length": config.integer("floor_scale", _CHUNK),
            "attention.temperature_scale": config.number("attn_scale", 0.1) if tuned else 0.0,
            _QK_NORM: config.flag("use_qk_norm", True),
        }
    )


_TEXT = Source("llama4_text", _NAMES, translate, _DEFAULTS)
_WHOLE = replace(
    _TEXT,
    model_type="llama4",
    prefix=r"(language_model\.)?(model\.)?",
    ignored=r"(vision_model|multi_modal_projector)\..*",
)
LLAMA4 = Family("llama4", build, (_WHOLE, _TEXT), notes="[Scout and Maverick](other-families.md), text only")
