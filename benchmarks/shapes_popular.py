"""Writes GGUF files with random weights in the shapes of LFM2, Granite 4, Llama 4, North, MiMo-V2 and Step 3.5.

All but LFM2 keep a few layers and a share of the vocabulary, and the large ones only some of their experts.

python benchmarks/shapes_popular.py FOLDER [--shapes NAME ...]
"""

import numpy as np
from shapes import Shape, attention, experts, ffn, head_settings, main, norms


def expert_settings(count: int, used: int, inner: int) -> dict:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": inner}


def lfm2() -> Shape:
    width, inner, heads = 1024, 4608, (16, 8, 64)
    common = ffn(width, inner) | norms(width, "attn", "ffn")
    full = common | attention(width, *heads) | norms(64, "attn_q", "attn_k")
    short = common | {"shortconv.in_proj": (3 * width, width), "shortconv.out_proj": (width, width)}
    short["shortconv.conv.weight"] = np.full((width, 3), 1 / 3)
    attending = [layer in (2, 5, 8, 10, 12, 14) for layer in range(16)]
    settings = head_settings(*heads) | {"feed_forward_length": inner, "shortconv.l_cache": 3, "rope.freq_base": 1e6}
    settings["attention.head_count_kv"] = [8 * attends for attends in attending]
    layers = [full if attends else short for attends in attending]
    return Shape("lfm2", width, 65536, layers, settings, outside=norms(width, "token_embd"))


def granite_hybrid() -> Shape:
    width, heads, states, size = 1536, (12, 4, 128), 48, 128
    mixed = 2 * width + 2 * size
    common = norms(width, "attn", "ffn") | experts(width, 512, 64) | ffn(width, 1024, "_shexp")
    mamba = common | {
        "ssm_in": (2 * width + mixed + states, width),
        "ssm_conv1d": (mixed, 4),
        "ssm_conv1d.bias": (mixed,),
        "ssm_dt.bias": (states,),
        "ssm_a": -np.geomspace(0.01, 1, states)[:, None],
        "ssm_d": np.ones((states, 1)),
        "ssm_norm.weight": np.ones((1, 2 * width)),
        "ssm_out": (width, 2 * width),
    }
    settings = head_settings(*heads) | {
        "attention.head_count_kv": [0] * 5 + [4] + [0] * 4,
        "feed_forward_length": 512,
        "expert_count": 64,
        "expert_used_count": 6,
        "expert_shared_feed_forward_length": 1024,
        "logit_scale": 6.0,
        "residual_scale": 0.22,
        "rope.scaling.finetuned": False,
        "ssm.conv_kernel": 4,
        "ssm.state_size": size,
        "ssm.group_count": 1,
        "ssm.time_step_rank": states,
        "ssm.inner_size": 2 * width,
    }
    layers = [*[mamba] * 5, common | attention(width, *heads), *[mamba] * 4]
    return Shape("granitehybrid", width, 100352 // 4, layers, settings)


def llama4() -> Shape:
    width, inner, heads = 5120, 8192, (40, 8, 128)
    layer = norms(width, "attn", "ffn") | attention(width, *heads) | experts(width, inner, 2)
    settings = head_settings(*heads) | expert_settings(2, 1, inner)
    settings |= {"feed_forward_length": 2 * inner, "interleave_moe_layer_step": 1, "rope.freq_base": 5e5}
    return Shape("llama4", width, 16832, [layer | ffn(width, inner, "_shexp")] * 4, settings, tied=False)


def cohere2moe() -> Shape:
    width, dense, inner, heads = 2048, 3072, 768, (32, 4, 128)
    common = norms(width, "attn") | attention(width, *heads)
    settings = head_settings(*heads) | expert_settings(64, 8, inner)
    settings |= {"feed_forward_length": dense, "leading_dense_block_count": 1, "logit_scale": 1.0}
    settings |= {"attention.sliding_window": 4096, "rope.freq_base": 5e4}
    return Shape(
        "cohere2moe", width, 26752, [common | ffn(width, dense), *[common | experts(width, inner, 64)] * 4], settings
    )


def mimo2() -> Shape:
    width, inner = 4096, 2048
    common = norms(width, "attn", "ffn") | experts(width, inner, 16) | {"exp_probs_b.bias": (16,)}

    def layer(keys: int) -> dict:
        narrow = {"attn_v": (keys * 128, width), "attn_output": (width, 64 * 128)}
        return common | attention(width, 64, keys, 192) | narrow

    settings = head_settings(64, [8, 4], 192) | expert_settings(16, 8, inner)
    settings |= {"attention.value_length": 128, "attention.value_scale": 0.707, "feed_forward_length": 16384}
    settings |= {"attention.sliding_window": 128, "attention.sliding_window_pattern": [True, False]}
    settings |= {"rope.dimension_count": 64, "rope.freq_base": 5e6, "rope.freq_base_swa": 1e4}
    return Shape("mimo2", width, 6400, [layer(8) | {"attn_sinks": (64,)}, layer(4)], settings, tied=False)


def step35() -> Shape:
    width, inner, heads = 4096, 1280, [96, 64]
    common = norms(width, "attn", "ffn") | norms(128, "attn_q", "attn_k") | {"exp_probs_b.bias": (32,)}
    common |= experts(width, inner, 32) | ffn(width, inner, "_shexp")
    layers = [common | attention(width, count, 8, 128) | {"attn_gate": (count, width)} for count in heads]
    settings = head_settings(heads, 8, 128) | expert_settings(32, 8, inner)
    settings |= {"feed_forward_length": 11264, "expert_shared_feed_forward_length": inner, "expert_weights_norm": True}
    settings |= {"attention.sliding_window": 512, "attention.sliding_window_pattern": [True, False]}
    settings |= {"swiglu_clamp_exp": 7.0, "swiglu_clamp_shexp": 16.0, "rope.freq_base": 5e6, "rope.freq_base_swa": 1e4}
    return Shape("step35", width, 5760, layers, settings, tied=False)


SHAPES = {
    "lfm2-350M": lfm2,
    "granite-4-h-tiny-10-layers": granite_hybrid,
    "llama4-scout-4-layers": llama4,
    "north-mini-5-layers": cohere2moe,
    "mimo-v2-flash-2-layers": mimo2,
    "step-3.5-flash-2-layers": step35,
}

if __name__ == "__main__":
    main(SHAPES, __doc__)
