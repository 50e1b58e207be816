"""LFM2, dense or with experts: most layers are a short convolution between two gates, and the rest attend."""

from dataclasses import replace
from functools import partial
from types import MappingProxyType

from plait.graph.columns import Affine
from plait.graph.ops import Node
from plait.graph.recurrent import Convolve
from plait.models.blocks.decoder import decoder_layers
from plait.models.blocks.linear import projection, unfused
from plait.models.blocks.moe import mixture
from plait.models.blocks.norm import rms_norm
from plait.models.blocks.recurrent import convolution_taps
from plait.models.blocks.rope import rope
from plait.models.family import Block, Family, Network, Parts
from plait.models.hf.experts import expert_names, translate_experts
from plait.models.hf.recurrent import flatten_convolutions, translate_attending
from plait.models.hf.shared import DECODER_NAMES, layer_kinds, translate_decoder
from plait.models.hf.source import Draft, Source

_TAPS = "shortconv.l_cache"
# GGUF's name for the last norm comes from a misreading of the checkpoint's.
_LAST_NORM = "token_embd_norm"
_FFN = MappingProxyType({"w1": "ffn_gate", "w2": "ffn_down", "w3": "ffn_up"})
_MODULES = MappingProxyType(
    {
        "operator_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "self_attn.out_proj": "attn_output",
        "feed_forward.expert_bias": "exp_probs_b.bias",
        **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
        **{f"feed_forward.{theirs}": ours for theirs, ours in _FFN.items()},
        **{f"feed_forward.experts.{{}}.{theirs}": f"{ours}_exps" for theirs, ours in _FFN.items()},
    }
)
_NAMES = MappingProxyType(
    {
        **DECODER_NAMES,
        **expert_names("layers.{}.feed_forward"),
        **{f"layers.{{}}.{theirs}": f"blk.{{}}.{ours}" for theirs, ours in _MODULES.items()},
        "embedding_norm": _LAST_NORM,
    }
)


def _short_convolution(parts: Parts, layer: int) -> Block:
    name, weights, width = f"blk.{layer}.shortconv", parts.weights, parts.width
    before, after, values = unfused(weights, f"{name}.in_proj", width, [width] * 3)
    taps = weights.array(f"{name}.conv.weight", width, convolution_taps(parts, _TAPS))
    bias = weights.optional_vector(f"{name}.conv.bias", width)
    output = projection(weights, f"{name}.out_proj", width, width)

    def mix(x: Node) -> Node:
        convolved = Convolve(layer, before(x) * values(x), taps)
        return output(after(x) * (Affine(convolved, bias=bias) if bias else convolved))

    return mix


def build(parts: Parts) -> Network:
    # The encoders of this architecture centre their convolutions.
    parts.settings.expect("attention.causal", True)
    feed = partial(mixture, score="sigmoid")
    layer = decoder_layers(parts, rope(parts), feed=feed, recurrent=_short_convolution, qk_norm=True)
    return Network([layer(i) for i in range(parts.layers)], output_norm=rms_norm(parts, _LAST_NORM))


def translate(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    translate_decoder(draft)
    layers = list(range(settings["block_count"]))
    listed = config.items("full_attn_idxs", int, layers)
    attending = layer_kinds(draft, {"full_attention": True, "conv": False}, [layer in listed for layer in layers])
    translate_attending(draft, attending)
    # The config gives a width before its scaling and rounding, which differ between readers.
    if up := draft.tensors.get("blk.0.ffn_up.weight"):
        settings["feed_forward_length"] = up.rows
    if not all(attending):
        settings[_TAPS] = config.integer("conv_L_cache", 3)
    flatten_convolutions(draft, "shortconv.conv.weight")


def translate_moe(draft: Draft) -> None:
    translate(draft)
    translate_experts(draft)
    draft.settings["leading_dense_block_count"] = draft.config.integer("num_dense_layers", 2, low=0)
    draft.settings["expert_gating_func"] = 2


_DENSE = Source(
    "lfm2",
    _NAMES,
    translate,
    {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "intermediate_size": 12_288, "tie_word_embeddings": True},
    aliases={"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings"},
)
LFM2 = Family("lfm2", build, (_DENSE,), notes="[LFM2](other-families.md) and LFM2.5")
LFM2_MOE = Family(
    "lfm2moe", build, (replace(_DENSE, model_type="lfm2_moe", translate=translate_moe),), notes="LFM2 with experts"
)
