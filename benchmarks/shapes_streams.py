"""Like shapes.py, for Ling 3, GLM-5.3-Flash and Qwen3.8-Flash-Next: three recurrent layers and one with attention.

Each keeps a few of its experts, and uses as many for a row as the whole model does. The small matrices that
llama.cpp's quantizer leaves as floats are quantized here too.

python benchmarks/shapes_streams.py FOLDER [--shapes NAME ...]
"""

import numpy as np
from shapes import Shape, Shapes, attention, experts, ffn, head_settings, main, norms

SIZE, LATENT, STREAMS = 128, 512, 4


def mixture(width: int, inner: int, count: int) -> Shapes:
    return experts(width, inner, count) | ffn(width, inner, "_shexp")


def routing(inner: int, count: int, used: int) -> dict:
    widths = dict.fromkeys(("feed_forward_length", "expert_feed_forward_length"), inner)
    return widths | {"expert_count": count, "expert_used_count": used}


def indexing(heads: int) -> dict:
    return {
        f"attention.indexer.{key}": n for key, n in {"head_count": heads, "key_length": SIZE, "top_k": 2048}.items()
    }


def kda(width: int, heads: int) -> Shapes:
    filters = {f"ssm_conv1d_{part}": (heads * SIZE, 1, 4) for part in "qkv"}
    rest = {"ssm_beta": (heads, width), "ssm_dt.bias": (heads * SIZE,), "ssm_norm": (SIZE,)}
    return attention(width, heads, heads, SIZE) | filters | rest


def latent(width: int, heads: int, size: int, turned: int) -> Shapes:
    matrices = {"attn_k_b": (heads, LATENT, size), "attn_v_b": (heads, size, LATENT)}
    ends = {"attn_kv_a_mqa": (LATENT + turned, width), "attn_output": (width, heads * size)}
    return matrices | ends | norms(LATENT, "attn_kv_a")


def kda_settings(heads: int, size: int, turned: int) -> dict:
    return head_settings(heads, 1, LATENT) | {
        "attention.head_count_kv": [0, 0, 0, 1],
        "attention.key_length": LATENT + turned,
        "attention.key_length_mla": size + turned,
        "attention.value_length_mla": size,
        "attention.kv_lora_rank": LATENT,
        "rope.dimension_count": turned,
        "ssm.conv_kernel": 4,
        "kda.head_dim": SIZE,
        "kda.gate_lower_bound": -5.0,
        "leading_dense_block_count": 0,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
    }


