"""The names and settings of Qwen4-Exp."""

from dataclasses import replace
from types import MappingProxyType

import numpy as np

from plait.errors import FileError, UnsupportedError
from plait.formats.settings import Settings
from plait.models.blocks.gated_streams import RANK
from plait.models.blocks.ngrams import TABLE
from plait.models.families.qwen import translate_qwen_experts
from plait.models.families.qwen_hybrid import further_name, translate_hybrid
from plait.models.hf.experts import expert_names
from plait.models.hf.norms import add_one
from plait.models.hf.recurrent import recurrent_names
from plait.models.hf.rope import translate_sections
from plait.models.hf.shared import DECODER_NAMES
from plait.models.hf.source import Draft, Source
from plait.models.rows import beside, cut
from plait.quant.tensor import Tensor

# plait's own key, for a model whose DeltaNet results are gated by a SiLU, and not by a sigmoid.
GATE = "ssm.output_gate"

_MIXER = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_CONNECTION = {**_MIXER, "block_inject_weight": "inject"}
_CONSTANTS = {
    "layer_multipliers": "layer_multipliers",
    "ngram_heads_vocab_sizes": "head_vocab_sizes",
    "ngram_heads_offsets": "head_offsets",
}
_IN_LAYER = {
    **{f"attn_hyper_connection.{theirs}": f"hc_attn_{ours}" for theirs, ours in _CONNECTION.items()},
    **{f"mlp_hyper_connection.{theirs}": f"hc_ffn_{ours}" for theirs, ours in _CONNECTION.items()},
    **{f"hyper_connection_mixer.{theirs}": f"nextn.hc_head_{ours}" for theirs, ours in _MIXER.items()},
    **{f"fc_{part}": f"nextn.fc_{part}" for part in ("embedding", "hidden")},
    **{f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"},
    "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
    **{f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")},
    **{f"ple.{part}": f"ple_{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    **{f"ple.ple_embedding.{theirs}": f"ple.{ours}" for theirs, ours in _CONSTANTS.items()},
    "ple.ple_embedding.ngram_embedding": "ple_table",
}
_NAMES = MappingProxyType(
    {
        **DECODER_NAMES,
        **expert_names(),
        **recurrent_names("layers.{}.linear_attn"),
        **{f"layers.{{}}.{theirs}": f"blk.{{}}.{ours}" for theirs, ours in _IN_LAYER.items()},
        **{f"hyper_connection_mixer.{theirs}": f"output_hc_{ours}" for theirs, ours in _MIXER.items()},
    }
)


def _take(draft: Draft, name: str) -> Tensor:
    if name not in draft.tensors:
        raise FileError(f"tensor {name} is missing")
    return draft.tensors.pop(name)


def _translate_indexer(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    config.expect("indexer_kv_heads", 1)
    heads, size, ratio = (config.integer(f"indexer_{key}") for key in ("n_heads", "head_dim", "compress_ratio"))
    settings["attention.indexer.head_count"], settings["attention.indexer.key_length"] = heads, size
    settings["attention.indexer.top_k"] = config.integer("indexer_budget")
    layers = range(settings["block_count"])
    settings["attention.compress_ratios"] = [0 if f"blk.{i}.ssm_a" in draft.tensors else ratio for i in layers]
    for name, both in list(draft.tensors.items()):
        # A shape that does not fit is refused when the model is built.
        if name.endswith(".indexer.qk_proj.weight") and both.shape[:-1] == ((heads + 1) * size,):
            del draft.tensors[name]
            draft.add(name.replace("qk_proj", "q_proj"), cut(both, 0, heads * size))
            draft.add(name.replace("qk_proj", "k_proj"), cut(both, heads * size, size))


def _translate_ngrams(draft: Draft, layer: int) -> None:
    config, settings, name = draft.config, draft.settings, f"blk.{layer}.ple"
    table, weight = _take(draft, f"{name}_table.weight"), _take(draft, f"{name}_conv1d.weight")
    draft.add(f"{TABLE}.weight", table)
    draft.add(weight.name, replace(weight, shape=(weight.rows, weight.width)))
    ends = config.get("eos_token_id")
    first = Settings({"eos_token_id": ends[0] if ends and isinstance(ends, list) else ends}, config.label)
    settings.update(
        {
            "ple.layers": [layer],
            "ple.ngram_size": config.integer("ngram_size", 3),
            "ple.heads_per_ngram": config.integer("heads_per_ngram", 8),
            "ple.conv_kernel": config.integer("ple_conv_kernel_size", 4),
            "ple.eos_token_id": first.integer("eos_token_id", low=0),
            "embedding_length_per_layer_input": table.width,
        }
    )
    if "image_token_id" in config:
        settings["ple.image_token_id"] = config.integer("image_token_id", low=0)
    for key in _CONSTANTS.values():
        # GGUF keeps these among its settings, as they need all their 64 bits.
        tensor = _take(draft, f"{name}.{key}")
        if tensor.layout.name != "I64" or len(tensor.shape) != 1 or tensor.width > 1024:
            raise FileError(f"tensor {tensor.name} must be a short vector of I64")
        settings[f"ple.{key}"] = tensor.read(0, 1).view(np.uint64).ravel()


def translate(draft: Draft) -> None:
    config, settings = draft.config, draft.settings
    if config.choice("output_gate_type", {"sigmoid": False, "silu": True}, "silu"):
        settings[GATE] = "silu"
    translate_hybrid(draft, partial=1.0)
    translate_sections(draft, [11, 11, 10])
    translate_qwen_experts(draft)
    add_one(draft, r".*\.ple_norm_.*")
    settings["hyper_connection.count"] = config.integer("hc_count", 4, low=2)
    settings[RANK] = config.integer("hc_lowrank", 320)
    _translate_indexer(draft)
    if len(layers := set(config.items("ple_layer_ids", int, []))) > 1:
        raise UnsupportedError(f"{config.label}ple_layer_ids names several layers, and only one is supported")
    # A head in a folder of its own has no n-grams.
    if layers and any(name.startswith("blk.0.") for name in draft.tensors):
        _translate_ngrams(draft, layers.pop() - 1)
    for name in [name for name in draft.tensors if name.endswith(".nextn.fc_embedding.weight")]:
        both = beside(_take(draft, name), _take(draft, name.replace("embedding", "hidden")))
        draft.add(name.replace("fc_embedding", "eh_proj"), both)


_DEFAULTS = MappingProxyType({"rope_theta": 10_000, "head_dim": 256, "intermediate_size": 512})
SOURCES = tuple(
    Source(
        name, _NAMES, translate, _DEFAULTS | more, r"(model\.)?(language_model\.)?", r"visual\..*", further=further_name
    )
    for name, more in (("qwen4_exp", {"image_token_id": 248056}), ("qwen4_exp_text", {}))
)
