"""BERT, RoBERTa and XLM-RoBERTa: encoders with learned positions."""

from dataclasses import replace
from types import MappingProxyType

from plait.models.blocks.encoder import encoder
from plait.models.family import Family, Network, Parts
from plait.models.hf.shared import translate_encoder
from plait.models.hf.source import Draft, Source
from plait.models.rows import cut

_POSITIONS = "position_embd.weight"
_NAMES = MappingProxyType(
    {
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": "position_embd",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
        "encoder.layer.{}.attention.self.query": "blk.{}.attn_q",
        "encoder.layer.{}.attention.self.key": "blk.{}.attn_k",
        "encoder.layer.{}.attention.self.value": "blk.{}.attn_v",
        "encoder.layer.{}.attention.output.dense": "blk.{}.attn_output",
        "encoder.layer.{}.attention.output.LayerNorm": "blk.{}.attn_output_norm",
        "encoder.layer.{}.intermediate.dense": "blk.{}.ffn_up",
        "encoder.layer.{}.output.dense": "blk.{}.ffn_down",
        "encoder.layer.{}.output.LayerNorm": "blk.{}.layer_output_norm",
    }
)


def build(parts: Parts) -> Network:
    positions = parts.weights.matrix(_POSITIONS, parts.context_length, parts.width, exact=True)
    return encoder(parts, "gelu", gate=None, rope=None, positions=positions)


def translate(draft: Draft) -> None:
    draft.config.expect("position_embedding_type", "absolute")
    translate_encoder(draft, "gelu")


def translate_roberta(draft: Draft) -> None:
    translate(draft)
    # Positions start after the padding token's number. GGUF drops the rows before that.
    table = draft.tensors.get(_POSITIONS)
    if table and table.rows == draft.settings["context_length"]:
        first = draft.config.integer("pad_token_id", 1, low=0, high=table.rows - 2) + 1
        draft.settings["context_length"] -= first
        draft.tensors[_POSITIONS] = replace(cut(table, first, table.rows - first), name=_POSITIONS)


_BERT = Source(
    "bert",
    {**_NAMES, "pooler.dense": "cls", "classifier": "cls.output"},
    translate,
    {"layer_norm_eps": 1e-12, "max_position_embeddings": 512},
    prefix=r"bert\.",
    ignored=r"embeddings\.(position|token_type)_ids|cls\..*",
)
_ROBERTA = replace(
    _BERT,
    model_type="roberta",
    names={**_NAMES, "classifier.dense": "cls", "classifier.out_proj": "cls.output"},
    translate=translate_roberta,
    prefix=r"roberta\.",
    ignored=r"embeddings\.(position|token_type)_ids|(lm_head|pooler)\..*",
)
BERT = Family(
    "bert",
    build,
    (_BERT, _ROBERTA, replace(_ROBERTA, model_type="xlm-roberta")),
    causal=False,
    notes="Embeddings and reranking",
    checked=("all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2", "e5-small-v2", "bert-base-uncased", "xlm-roberta-base"),
)