def ling() -> Shape:
    width, heads, inner, count = 2560, 32, 768, 32
    common = norms(width, "attn", "ffn") | mixture(width, inner, count) | {"exp_probs_b.bias": (count,)}
    gates = dict.fromkeys(("ssm_f_a", "ssm_g_a"), (heads * SIZE, width)) | {"ssm_a": (heads, 1)}
    full = latent(width, heads, SIZE, 64) | {"attn_q": (heads * (SIZE + 64), width), "attn_gate": (heads, width)}
    layers = [*[common | kda(width, heads) | gates] * 3, common | full]
    settings = kda_settings(heads, SIZE, 64) | routing(inner, count, 8)
    return Shape("bailingmoe3", width, 157184 * 4 // 42 // 64 * 64, layers, settings, tied=False)


def glm() -> Shape:
    width, heads, inner, count, size, rank, group = 4096, 64, 2048, 16, 256, 1536, 16
    common = norms(width, "attn", "ffn") | mixture(width, inner, count) | {"exp_probs_b.bias": (count,)}
    for name in ("hc_attn", "hc_ffn"):
        common |= {f"{name}_fn": (24, STREAMS * width), f"{name}_base": (24,), f"{name}_scale": (3,)}
    gates = {"ssm_a": (heads,)}
    for name in ("ssm_f", "ssm_g"):
        gates |= {f"{name}_a": (SIZE, width), f"{name}_b": (heads * SIZE, SIZE)}
    full = (
        latent(width, heads, size, 0)
        | norms(rank, "attn_q_a")
        | {
            "attn_q_a": (rank, width),
            "attn_q_b": (heads * size, rank),
            "indexer.attn_q_b": (32 * SIZE, rank),
            "indexer.attn_k": (SIZE, width),
            "indexer.k_norm": (SIZE,),
            "indexer.k_norm.bias": (SIZE,),
            "indexer.proj": (32, width),
            "indexer_compressor_gate": (SIZE, width),
            "indexer_compressor_ape": (group, SIZE),
        }
    )
    settings = (
        kda_settings(heads, size, 0)
        | routing(inner, count, 8)
        | indexing(32)
        | {
            "attention.q_lora_rank": rank,
            "attention.indexer.kpool": group,
            "hyper_connection.count": STREAMS,
            "hyper_connection.sinkhorn_iterations": 20,
            "hyper_connection.epsilon": 1e-6,
            "swiglu_clamp_exp": 10.0,
        }
    )
    layers = [*[common | kda(width, heads) | gates] * 3, common | full]
    return Shape("glm5-next", width, 154880 * 4 // 45 // 64 * 64, layers, settings, tied=False)


def qwen() -> Shape:
    width, inner, count, rank, keys, values, heads, rows = 2560, 640, 32, 320, 16, 48, (24, 2, 256), 10007
    wide, mixed = STREAMS * width, (2 * keys + values) * SIZE

    def mixer(name: str) -> Shapes:
        return {f"{name}_norm": (wide,), f"{name}_down": (rank, wide), f"{name}_up": (wide, rank)}

    common = mixture(width, inner, count) | {"ffn_gate_inp_shexp": (width,)}
    for name in ("hc_attn", "hc_ffn"):
        common |= mixer(name) | {f"{name}_inject": (STREAMS, wide)}
    recurrent = common | norms(SIZE, "ssm") | {"attn_qkv": (mixed, width), "attn_gate": (values * SIZE, width)}
    recurrent |= {"ssm_conv1d": (mixed, 4), "ssm_out": (width, values * SIZE)}
    recurrent |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (values, width)) | dict.fromkeys(
        ("ssm_a", "ssm_dt.bias"), (values,)
    )
    ngrams = {"ple_key": (wide, width), "ple_value": (width, width), "ple_conv1d": (wide, 4)}
    ngrams |= {f"ple_norm_{part}": (wide,) for part in ("key", "query", "conv")}
    full = common | attention(width, *heads) | {"attn_q": (2 * 24 * 256, width)} | norms(256, "attn_q", "attn_k")
    full |= {"indexer.q_proj": (4 * SIZE, width), "indexer.k_proj": (SIZE, width)} | norms(
        SIZE, "indexer.q", "indexer.k"
    )
    settings = (
        head_settings(*heads)
        | routing(inner, count, 10)
        | indexing(4)
        | {
            "attention.compress_ratios": [0, 0, 0, 4],
            "expert_shared_feed_forward_length": inner,
            "hyper_connection.count": STREAMS,
            "hyper_connection.low_rank": rank,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.state_size": SIZE,
            "ssm.group_count": keys,
            "ssm.time_step_rank": values,
            "ssm.inner_size": values * SIZE,
            "embedding_length_per_layer_input": width // 16,
            "ple.layers": [1],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": 8,
            "ple.conv_kernel": 4,
            "ple.eos_token_id": 0,
            "ple.layer_multipliers": np.uint64([3**25, 5**17, 7**14]),
            "ple.head_vocab_sizes": np.full(16, rows, np.uint64),
            "ple.head_offsets": np.arange(0, 16 * rows, rows, np.uint64),
        }
    )
    outside = mixer("output_hc") | {"per_layer_token_embd": (16 * rows, width // 16)}
    layers = [recurrent, recurrent | ngrams, recurrent, full]
    return Shape("qwen4exp", width, 248320 * 4 // 48 // 64 * 64, layers, settings, tied=False, outside=outside)


if __name__ == "__main__":
    main({"ling3-flash-4-layers": ling, "glm5.3-flash-4-layers": glm, "qwen3.8-flash-4-layers": qwen}, __doc__)
