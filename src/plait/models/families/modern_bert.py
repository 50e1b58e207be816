"""ModernBERT: an encoder with norms first, in which most layers see only a window around each row."""

from plait.models import keys
from plait.models.blocks.attention import attention, windows
from plait.models.blocks.encoder import mean_of_sequence, scorer
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.norm import layer_norm, pre_norm
from plait.models.blocks.rope import rope
from plait.models.family import Family, Layer, Network, Parts
from plait.models.hf.rope import rope_parameters, translate_rope
from plait.models.hf.shared import translate_encoder, translate_windows
from plait.models.hf.source import Draft, Source

_MEAN, _CLS = keys.POOLINGS.index("mean"), keys.POOLINGS.index("cls")


def build(parts: Parts) -> Network:
    far, near = rope(parts), rope(parts, base_key="rope.freq_base_swa")
    layers = [
        Layer(
            pre_norm(
                # The first layer's input has just been normalised.
                layer_norm(parts, f"blk.{i}.attn_norm") if i else None,
                attention(parts, i, rope=near if window else far, window=window),
            ),
            pre_norm(layer_norm(parts, f"blk.{i}.ffn_norm"), feed_forward(parts, i, "gelu", gate="fused")),
        )
        for i, window in enumerate(windows(parts, period=3, full_first=True))
    ]
    return Network(
        layers,
        input_norm=layer_norm(parts, "token_embd_norm"),
        output_norm=layer_norm(parts, "output_norm"),
        pool=parts.settings.choice("classifier.pooling_type", {_MEAN: mean_of_sequence(parts), _CLS: None}, _MEAN),
        scorer=scorer(parts, "gelu"),
    )


def translate(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    translate_encoder(draft, "gelu")
    period = config.integer("global_attn_every_n_layers", 3)
    sliding = [layer % period > 0 for layer in range(settings["block_count"])]
    translate_windows(draft, config.integer("local_attention", 128), sliding)
    # Newer files have parameters for each kind of layer.
    parameters = rope_parameters(config)
    far, near = parameters.section("full_attention"), parameters.section("sliding_attention")
    for place in (parameters, far, near):
        place.expect("rope_type", "default")
        place.expect("type", "default")
    translate_rope(draft, far)
    settings["rope.freq_base_swa"] = near.number("rope_theta", config.number("local_rope_theta", 10_000))
    if "cls.output.weight" in draft.tensors:
        settings["classifier.pooling_type"] = config.choice("classifier_pooling", {"mean": _MEAN, "cls": _CLS}, "cls")
        settings["classifier.activation"] = config.text("classifier_activation", "gelu")


_SOURCE = Source(
    "modernbert",
    {
        "embeddings.tok_embeddings": "token_embd",
        "embeddings.norm": "token_embd_norm",
        "layers.{}.attn_norm": "blk.{}.attn_norm",
        "layers.{}.attn.Wqkv": "blk.{}.attn_qkv",
        "layers.{}.attn.Wo": "blk.{}.attn_output",
        "layers.{}.mlp_norm": "blk.{}.ffn_norm",
        "layers.{}.mlp.Wi": "blk.{}.ffn_up",
        "layers.{}.mlp.Wo": "blk.{}.ffn_down",
        "final_norm": "output_norm",
        "head.dense": "cls",
        "head.norm": "cls.norm",
        "classifier": "cls.output",
    },
    translate,
    {"layer_norm_eps": 1e-5, "rope_theta": 160_000, "max_position_embeddings": 8192},
    ignored=r"decoder\..*",
    aliases={"norm_eps": "layer_norm_eps", "hidden_activation": "hidden_act", "global_rope_theta": "rope_theta"},
)
MODERN_BERT = Family("modern-bert", build, (_SOURCE,), causal=False, notes="Embeddings and reranking")
