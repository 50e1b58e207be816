"""Small random checkpoints, built by transformers. Every weight is random, so a dropped term shows."""

import copy
import string
from functools import cached_property

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from plait.convert import convert
from plait.formats import open_checkpoint
from plait.models import describe

VOCAB = 320
WIDTH = 128
LAYERS = 3
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 160,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
_DECODER = {**_SIZES, "num_key_value_heads": 2, "rms_norm_eps": 0.01, "bos_token_id": None, "eos_token_id": 2}
_BERT = {**_SIZES, "layer_norm_eps": 0.01}
_ROBERTA = {**_BERT, "type_vocab_size": 1, "pad_token_id": 1}
_MODERN = {**_SIZES, "norm_eps": 0.01, "local_attention": 16, "num_hidden_layers": 4}
_MODERN |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0)
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}


def _rope(kind="default", **more):
    return {**_DECODER, "rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **more}}


def _vision(sections, vision, **text):
    # llama.cpp reads no epsilon for qwen2vl, so it must be too small to matter.
    text |= _rope(mrope_section=sections) | {"rms_norm_eps": 1e-6}
    return {"text_config": text, "vision_config": {"depth": 1, "hidden_size": 32, "num_heads": 2, **vision}}


_DEEPSTACK = {"intermediate_size": 32, "deepstack_visual_indexes": [0]}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}

# Name -> the class in transformers, and its config.
DECODERS = {
    "llama": ("LlamaForCausalLM", _rope()),
    "llama-biases": ("LlamaForCausalLM", _rope("linear", factor=3.0) | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("LlamaForCausalLM", _rope("llama3", **_LLAMA3) | {"tie_word_embeddings": True, "head_dim": 64}),
    "mistral": ("MistralForCausalLM", _rope() | {"sliding_window": 24}),
    "qwen2": ("Qwen2ForCausalLM", _rope("yarn", **_YARN)),
    "qwen2-window": ("Qwen2ForCausalLM", _rope("yarn", beta_fast=8, truncate=False, **_YARN) | _QWEN_WINDOW),
    "qwen3": ("Qwen3ForCausalLM", _rope("yarn", attention_factor=0.8, **_YARN) | {"head_dim": 64}),
    "qwen2vl": ("Qwen2VLForConditionalGeneration", _vision([4, 6, 6], {"embed_dim": 32})),
    "qwen2.5vl": ("Qwen2_5_VLForConditionalGeneration", _vision([2, 9, 5], {"intermediate_size": 32})),
    "qwen3vl": ("Qwen3VLForConditionalGeneration", _vision([6, 5, 5], _DEEPSTACK, head_dim=32)),
    "qwen3vl-uneven": ("Qwen3VLForConditionalGeneration", _vision([8, 5, 3], _DEEPSTACK, head_dim=32)),
}
EMBEDDERS = {
    "bert": ("BertModel", _BERT),
    "roberta": ("RobertaForMaskedLM", _ROBERTA),
    "xlm-roberta": ("XLMRobertaModel", _ROBERTA),
    "nomic-bert": ("NomicBertModel", _BERT),
    "modern-bert": ("ModernBertForMaskedLM", _MODERN),
    "qwen3-embedder": ("Qwen3Model", _rope() | {"head_dim": 32}),
}
RERANKERS = {
    "bert-reranker": ("BertForSequenceClassification", _BERT | {"num_labels": 1}),
    "xlm-roberta-reranker": ("XLMRobertaForSequenceClassification", _ROBERTA | {"num_labels": 3}),
    "modern-bert-reranker": ("ModernBertForSequenceClassification", _MODERN | {"num_labels": 1}),
    "modern-bert-mean-reranker": ("ModernBertForSequenceClassification", _MODERN | {"classifier_pooling": "mean"}),
}
RECIPES = DECODERS | EMBEDDERS | RERANKERS


def _byte_level_tokenizer():
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ("Ġ", "a")]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return backend, {"eos_token": "<|im_end|>", "chat_template": CHATML}


def _word_piece_tokenizer():
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "pad", "cls", "sep", "mask")}
    letters = string.ascii_lowercase + string.digits
    pieces = [*special.values(), *letters, *string.punctuation, *(f"##{letter}" for letter in letters), "the"]
    backend = tokenizers.Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.decoder = decoders.WordPiece()
    return backend, special


def save_tiny(name, folder, *, dtype="float32", seed=0, max_shard_size="1GB", **config):
    """Save a recipe's model and a tokenizer. The model comes back in float32, with the weights that were saved."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    class_name, settings = RECIPES[name]
    kind = getattr(transformers, class_name)
    model = kind(kind.config_class(**copy.deepcopy(settings | config), attn_implementation="eager")).eval()
    model.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for label, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 1:
            weight.copy_(0.3 * noise + (not label.endswith("bias")))
        else:
            weight.copy_(noise * (0.5 if "embed" in label else weight.shape[-1] ** -0.5))
    copy.deepcopy(model).to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    for weight in model.parameters():
        weight.copy_(weight.to(getattr(torch, dtype)))
    backend, options = _word_piece_tokenizer() if "bert" in name else _byte_level_tokenizer()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options).save_pretrained(folder)
    return model


class Tiny:
    """A saved recipe. Tests share these, so copy the folder before changing it."""

    def __init__(self, name, folder, **options):
        self.folder = folder
        self.model = save_tiny(name, folder, **options)

    @cached_property
    def description(self):
        return describe(open_checkpoint(self.folder))

    @cached_property
    def gguf(self):
        """The model as an F32 file."""
        path = self.folder.with_name(f"{self.folder.name}.gguf")
        convert(self.folder, path, "F32")
        return path


def nmse(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    return np.sum((found - expected) ** 2) / np.sum(expected**2)
