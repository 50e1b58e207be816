"""DeepSeek 4's checkpoints, under the publisher's names or those of transformers' modules."""

from dataclasses import replace
from types import MappingProxyType

import numpy as np

from plait.errors import FileError
from plait.formats.gguf_types import I32
from plait.formats.settings import Settings
from plait.models.blocks.compressed import LONG, SHORT
from plait.models.hf.experts import expert_names, translate_experts
from plait.models.hf.rope import rope_parameters, translate_rope
from plait.models.hf.shared import translate_head, translate_sizes
from plait.models.hf.source import Draft, Source
from plait.models.rows import beside, whole_numbers
from plait.quant.tensor import Tensor

SHARES = ("fn", "base", "scale")
_MATRICES = {"w1": "gate", "w3": "up", "w2": "down"}
_COMPRESSOR = {
    "wkv kv_proj": "kv",
    "wgate gate_proj": "gate",
    "norm kv_norm": "norm",
    "ape position_bias": "ape.weight",
}
# Each key lists a tensor's spellings.
_ATTENTION = {
    "attn_sink sinks": "attn_sinks.weight",
    "wq_a q_a_proj": "attn_q_a",
    "q_norm q_a_norm": "attn_q_a_norm",
    "wq_b q_b_proj": "attn_q_b",
    "wkv kv_proj": "attn_kv",
    "kv_norm norm": "attn_kv_a_norm",
    "wo_a o_a_proj": "attn_output_a",
    "wo_b o_b_proj": "attn_output_b",
    "indexer.wq_b compressor.indexer.q_b_proj": "indexer.attn_q_b",
    "indexer.weights_proj compressor.indexer.scorer.weights_proj compressor.indexer.weights_proj": "indexer.proj",
    **{
        f"{module}.{spelling}": f"{owner}_compressor_{ours}"
        for module, owner in (
            ("compressor", "attn"),
            ("indexer.compressor", "indexer"),
            ("compressor.indexer", "indexer"),
        )
        for spellings, ours in _COMPRESSOR.items()
        for spelling in spellings.split()
    },
}
_FFN = {
    "gate.bias_vl": "exp_probs_b_vl.bias",
    "gate.tid2eid": "ffn_gate_tid2eid.weight",
    **{f"experts.{{}}.{theirs}": f"ffn_{ours}_exps" for theirs, ours in _MATRICES.items()},
    **{f"shared_experts.{theirs}": f"ffn_{ours}_shexp" for theirs, ours in _MATRICES.items()},
}
_LAYER = {
    "attn_norm input_layernorm": "attn_norm",
    "ffn_norm post_attention_layernorm": "ffn_norm",
    **{f"hc_{s}_{part} {s}_hc.{part}": f"hc_{s}_{part}.weight" for s in ("attn", "ffn") for part in SHARES},
    **{f"{m}.{name}": ours for m in ("attn", "self_attn") for key, ours in _ATTENTION.items() for name in key.split()},
    **{f"{module}.{name}": ours for module in ("ffn", "mlp") for name, ours in _FFN.items()},
    # Only an MTP head has these.
    **{part: f"nextn.{part}" for part in ("e_proj", "h_proj")},
    **{f"hc_head_{part}": f"nextn.output_hc_{part}" for part in SHARES},
    "norm": "nextn.shared_head_norm",
    "emb.tok_emb embed": "nextn.embed_tokens",
    "head": "nextn.shared_head_head",
}
_MODEL = {
    "embed embed_tokens": "token_embd",
    "norm": "output_norm",
    "head lm_head": "output",
    **{f"hc_head_{part} hc_head.hc_{part}": f"output_hc_{part}.weight" for part in SHARES},
}
_NAMES = MappingProxyType(
    {name: ours for key, ours in _MODEL.items() for name in key.split()}
    | {f"layers.{{}}.{name}": f"blk.{{}}.{ours}" for key, ours in _LAYER.items() for name in key.split()}
    | {**expert_names(), **expert_names("layers.{}.ffn")}
)
# A key in config.json -> its name in GGUF, and what transformers assumes.
_COUNTS = MappingProxyType(
    {
        "q_lora_rank": ("attention.q_lora_rank", 1024),
        "sliding_window": ("attention.sliding_window", 128),
        "o_groups": ("attention.output_group_count", 8),
        "o_lora_rank": ("attention.output_lora_rank", 1024),
        "index_n_heads": ("attention.indexer.head_count", 64),
        "index_head_dim": ("attention.indexer.key_length", 128),
        "index_topk": ("attention.indexer.top_k", 512),
        "hc_mult": ("hyper_connection.count", 4),
        "hc_sinkhorn_iters": ("hyper_connection.sinkhorn_iterations", 20),
    }
)
_DEFAULTS = MappingProxyType(
    {key: default for key, (_, default) in _COUNTS.items()}
    | {"head_dim": 512, "num_key_value_heads": 1, "n_shared_experts": 1, "routed_scaling_factor": 1.5}
    | {"norm_topk_prob": True, "rope_theta": 10_000, "compress_rope_theta": 160_000}
)
_RATIOS = MappingProxyType(
    {"sliding_attention": 0, "compressed_sparse_attention": SHORT, "heavily_compressed_attention": LONG}
)


