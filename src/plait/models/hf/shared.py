"""The names and settings that most checkpoints have in common."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from plait.errors import FileError
from plait.formats.settings import Settings
from plait.models import keys
from plait.models.family import MAX_HEAD_WIDTH, MAX_LAYERS
from plait.models.hf.rope import translate_rope
from plait.models.hf.source import Draft
from plait.models.rows import identical

SLIDES = MappingProxyType({"full_attention": False, "sliding_attention": True})
DECODER_NAMES = MappingProxyType(
    {
        "embed_tokens": "token_embd",
        "layers.{}.input_layernorm": "blk.{}.attn_norm",
        "layers.{}.self_attn.q_proj": "blk.{}.attn_q",
        "layers.{}.self_attn.k_proj": "blk.{}.attn_k",
        "layers.{}.self_attn.v_proj": "blk.{}.attn_v",
        "layers.{}.self_attn.q_norm": "blk.{}.attn_q_norm",
        "layers.{}.self_attn.k_norm": "blk.{}.attn_k_norm",
        "layers.{}.self_attn.o_proj": "blk.{}.attn_output",
        "layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
        "layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
        "layers.{}.mlp.up_proj": "blk.{}.ffn_up",
        "layers.{}.mlp.down_proj": "blk.{}.ffn_down",
        "norm": "output_norm",
        "lm_head": "output",
    }
)


def translate_sizes(draft: Draft, inner: int | None = None) -> None:
    """`inner` is the FFN's width, for a config that does not give it in the usual way."""
    config = draft.config
    width, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    head_width = config.integer("head_dim", width // heads, high=MAX_HEAD_WIDTH)
    draft.settings.update(
        {
            "context_length": config.integer("max_position_embeddings"),
            "embedding_length": width,
            "block_count": config.integer("num_hidden_layers", high=MAX_LAYERS),
            "feed_forward_length": inner or config.integer("intermediate_size"),
            "attention.head_count": heads,
            "attention.head_count_kv": config.integer("num_key_value_heads", heads),
            "attention.key_length": head_width,
            "attention.value_length": head_width,
        }
    )


def layer_kinds(
    draft: Draft, meanings: Mapping[str, bool], usual: Sequence[bool], key: str = "layer_types"
) -> list[bool]:
    """What the config's list of layers says of each, or `usual` if it has no such list."""
    if key not in draft.config:
        return list(usual)
    kinds = draft.config.items(key, str, count=len(usual))
    if not set(kinds) <= set(meanings):
        draft.config.malformed(key, f"{' or '.join(meanings)} for each layer", sorted(set(kinds)))
    return [meanings[kind] for kind in kinds]


def translate_windows(draft: Draft, size: int, sliding: Sequence[bool]) -> None:
    """`sliding` says which layers have the window, unless the config lists them."""
    sliding = layer_kinds(draft, SLIDES, sliding)
    if size and any(sliding):
        draft.settings["attention.sliding_window"] = size
        draft.settings["attention.sliding_window_pattern"] = sliding


def translate_head(draft: Draft) -> None:
    """GGUF ties the head to the table by leaving it out."""
    table, head = draft.tensors.get("token_embd.weight"), draft.tensors.get("output.weight")
    if draft.config.flag("tie_word_embeddings", False):
        # Some files store a tied head twice. Like transformers, keep one that differs.
        if table and head and identical(table, head):
            del draft.tensors["output.weight"]
    # An MTP head in a folder of its own has neither.
    elif table and not head:
        if not draft.is_a("Model"):
            raise FileError("tensor lm_head.weight is missing")
        draft.settings["pooling_type"] = keys.POOLINGS.index("last")


def translate_decoder(draft: Draft, *, rope: Settings | None = None, partial: float | None = None) -> None:
    """`rope` and `partial` are for `translate_rope`."""
    config = draft.config
    config.expect("hidden_act", "silu", "swish")
    translate_sizes(draft)
    translate_rope(draft, rope, partial=partial)
    translate_head(draft)
    draft.settings["attention.layer_norm_rms_epsilon"] = config.number("rms_norm_eps", 1e-6)
    if not config.flag("is_causal", True):
        draft.settings["attention.causal"] = False


def translate_encoder(draft: Draft, activation: str) -> None:
    """`activation` is the one that a GGUF file of this family has unless it names another."""
    config, settings = draft.config, draft.settings
    config.expect("is_decoder", False)
    translate_sizes(draft)
    settings["attention.layer_norm_epsilon"] = config.number("layer_norm_eps")
    settings["attention.causal"] = False
    if (named := config.text("hidden_act", activation)) != activation:
        settings["hidden_activation"] = named
    classifier = draft.tensors.get("cls.output.weight")
    if classifier and not draft.is_a("ForTokenClassification"):
        labels = config.section("id2label")
        settings["pooling_type"] = keys.POOLINGS.index("rank")
        settings["classifier.output_labels"] = [labels.text(str(i), f"LABEL_{i}") for i in range(classifier.rows)]
    else:
        # The pooler and the heads of other tasks play no part in embeddings.
        settings["pooling_type"] = keys.POOLINGS.index("mean")
        for name in [name for name in draft.tensors if name.startswith("cls.")]:
            del draft.tensors[name]
