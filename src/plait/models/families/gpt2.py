"""GPT-2: learned positions, layer norms and an FFN with no gate."""

from types import MappingProxyType

from plait.models.blocks.attention import attention
from plait.models.blocks.ffn import feed_forward
from plait.models.blocks.norm import layer_norm, pre_norm
from plait.models.family import Family, Layer, Network, Parts
from plait.models.hf.shared import translate_head, translate_sizes
from plait.models.hf.source import Draft, Source
from plait.models.rows import transposed

_ACTIVATION = "gelu_new"
_NAMES = MappingProxyType(
    {
        "wte": "token_embd",
        "wpe": "position_embd",
        "h.{}.ln_1": "blk.{}.attn_norm",
        "h.{}.attn.c_attn": "blk.{}.attn_qkv",
        "h.{}.attn.c_proj": "blk.{}.attn_output",
        "h.{}.ln_2": "blk.{}.ffn_norm",
        "h.{}.mlp.c_fc": "blk.{}.ffn_up",
        "h.{}.mlp.c_proj": "blk.{}.ffn_down",
        "ln_f": "output_norm",
        "lm_head": "output",
    }
)


def build(parts: Parts) -> Network:
    layers = [
        Layer(
            pre_norm(layer_norm(parts, f"blk.{i}.attn_norm"), attention(parts, i)),
            pre_norm(layer_norm(parts, f"blk.{i}.ffn_norm"), feed_forward(parts, i, _ACTIVATION, gate=None)),
        )
        for i in range(parts.layers)
    ]
    positions = parts.weights.matrix("position_embd.weight", parts.context_length, parts.width, exact=True)
    return Network(layers, positions=positions, output_norm=layer_norm(parts, "output_norm"))


def translate(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    config.expect("scale_attn_weights", True)
    config.expect("scale_attn_by_inverse_layer_idx", False)
    config.expect("add_cross_attention", False)
    translate_sizes(draft, inner=config.integer("n_inner", 4 * config.integer("hidden_size")))
    translate_head(draft)
    settings["attention.layer_norm_epsilon"] = config.number("layer_norm_epsilon", 1e-5)
    if (named := config.text("activation_function", _ACTIVATION)) != _ACTIVATION:
        settings["hidden_activation"] = named
    # The layers' matrices are stored as [inputs, outputs].
    for name, tensor in draft.tensors.items():
        if name.startswith("blk.") and len(tensor.shape) == 2:
            draft.tensors[name] = transposed(tensor)


_SOURCE = Source(
    "gpt2",
    _NAMES,
    translate,
    {"tie_word_embeddings": True, "max_position_embeddings": 1024},
    prefix=r"transformer\.",
    ignored=r"h\.\d+\.attn\.(masked_)?bias",
    aliases={
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "n_positions": "max_position_embeddings",
    },
)
GPT2 = Family("gpt2", build, (_SOURCE,), checked=("gpt2",))
