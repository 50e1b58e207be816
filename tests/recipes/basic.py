"""Llama, Qwen and the encoders."""

from tests.recipes import SIZES, rope

_BERT = {**SIZES, "layer_norm_eps": 0.01}
_ROBERTA = {**_BERT, "type_vocab_size": 1, "pad_token_id": 1}
_MODERN = {**SIZES, "norm_eps": 0.01, "local_attention": 16, "num_hidden_layers": 4}
_MODERN |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0)
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}

DECODERS = {
    "llama": ("LlamaForCausalLM", rope()),
    "llama-biases": ("LlamaForCausalLM", rope("linear", factor=3.0) | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("LlamaForCausalLM", rope("llama3", **_LLAMA3) | {"tie_word_embeddings": True, "head_dim": 64}),
    "mistral": ("MistralForCausalLM", rope() | {"sliding_window": 24}),
    "qwen2": ("Qwen2ForCausalLM", rope("yarn", **_YARN)),
    "qwen2-window": ("Qwen2ForCausalLM", rope("yarn", beta_fast=8, truncate=False, **_YARN) | _QWEN_WINDOW),
    "qwen3": ("Qwen3ForCausalLM", rope("yarn", attention_factor=0.8, **_YARN) | {"head_dim": 64}),
}
EMBEDDERS = {
    "bert": ("BertModel", _BERT),
    "roberta": ("RobertaForMaskedLM", _ROBERTA),
    "xlm-roberta": ("XLMRobertaModel", _ROBERTA),
    "nomic-bert": ("NomicBertModel", _BERT),
    "modern-bert": ("ModernBertForMaskedLM", _MODERN),
    "qwen3-embedder": ("Qwen3Model", rope() | {"head_dim": 32}),
}
RERANKERS = {
    "bert-reranker": ("BertForSequenceClassification", _BERT | {"num_labels": 1}),
    "xlm-roberta-reranker": ("XLMRobertaForSequenceClassification", _ROBERTA | {"num_labels": 3}),
    "modern-bert-reranker": ("ModernBertForSequenceClassification", _MODERN | {"num_labels": 1}),
    "modern-bert-mean-reranker": ("ModernBertForSequenceClassification", _MODERN | {"classifier_pooling": "mean"}),
}

# llama.cpp reads no window for these architectures, and none of YaRN's finer settings.
DIFFERENT_THERE = {"mistral", "qwen2-window"}
