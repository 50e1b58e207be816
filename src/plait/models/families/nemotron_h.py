"""Nemotron-H and Nemotron 3: each layer is Mamba2, attention without positions, an FFN or a mixture of experts."""

import re
from collections.abc import Callable
from dataclasses import replace
from types import MappingProxyType

from plait.formats.settings import Settings
from plait.models.blocks.attention import attention
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.moe import mixture
from plait.models.blocks.norm import pre_norm, rms_norm
from plait.models.blocks.recurrent import mamba2
from plait.models.family import MAX_LAYERS, Block, Family, Layer, Mtp, Network, Parts
from plait.models.hf.experts import expert_names, translate_experts
from plait.models.hf.recurrent import recurrent_names, translate_attending, translate_mamba2
from plait.models.hf.shared import translate_head, translate_sizes
from plait.models.hf.source import Draft, Source

# A layer's letter in `hybrid_override_pattern`, by the names that other configs give it.
_LETTERS = MappingProxyType(
    {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
)
# The norms of an MTP head's second layer.
_SECOND = MappingProxyType({"norm": "post_attention_layernorm", "final_layernorm": "shared_head.norm"})


def _experts(parts: Parts, layer: int) -> Block:
    return mixture(parts, layer, "relu2", gated=False, score="sigmoid")


def _further_layers(parts: Parts) -> Callable[[int], Layer]:
    """GGUF folds the head's two layers, attention and then experts, into one block."""
    return lambda i: Layer(
        pre_norm(rms_norm(parts, f"blk.{i}.attn_norm"), attention(parts, i)),
        pre_norm(rms_norm(parts, f"blk.{i}.post_attention_norm"), _experts(parts, i)),
    )


def build(parts: Parts) -> Network:
    # Converters copy these from the config, though nothing rotates.
    parts.settings.number("rope.freq_base", 0)
    parts.settings.integer("rope.dimension_count", 0, low=0)
    layers = []
    for i in range(parts.layers):
        norm = rms_norm(parts, f"blk.{i}.attn_norm")
        if not parts.per_layer("feed_forward_length")[i]:
            mix = attention if parts.per_layer("attention.head_count_kv")[i] else mamba2
            layers.append(Layer(mix=pre_norm(norm, mix(parts, i))))
        elif f"blk.{i}.ffn_gate_inp.weight" in parts.weights:
            layers.append(Layer(feed=pre_norm(norm, _experts(parts, i))))
        else:
            layers.append(Layer(feed=pre_norm(norm, feed_forward(parts, i, "relu2", None))))
    return Network(layers, output_norm=rms_norm(parts, "output_norm"))


def _pattern(config: Settings) -> str:
    key = next((key for key in ("layers_block_type", "layer_types") if key in config), "hybrid_override_pattern")
    kinds = config.text(key) if key.endswith("pattern") else config.items(key, str)
    letters = [_LETTERS.get(kind, kind) for kind in kinds]
    if not set(letters) <= set(_LETTERS.values()) or not 0 < len(letters) <= MAX_LAYERS:
        config.malformed(key, f"1 to {MAX_LAYERS} layers of Mamba, attention, FFN or experts", kinds)
    return "".join(letters)


def _further(name: str, config: Settings) -> str | None:
    if not (found := re.fullmatch(r"mtp\.layers\.([0-9]{1,3})\.([^.]*)(.*)", name)):
        return None
    block, second = divmod(int(found[1]), 2)
    module = _SECOND.get(found[2], found[2]) if second else found[2]
    return f"layers.{len(_pattern(config)) + block}.{module}{found[3]}"


def translate(draft: Draft) -> None:
    config, settings, pattern = draft.config, draft.settings, _pattern(draft.config)
    config.expect("mlp_hidden_act", "relu2")
    config.expect("mamba_hidden_act", "silu", "swish")
    config.expect("sliding_window", 0)
    translate_sizes(draft)
    translate_head(draft)
    widths = {"-": settings["feed_forward_length"]}
    if "E" in pattern:
        translate_experts(draft)
        widths["E"] = config.integer("moe_intermediate_size")
        settings["expert_shared_feed_forward_length"] = config.integer("moe_shared_expert_intermediate_size")
        if "moe_latent_size" in config:
            settings["moe_latent_size"] = config.integer("moe_latent_size")
    settings["block_count"] = len(pattern)
    settings["feed_forward_length"] = [widths.get(kind, 0) for kind in pattern]
    translate_attending(draft, [kind == "*" for kind in pattern])
    for key in ("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"):
        settings[key] = config.number("layer_norm_epsilon", 1e-5)
    translate_mamba2(
        draft,
        heads=config.integer("mamba_num_heads", 128),
        head_width=config.integer("mamba_head_dim", 64),
        groups=config.integer("n_groups", 8),
        key_width=config.integer("ssm_state_size", 128),
        taps=config.integer("conv_kernel", 4),
    )


def _sources(*, experts: bool) -> tuple[Source, ...]:
    mixer = "layers.{}.mixer"
    own = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output", "up": "ffn_up", "down": "ffn_down"}
    own |= {"fc1_latent": "ffn_latent_down", "fc2_latent": "ffn_latent_up"}
    names = {f"{mixer}.{theirs}_proj": f"blk.{{}}.{ours}" for theirs, ours in own.items()}
    names |= {"embeddings": "token_embd", "layers.{}.norm": "blk.{}.attn_norm", "norm_f": "output_norm"}
    names |= {"lm_head": "output", **expert_names(mixer), **recurrent_names(mixer)}
    names["layers.{}.post_attention_layernorm"] = "blk.{}.post_attention_norm"
    # The pattern counts the layers, so a config need not.
    defaults = {"head_dim": 128, "num_hidden_layers": MAX_LAYERS}
    aliases = {"attention_head_dim": "head_dim", "mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel"}
    where = (r"(language_model\.)?((backbone|model)\.)?", "" if experts else r"mtp\..*")
    source = Source("nemotron_h", names, translate, defaults, *where, aliases, further=_further if experts else None)
    return (replace(source, applies=lambda config: ("E" in _pattern(config)) == experts),)


NEMOTRON_H = Family("nemotron_h", build, _sources(experts=False), notes="Also Nemotron Nano 2")
NEMOTRON_H_MOE = Family(
    "nemotron_h_moe",
    build,
    _sources(experts=True),
    mtp=Mtp(_further_layers),
    notes="Nemotron 3, with or without latent experts",
)
