"""The names and settings that the Gemmas' checkpoints have in common."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from plait.formats.settings import Settings
from plait.models.blocks.gemma import ACTIVATION
from plait.models.hf.shared import DECODER_NAMES, translate_head, translate_sizes, translate_windows
from plait.models.hf.source import Draft, Source

GEMMA_NAMES = MappingProxyType(
    {
        **DECODER_NAMES,
        "layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
        "layers.{}.pre_feedforward_layernorm": "blk.{}.ffn_norm",
        "layers.{}.post_feedforward_layernorm": "blk.{}.post_ffw_norm",
    }
)
# Published configs leave out whatever equals its default.
_DEFAULTS = MappingProxyType(
    {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
)


def per_layer_names(in_a_layer: Mapping[str, str]) -> Mapping[str, str]:
    """The names in a model with per-layer embeddings, whose layers also hold these."""
    taking = {
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
    }
    return MappingProxyType(
        {
            **GEMMA_NAMES,
            **{f"layers.{{}}.{theirs}": f"blk.{{}}.{ours}" for theirs, ours in {**taking, **in_a_layer}.items()},
            "embed_tokens_per_layer": "per_layer_token_embd",
            "per_layer_model_projection": "per_layer_model_proj",
            "per_layer_projection_norm": "per_layer_proj_norm",
        }
    )


def gemma_source(
    model_type: str, translate: Callable[[Draft], None], names: Mapping[str, str] = GEMMA_NAMES, /, **defaults: Any
) -> Source:
    """The text side, of a model that may also see or hear."""
    prefix = r"(model\.)?(language_model\.)?(model\.)?"
    ignored = r"((vision|audio)_(tower|embedder)|multi_modal_projector|embed_(vision|audio))\..*|.*rotary_emb\.inv_freq"
    return Source(model_type, names, translate, _DEFAULTS | defaults, prefix, ignored)


def translate_gemma(draft: Draft, period: int, inner: int | None = None) -> None:
    """All but RoPE. Unless the config lists the layers' kinds, the last of every `period` has no window."""
    config, settings = draft.config, draft.settings
    translate_sizes(draft, inner)
    translate_head(draft)
    sliding = [(layer + 1) % period > 0 for layer in range(settings["block_count"])]
    settings["attention.sliding_window"] = 0
    translate_windows(draft, config.integer("sliding_window", 0, low=0), sliding)
    settings["attention.layer_norm_rms_epsilon"] = config.number("rms_norm_eps", 1e-6)
    settings["final_logit_softcapping"] = config.number("final_logit_softcapping", 0)
    if (named := config.text("hidden_activation", ACTIVATION)) != ACTIVATION:
        settings["hidden_activation"] = named


def translate_local_rope(draft: Draft, *, partial: float | None = None) -> None:
    """The layers with a window have a base of their own, and no scaling. See `translate_rope` for `partial`."""
    config = draft.config
    near = config.section("rope_parameters").section("sliding_attention")
    near.expect("rope_type", "default")
    if partial is None:
        near.expect("partial_rotary_factor", 1)
    else:
        share = near.positive("partial_rotary_factor", config.positive("partial_rotary_factor", partial))
        draft.settings["rope.dimension_count_swa"] = int(draft.settings["attention.key_length"] * min(share, 1))
    draft.settings["rope.freq_base_swa"] = near.number("rope_theta", config.number("rope_local_base_freq", 10_000))


def far_rope_parameters(config: Settings) -> Settings:
    """Those of the layers with no window. Older files have `rope_scaling`, which is theirs alone."""
    far = config.section("rope_parameters").section("full_attention")
    scaling = config.section("rope_scaling")
    return Settings({**far.values, **scaling.values}, scaling.label if scaling.values else far.label)
