"""Writes GGUF files with random weights in the shapes of real models, for decode.py to time. It needs no network.

The models with experts keep a few layers, and the same share of their vocabulary, so that the head is as large
a part of a step as in the whole model. Weight types are those that llama.cpp's quantizer would choose.

python benchmarks/shapes.py FOLDER [--shapes NAME ...]
"""

import argparse
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from random_weights import DEVIATION, finer, matrix, metadata_for

from plait.formats.gguf_writer import write_gguf
from plait.quant.layouts import F16, F32, MXFP4, Q4_K, Q5_0, Q6_K, Q8_0, Blocks
from plait.quant.tensor import Tensor

# Tensor names, with ".weight" left out, and their shapes. Or whole names, and their values.
Shapes = dict[str, tuple[int, ...] | np.ndarray]


@dataclass(frozen=True)
class Shape:
    architecture: str
    width: int
    vocab: int
    layers: list[Shapes]
    settings: dict
    tied: bool = True
    mix: str = "Q4_K_M"
    outside: Shapes = field(default_factory=dict)  # more tensors that belong to no layer


def norms(width: int, *names: str) -> Shapes:
    return {f"{name}_norm": (width,) for name in names}


def attention(width: int, heads: int, key_heads: int, size: int) -> Shapes:
    keys = (key_heads * size, width)
    return {"attn_q": (heads * size, width), "attn_k": keys, "attn_v": keys, "attn_output": (width, heads * size)}


def head_settings(heads: int, key_heads: int, size: int) -> dict:
    counts = {"attention.head_count": heads, "attention.head_count_kv": key_heads}
    return counts | {"attention.key_length": size, "attention.value_length": size}


def ffn(width: int, inner: int, suffix: str = "", stack: tuple[int, ...] = ()) -> Shapes:
    sizes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {f"ffn_{part}{suffix}": (*stack, *size) for part, size in sizes.items()}


def experts(width: int, inner: int, count: int) -> Shapes:
    return {"ffn_gate_inp": (count, width)} | ffn(width, inner, "_exps", (count,))


def yarn(factor: float) -> dict:
    return {"rope.scaling.type": "yarn", "rope.scaling.factor": factor, "rope.scaling.original_context_length": 4096}


def gemma3() -> Shape:
    width, inner, heads = 1152, 6912, (4, 1, 256)
    layer = attention(width, *heads) | ffn(width, inner) | norms(256, "attn_q", "attn_k")
    layer |= norms(width, "attn", "post_attention", "ffn", "post_ffw")
    settings = {"feed_forward_length": inner, "attention.sliding_window": 512, "rope.freq_base": 1e6}
    return Shape("gemma3", width, 262144, [layer] * 26, settings | head_settings(*heads))


def gemma3n() -> Shape:
    """A third of E2B: its sparse layers, with the same share of its vocabulary."""
    width, inner, heads, count, vocab, side = 2048, 8192, (8, 2, 256), 10, 87296, 256
    layer = attention(width, *heads) | ffn(width, inner) | norms(256, "attn_q", "attn_k")
    layer |= norms(width, "attn", "post_attention", "ffn", "post_ffw", "post", "altup_router", "laurel_post")
    layer |= {"inp_gate": (side, width), "proj": (width, side), "laurel_l": (64, width), "laurel_r": (width, 64)}
    layer |= {"altup_router": (4, width), "altup_predict_coef": (16, 4), "altup_correct_coef": (4, 4)}
    layer["altup_correct_scale"] = (width,)
    outside = {"per_layer_token_embd": (vocab, count * side), "per_layer_model_proj": (count * side, width)}
    outside |= norms(side, "per_layer_proj") | dict.fromkeys(("altup_proj", "altup_unembd_proj"), (3, width, width))
    settings = head_settings(*heads) | {
        "feed_forward_length": inner,
        "attention.sliding_window": 512,
        "attention.shared_kv_layers": 0,
        "activation_sparsity_scale": [1.6448533] * count,
        "rope.freq_base": 1e6,
    }
    return Shape("gemma3n", width, vocab, [layer] * count, settings, outside=outside)


def qwen3() -> Shape:
    width, inner, heads = 1024, 3072, (16, 8, 128)
    layer = attention(width, *heads) | ffn(width, inner) | norms(128, "attn_q", "attn_k") | norms(width, "attn", "ffn")
    settings = {"feed_forward_length": inner, "rope.freq_base": 1e6}
    return Shape("qwen3", width, 151936, [layer] * 28, settings | head_settings(*heads))


