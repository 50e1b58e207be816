"""The names and settings of GLM-5.3-Flash."""

from types import MappingProxyType

from plait.models.blocks.kda import LOWER_BOUND
from plait.models.blocks.latent import LATENT_EPS
from plait.models.blocks.pooled_index import GROUP, TAIL
from plait.models.hf.experts import expert_names
from plait.models.hf.further import MTP_ALIASES, numbered_on
from plait.models.hf.indexer import INDEXER_NAMES, translate_indexer, translate_sharing
from plait.models.hf.kda import KDA_NAMES, translate_kda
from plait.models.hf.latent import LATENT_NAMES, translate_latent_decoder
from plait.models.hf.shared import DECODER_NAMES
from plait.models.hf.source import Draft, Source

_USUAL_BOUND = -5.0
_IN_LAYER = {
    **{
        theirs: f"hc_{kind}_{part}"
        for kind in ("attn", "ffn")
        for part in ("fn", "base", "scale")
        for theirs in (f"hc_{kind}_{part}", f"{kind}_hc.{part}")
    },
    **{f"self_attn.indexer.index_kpool_compress_{part}": f"indexer_compressor_{part}" for part in ("gate", "ape")},
}
_NAMES = MappingProxyType(
    {**DECODER_NAMES, **LATENT_NAMES, **KDA_NAMES, **INDEXER_NAMES, **expert_names()}
    | {f"layers.{{}}.{theirs}": f"blk.{{}}.{ours}.weight" for theirs, ours in _IN_LAYER.items()}
)
_DEFAULTS = MappingProxyType(
    {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0, "v_head_dim": 256}
    | {"n_shared_experts": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True, "rms_norm_eps": 1e-5}
    | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 32, "linear_lower_bound": _USUAL_BOUND}
    | {"rope_theta": 10_000, "num_nextn_predict_layers": 1}
)


def _translate_linear(draft: Draft) -> None:
    """The published config has a section for these settings, which wins over the keys that transformers saves."""
    config, settings = draft.config, draft.settings
    section, heads = config.section("linear_attn_config"), settings["attention.head_count"]
    holder, key = (section, "num_heads") if "num_heads" in section else (config, "linear_num_heads")
    holder.expect(key, heads)
    size = section.integer("head_dim", config.integer("linear_head_dim", 128))
    translate_kda(
        draft, size, section.integer("short_conv_kernel_size", config.integer("linear_conv_kernel_dim", 4)), -1
    )
    # A null bound means none, unless the section asks for a safe gate.
    bound = config.get("linear_attn_config", {}).get("gate_lower_bound", config.values.get("linear_lower_bound"))
    if bound is not None:
        holder, key = (section, "gate_lower_bound") if "gate_lower_bound" in section else (config, "linear_lower_bound")
        settings[LOWER_BOUND] = holder.number(key, low=-1e4)
    elif "linear_attn_config" in config and section.flag("safe_gate", True):
        settings[LOWER_BOUND] = _USUAL_BOUND


def translate(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    for key, value in {"qk_rope_head_dim": 0, "mhc": True, "scoring_func": "sigmoid"}.items():
        config.expect(key, value)
    translate_latent_decoder(draft, rotates=False)
    # Unlike DeepSeek's, these latents' norms have the model's epsilon.
    settings.pop(LATENT_EPS, None)
    _translate_linear(draft)
    translate_indexer(draft)
    translate_sharing(draft)
    settings.update(
        {
            # llama.cpp takes the epsilon of the indexer's norm from here.
            "attention.layer_norm_epsilon": 1e-6,
            GROUP: config.integer("index_kpool", 16, low=2),
            TAIL: config.flag("index_kpool_always_select_tail", True),
            "hyper_connection.count": config.integer("hc_mult", 4),
            "hyper_connection.sinkhorn_iterations": config.integer("hc_sinkhorn_iters", 20),
            "hyper_connection.epsilon": config.number("hc_eps", 1e-6),
            "swiglu_clamp_exp": config.positive("swiglu_limit", 10),
        }
    )


SOURCE = Source(
    "glm5_next",
    _NAMES,
    translate,
    _DEFAULTS,
    r"(model\.)?(language_model\.)?",
    r"visual\..*",
    aliases=MTP_ALIASES,
    further=numbered_on,
)
