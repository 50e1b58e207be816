"""nomic-bert: BERT with RoPE and a gated FFN."""

from plait.models.blocks.encoder import encoder
from plait.models.blocks.rope import rope
from plait.models.family import Family, Network, Parts
from plait.models.hf.rope import end_at, translate_rope
from plait.models.hf.shared import DECODER_NAMES, translate_encoder
from plait.models.hf.source import Draft, Source


def build(parts: Parts) -> Network:
    return encoder(parts, "silu", gate="own", rope=rope(parts), positions=None)


def translate(draft: Draft) -> None:
    config = draft.config
    # The authors' own code has these switches, and their files name them.
    config.expect("activation_function", "swiglu")
    config.expect("rotary_emb_fraction", 1)
    for switch in (
        "rotary_emb_interleaved",
        "prenorm",
        "parallel_block",
        "use_rms_norm",
        "causal",
        "moe_every_n_layers",
    ):
        config.expect(switch, False)
    translate_encoder(draft, "silu")
    translate_rope(draft)
    # Past the trained length that code turns to dynamic NTK scaling.
    length = draft.settings["context_length"]
    end_at(draft, min(length, config.integer("max_trained_positions", length)))


_SOURCE = Source(
    "nomic_bert",
    {
        "embeddings.word_embeddings": "token_embd",
        "embeddings.token_type_embeddings": "token_types",
        "emb_ln": "token_embd_norm",
        "encoder.layers.{}.attn.Wqkv": "blk.{}.attn_qkv",
        "encoder.layers.{}.attn.out_proj": "blk.{}.attn_output",
        "encoder.layers.{}.norm1": "blk.{}.attn_output_norm",
        "encoder.layers.{}.mlp.fc11": "blk.{}.ffn_up",
        "encoder.layers.{}.mlp.fc12": "blk.{}.ffn_gate",
        "encoder.layers.{}.mlp.fc2": "blk.{}.ffn_down",
        "encoder.layers.{}.norm2": "blk.{}.layer_output_norm",
        # transformers renames the products as it loads them, and adapters have those names.
        **{theirs: ours for theirs, ours in DECODER_NAMES.items() if theirs.endswith("_proj")},
    },
    translate,
    {"layer_norm_eps": 1e-12, "rope_theta": 1000, "max_position_embeddings": 2048},
    prefix=r"(nomic_)?bert\.",
    ignored=r"(cls|pooler)\..*|.*rotary_emb\.inv_freq",
    aliases={
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "n_inner": "intermediate_size",
        "n_positions": "max_position_embeddings",
        "layer_norm_epsilon": "layer_norm_eps",
        "rotary_emb_base": "rope_theta",
    },
)
NOMIC_BERT = Family("nomic-bert", build, (_SOURCE,), causal=False, notes="Embeddings")