def qwen35() -> Shape:
    width, inner, heads, states, size = 1024, 3584, (8, 2, 256), 16, 128
    common = ffn(width, inner) | norms(width, "attn", "post_attention")
    # A gate follows each head's queries.
    full = common | attention(width, *heads) | {"attn_q": (2 * 8 * 256, width)} | norms(256, "attn_q", "attn_k")
    recurrent = common | {
        "attn_qkv": (3 * states * size, width),
        "attn_gate": (states * size, width),
        "ssm_conv1d": (3 * states * size, 4),
        "ssm_alpha": (states, width),
        "ssm_beta": (states, width),
        "ssm_a": (states,),
        "ssm_dt.bias": (states,),
        "ssm_norm": (size,),
        "ssm_out": (width, states * size),
    }
    settings = {
        "feed_forward_length": inner,
        "full_attention_interval": 4,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": size,
        "ssm.group_count": states,
        "ssm.time_step_rank": states,
        "ssm.inner_size": states * size,
    }
    return Shape("qwen35", width, 248320, [recurrent, recurrent, recurrent, full] * 6, settings | head_settings(*heads))


def deepseek2() -> Shape:
    width, dense, inner, heads, rank, size, turned = 2048, 10944, 1408, 16, 512, 128, 64
    common = norms(width, "attn", "ffn") | {
        "attn_q": (heads * (size + turned), width),
        "attn_kv_a_mqa": (rank + turned, width),
        "attn_kv_a_norm": (rank,),
        "attn_k_b": (heads, rank, size),
        "attn_v_b": (heads, size, rank),
        "attn_output": (width, heads * size),
    }
    layers = [common | ffn(width, dense), *[common | experts(width, inner, 64) | ffn(width, 2 * inner, "_shexp")] * 5]
    settings = head_settings(heads, 1, rank) | {
        "attention.key_length": rank + turned,
        "attention.key_length_mla": size + turned,
        "attention.value_length_mla": size,
        "attention.q_lora_rank": 0,
        "attention.kv_lora_rank": rank,
        "feed_forward_length": dense,
        "leading_dense_block_count": 1,
        "expert_count": 64,
        "expert_used_count": 6,
        "expert_shared_count": 2,
        "expert_feed_forward_length": inner,
        "rope.freq_base": 1e4,
        "rope.dimension_count": turned,
        "rope.scaling.yarn_log_multiplier": 0.0707,
    }
    return Shape("deepseek2", width, 102400 * len(layers) // 27 // 64 * 64, layers, settings | yarn(40.0), tied=False)


def gpt_oss() -> Shape:
    width, heads = 2880, (64, 8, 64)
    layer = attention(width, *heads) | experts(width, width, 32)
    layer |= {f"{name}.bias": size[:-1] for name, size in layer.items()}
    layer |= norms(width, "attn", "post_attention") | {"attn_sinks": (64,)}
    settings = head_settings(*heads) | {
        "attention.sliding_window": 128,
        "feed_forward_length": width,
        "expert_count": 32,
        "expert_used_count": 4,
        "expert_feed_forward_length": width,
        "rope.freq_base": 1.5e5,
    }
    vocab = 201088 * 4 // 24 // 64 * 64
    return Shape("gpt-oss", width, vocab, [layer] * 4, settings | yarn(32.0), tied=False, mix="MXFP4")


def deepseek4() -> Shape:
    """V4-Flash's two kinds of compressing layer, with 32 of its 256 experts."""
    width, inner, size, rank, vocab = 4096, 2048, 512, 1024, 129280 * 4 // 43 // 64 * 64

    def shares(name: str, count: int, scales: int) -> Shapes:
        return {f"{name}_fn": (count, 4 * width), f"{name}_base": (count,), f"{name}_scale": (scales,)}

    def compressor(name: str, ratio: int, size: int) -> Shapes:
        wide = 2 * size if ratio == 4 else size
        parts = {"kv": (wide, width), "gate": (wide, width), "ape": (ratio, wide), "norm": (size,)}
        return {f"{name}_compressor_{part}": shape for part, shape in parts.items()}

    common = norms(width, "attn", "ffn") | norms(rank, "attn_q_a") | norms(size, "attn_kv_a")
    common |= (
        shares("hc_attn", 24, 3) | shares("hc_ffn", 24, 3) | experts(width, inner, 32) | ffn(width, inner, "_shexp")
    )
    common |= {"attn_q_a": (rank, width), "attn_q_b": (64 * size, rank), "attn_kv": (size, width), "attn_sinks": (64,)}
    common |= {"attn_output_a": (8 * rank, 8 * size), "attn_output_b": (width, 8 * rank), "exp_probs_b.bias": (32,)}
    indexer = compressor("indexer", 4, 128) | {"indexer.attn_q_b": (64 * 128, rank), "indexer.proj": (64, width)}
    layers = [common | compressor("attn", 4, size) | indexer, common | compressor("attn", 128, size)] * 2
    settings = head_settings(64, 1, size) | {
        "attention.q_lora_rank": rank,
        "attention.sliding_window": 128,
        "attention.output_group_count": 8,
        "attention.output_lora_rank": rank,
        "attention.compress_ratios": [4, 128] * 2,
        "attention.compress_rope_freq_base": 1.6e5,
        "attention.indexer.head_count": 64,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 512,
        "hyper_connection.count": 4,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
        "hash_layer_count": 0,
        "expert_count": 32,
        "expert_used_count": 6,
        "expert_shared_count": 1,
        "expert_feed_forward_length": inner,
        "expert_gating_func": 4,
        "expert_weights_scale": 1.5,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": 10.0,
        "rope.freq_base": 1e4,
        "rope.dimension_count": 64,
    }
    return Shape("deepseek4", width, vocab, layers, settings | yarn(16.0), False, "MXFP4", shares("output_hc", 4, 1))


SHAPES = {
    "gemma3-1B": gemma3,
    "gemma3n-E2B-10-layers": gemma3n,
    "qwen3-0.6B": qwen3,
    "qwen35-0.8B": qwen35,
    "deepseek2-lite-6-layers": deepseek2,
    "gpt-oss-20B-4-layers": gpt_oss,
    "deepseek4-flash-4-layers": deepseek4,
}


def layout_of(name: str, width: int, mix: str, more_bits: bool) -> Blocks:
    if mix == "MXFP4":
        return MXFP4 if "_exps" in name else Q8_0
    wanted, fallback = (Q6_K, Q8_0) if more_bits else (Q4_K, Q5_0)
    return fallback if width % wanted.block else wanted


def tensor(name: str, size: tuple[int, ...] | np.ndarray, mix: str, more_bits: bool) -> Tensor:
    if isinstance(size, np.ndarray):
        return Tensor.of(name, size)
    if name.endswith("ssm_a"):
        # Ling's rates are a column, and positive.
        return Tensor.of(name, np.geomspace(0.01, 1, size[0]).reshape(size) * (1 if size[1:] else -1))
    if ".lora_" in name:
        return matrix(name, F16, *size)
    name = name if name.endswith(".bias") else f"{name}.weight"
    if len(size) == 1 and name.endswith(".weight"):
        return Tensor.of(name, np.ones(size))
    if "conv1d" in name or name.endswith((".bias", "ffn_gate_inp.weight", "_fn.weight", "_ape.weight")):
        deviation = 0.5 if "conv1d" in name else DEVIATION
        return Tensor.of(name, np.random.default_rng(zlib.crc32(name.encode())).normal(0, deviation, size))
    if "altup" in name or "laurel" in name:
        return matrix(name, F32 if "_coef" in name else F16, *size)
    # Rows that stay unlike each other through the layers are routed to different experts, as in a trained model.
    deviation = 2.0 if name == "token_embd.weight" else DEVIATION
    return matrix(name, layout_of(name, size[-1], mix, more_bits), *size, deviation=deviation)


def write(shape: Shape, path: Path) -> None:
    table, count = (shape.vocab, shape.width), len(shape.layers)
    wanted = [("token_embd", table, shape.tied)]
    wanted += [] if any(name.endswith("_norm") for name in shape.outside) else [("output_norm", (shape.width,), False)]
    wanted += [] if shape.tied else [("output", table, True)]
    wanted += [(name, size, False) for name, size in shape.outside.items()]
    for index, layer in enumerate(shape.layers):
        for name, size in layer.items():
            more_bits = finer(index, count) and (name in ("attn_v", "attn_qkv") or name.startswith("ffn_down"))
            wanted.append((f"blk.{index}.{name}", size, more_bits))
    tensors = [tensor(name, size, shape.mix, more_bits) for name, size, more_bits in wanted]
    settings = {
        "block_count": count,
        "context_length": 32768,
        "embedding_length": shape.width,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    metadata = metadata_for(shape.architecture, settings | shape.settings, shape.vocab)
    write_gguf(path, metadata, {made.name: made for made in tensors})


def main(shapes: dict, description: str) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the files go; those already there are kept")
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=list(shapes))
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.shapes:
        shape = shapes[name]()
        path = args.folder / f"random-{name}-{shape.mix}.gguf"
        if not path.exists():
            write(shape, path)
        print(path, flush=True)


if __name__ == "__main__":
    main(SHAPES, __doc__)
