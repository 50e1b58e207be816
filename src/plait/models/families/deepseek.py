"""DeepSeek V2 and V3: latent attention, and routed experts beside shared ones."""

from collections.abc import Callable
from types import MappingProxyType

from plait.models import keys
from plait.models.blocks.decoder import stacked
from plait.models.blocks.indexer import Chooser
from plait.models.blocks.latent import latent_attention
from plait.models.blocks.moe import mixture
from plait.models.blocks.norm import pre_norm, rms_norm
from plait.models.blocks.rope import Rope, rope, yarn_magnitude
from plait.models.family import Block, Family, Layer, Mtp, Network, Parts
from plait.models.hf.experts import expert_names, translate_experts
from plait.models.hf.further import MTP_ALIASES, numbered_on
from plait.models.hf.latent import LATENT_NAMES, interleave, translate_latent_decoder
from plait.models.hf.rope import rope_parameters
from plait.models.hf.shared import DECODER_NAMES
from plait.models.hf.source import Draft, Source

# A tenth of `mscale_all_dim`. With it, YaRN scales whole scores, and by default leaves the rotated columns as they are.
_SLOPE = "rope.scaling.yarn_log_multiplier"
_NAMES = MappingProxyType({**DECODER_NAMES, **LATENT_NAMES, **expert_names()})
_SIZES = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V2 = MappingProxyType({**_SIZES, "rope_theta": 10_000, "n_shared_experts": 2})
_V3_ROUTING = {"n_group": 8, "topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
_V3 = MappingProxyType(
    {**_V2, **_V3_ROUTING, "n_shared_experts": 1, "first_k_dense_replace": 3, "num_nextn_predict_layers": 1}
)
_YOUTU = MappingProxyType({**_SIZES, "rope_theta": 10_000, "tie_word_embeddings": True})


def _feed(parts: Parts, layer: int) -> Block:
    # Not every file names its scoring, but only V3's router has a selection bias.
    if f"blk.{layer}.exp_probs_b.bias" in parts.weights:
        return mixture(parts, layer, score="sigmoid", normalize=False, group_best=2)
    return mixture(parts, layer, score="softmax", normalize=False, group_best=1)


def latent_layers(
    parts: Parts, chooser: Callable[[int, Rope], Chooser | None] = lambda layer, rope: None
) -> Callable[[int], Layer]:
    """`chooser` gives the indexer of a layer whose attention is sparse."""
    settings = parts.settings
    # Converters write these even for a model that has no experts.
    for key in ("leading_dense_block_count", "expert_feed_forward_length", "expert_shared_count"):
        parts.per_layer(key, 0)
    settings.flag(keys.ROPE_HALVES, False)  # only `arrange` needs it
    slope, scaled = 10 * settings.number(_SLOPE, 0), settings.text("rope.scaling.type", "linear") != "none"
    gain = yarn_magnitude(settings.number("rope.scaling.factor", 1), slope) ** 2 if scaled else 1.0
    rotation = rope(parts, adjacent=True, yarn_slope=0.0 if slope else 1.0)

    def layer(i: int) -> Layer:
        attend = latent_attention(parts, i, rotation, gain, choose=chooser(i, rotation))
        return Layer(
            pre_norm(rms_norm(parts, f"blk.{i}.attn_norm"), attend),
            pre_norm(rms_norm(parts, f"blk.{i}.ffn_norm"), _feed(parts, i)),
        )

    return layer


def build(parts: Parts) -> Network:
    return stacked(parts, latent_layers(parts))


def _translate(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    config.expect("moe_layer_freq", 1)
    translate_latent_decoder(draft)
    translate_experts(draft)
    # llama.cpp needs this key.
    settings.setdefault("expert_shared_count", 0)
    _translate_yarn(draft)


def _translate_yarn(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    parameters = rope_parameters(config)
    if "factor" in parameters and (slope := parameters.number("mscale_all_dim", 0)):
        parameters.expect("rope_type" if "rope_type" in parameters else "type", "yarn")
        settings[_SLOPE] = slope / 10
        magnitude = settings.pop("rope.scaling.attn_factor", 1) * yarn_magnitude(settings["rope.scaling.factor"])
        if abs(magnitude - 1) > 1e-9:
            settings["rope.scaling.yarn_attn_factor"] = magnitude


def translate_v2(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    config.expect("scoring_func", "softmax")
    # transformers ignores this setting, and DeepSeek's own code does not.
    config.expect("norm_topk_prob", False)
    _translate(draft)
    if not config.choice("topk_method", {"greedy": False, "group_limited_greedy": True}, "greedy"):
        settings["expert_group_count"] = settings["expert_group_used_count"] = 1


def translate_v3(draft: Draft) -> None:
    draft.config.expect("scoring_func", "sigmoid")
    draft.config.expect("topk_method", "noaux_tc")
    _translate(draft)
    draft.settings["expert_gating_func"] = 2
    _translate_pairs(draft)


def _translate_pairs(draft: Draft) -> None:
    if not draft.config.flag("rope_interleave", True):
        draft.settings[keys.ROPE_HALVES] = True


def translate_youtu(draft: Draft) -> None:
    """V3 with no experts."""
    settings = draft.settings
    translate_latent_decoder(draft)
    _translate_yarn(draft)
    _translate_pairs(draft)
    # llama.cpp needs these keys.
    settings["leading_dense_block_count"] = settings["block_count"]
    settings["expert_feed_forward_length"] = settings["feed_forward_length"]
    settings["expert_shared_count"] = 0


def arrange(draft: Draft) -> None:
    if draft.settings.get(keys.ROPE_HALVES):
        interleave(draft)


V3 = Source("deepseek_v3", _NAMES, translate_v3, _V3, aliases=MTP_ALIASES, further=numbered_on)
DEEPSEEK2 = Family(
    "deepseek2",
    build,
    (
        Source("deepseek_v2", _NAMES, translate_v2, _V2),
        V3,
        Source("youtu", _NAMES, translate_youtu, _YOUTU),
        Source("youtu_vl", _NAMES, translate_youtu, _YOUTU, ignored=r"(siglip2|merger)\..*|.*rotary_emb\.inv_freq"),
    ),
    arrange=arrange,
    mtp=Mtp(latent_layers),
    notes="DeepSeek V2, V2-Lite, V3 and R1, and Youtu, with [latent attention](#latent-attention)",
)