def _ratios(config: Settings, layers: int) -> list[int]:
    rates = config.section("compress_rates")
    for kind, ratio in _RATIOS.items():
        rates.expect(kind, ratio)
    config.expect("compress_rate_csa", SHORT)
    config.expect("compress_rate_hca", LONG)
    if "layer_types" not in config:
        usual = [SHORT if i > 2 and i % 2 else LONG for i in range(layers)]
        return config.items("compress_ratios", int, usual)[:layers]
    if set(kinds := config.items("layer_types", str, count=layers)) - _RATIOS.keys():
        config.malformed("layer_types", f"one of {', '.join(_RATIOS)} for each layer", sorted(set(kinds)))
    return [_RATIOS[kind] for kind in kinds]


def _hash_layers(config: Settings, layers: int) -> int:
    if "mlp_layer_types" not in config:
        return min(config.integer("num_hash_layers", 3, low=0), layers)
    kinds = config.items("mlp_layer_types", str, count=layers)
    if kinds != ["hash_moe"] * (count := kinds.count("hash_moe")) + ["moe"] * (layers - count):
        config.malformed("mlp_layer_types", "hash_moe for the first layers, and moe for the rest", kinds)
    return count


def _translate_rope(draft: Draft) -> None:
    """The scaling is that of the layers that compress. It changes no magnitude."""
    config, settings = draft.config, draft.settings
    parameters = rope_parameters(config)
    main, compress = parameters.section("main"), parameters.section("compress")
    main.expect("rope_type", "default")
    scaling = compress if compress.values else parameters
    scaling.expect("rope_type" if "rope_type" in scaling else "type", "default", "linear", "yarn")
    scaling.expect("attention_factor", 1)
    turned = config.integer("qk_rope_head_dim", 0, low=0) / settings["attention.key_length"]
    translate_rope(draft, scaling, partial=turned or 1 / 8)
    settings.pop("rope.scaling.attn_factor", None)
    settings["rope.freq_base"] = main.number("rope_theta", config.number("rope_theta"))
    settings["attention.compress_rope_freq_base"] = compress.number("rope_theta", config.number("compress_rope_theta"))


def _translate_head(draft: Draft, name: str) -> None:
    tensors = draft.tensors
    halves = [tensors.pop(f"{name}.{part}.weight", None) for part in ("e_proj", "h_proj")]
    if all(halves):
        draft.add(f"{name}.eh_proj.weight", beside(*filter(None, halves)))
    # GGUF has no names for these small tensors, and llama.cpp refuses unknown ones, so they are kept as settings.
    for key in (f"{name}.output_hc_{part}" for part in SHARES):
        if key in tensors:
            draft.settings[key] = tensors.pop(key).floats().ravel()


def _translate(draft: Draft) -> None:
    config, settings, tensors = draft.config, draft.settings, draft.tensors
    config.expect("hidden_act", "silu")
    config.expect("topk_method", "noaux_tc")
    # transformers ignores this setting, and DeepSeek's own code does not.
    config.expect("norm_topk_prob", True)
    translate_sizes(draft, config.integer("moe_intermediate_size"))
    _translate_rope(draft)
    translate_head(draft)
    translate_experts(draft)
    layers = settings["block_count"]
    heads = sorted({name.rpartition(".nextn.")[0] for name in tensors if ".nextn." in name})
    settings.update({ours: config.integer(theirs) for theirs, (ours, _) in _COUNTS.items()})
    settings |= {
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        "attention.compress_ratios": _ratios(config, layers) + [0] * len(heads),
        "hyper_connection.epsilon": config.number("hc_eps", 1e-6),
        "hash_layer_count": _hash_layers(config, layers),
        "expert_gating_func": config.choice(
            "scoring_func", {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}, "sqrtsoftplus"
        ),
        "swiglu_clamp_exp": config.number("swiglu_limit", 10),
        "embedding_length_out": settings["embedding_length"] * settings["hyper_connection.count"],
    }
    for head in heads:
        _translate_head(draft, f"{head}.nextn")
    for name in [name for name in tensors if name.endswith("ffn_gate_inp.bias")]:
        draft.add(name.replace("ffn_gate_inp", "exp_probs_b"), tensors.pop(name))
    for layer in range(settings["hash_layer_count"]):
        tensors.pop(f"blk.{layer}.exp_probs_b.bias", None)
        if table := tensors.get(name := f"blk.{layer}.ffn_gate_tid2eid.weight"):
            tensors[name] = _as_int32(table)


def _as_int32(table: Tensor) -> Tensor:
    numbers = whole_numbers(table)
    raw = numbers.astype(np.int32).reshape(-1, table.width)
    if not np.array_equal(raw.ravel(), numbers.ravel()):
        raise FileError(f"tensor {table.name} names an expert that does not exist")
    return replace(table, layout=I32, read=lambda start, stop: raw[start:stop].view(np.uint8))


def _further(name: str, config: Settings) -> str | None:
    kind, _, rest = name.partition(".")
    number, _, rest = rest.partition(".")
    if kind != "mtp" or not (number.isdecimal() and len(number) < 5):
        return None
    return f"layers.{config.integer('num_hidden_layers') + int(number)}.{rest}"


# The vision side's tensors are left out. So is a DSpark drafter, which some checkpoints have in an MTP head's place.
_VISION = r"(vision\.|aligner\.|image_).*"
_WITH_MTP = Source("deepseek_v4", _NAMES, _translate, _DEFAULTS, ignored=_VISION, further=_further)
SOURCES = (
    replace(
        _WITH_MTP, ignored=rf"{_VISION}|mtp\..*", further=None, applies=lambda config: "dspark_block_size" in config
    ),
    _WITH_MTP,
)
