"""Like shapes.py, for CogVLM and Granite Switch.

The first token of decode.py's prompt is a control token in the "adapted" file. The "base" file meets none.

python benchmarks/shapes_by_row.py FOLDER [--shapes NAME ...]
"""

from functools import partial

import numpy as np
from shapes import Shape, attention, ffn, head_settings, main, norms


def cogvlm() -> Shape:
    width, inner, layers = 4096, 11008, 4
    text = {"attn_qkv": (3 * width, width), "attn_output": (width, width)} | ffn(width, inner)
    visual = {f"vis_{name.removeprefix('ffn_')}": size for name, size in text.items()}
    settings = head_settings(32, 32, 128) | {"feed_forward_length": inner}
    layer = text | visual | norms(width, "attn", "ffn")
    return Shape("cogvlm", width, 32000 * layers // 32 // 64 * 64, [layer] * layers, settings, tied=False)


def granite_switch(adapted: bool) -> Shape:
    width, inner, heads, layers, count, rank = 2560, 8192, (40, 8, 64), 6, 12, 32
    vocab = 100352 * layers // 40 // 64 * 64
    layer = {"attn_qkv": (width + 2 * 8 * 64, width), "attn_output": (width, width)} | ffn(width, inner)
    for name, (outputs, inputs) in (attention(width, *heads) | ffn(width, inner)).items():
        layer |= {f"{name}.lora_a": (count + 1, rank, inputs), f"{name}.lora_b": (count + 1, outputs, rank)}
    prompt = np.random.default_rng(0).integers(vocab, size=4096).tolist()
    unseen = sorted(set(range(vocab)) - set(prompt))
    settings = head_settings(*heads) | {
        "feed_forward_length": inner,
        "logit_scale": 10.0,
        "adapters.count": count,
        "adapters.lora_rank": rank,
        "adapters.token_ids_activate": (prompt[:adapted] + unseen)[:count],
        "adapters.token_ids_substitute": [0] * count,
    }
    return Shape("graniteswitch", width, vocab, [layer | norms(width, "attn", "ffn")] * layers, settings)


SHAPES = {
    "cogvlm-4-layers": cogvlm,
    "granite-switch-3B-6-layers-base": partial(granite_switch, False),
    "granite-switch-3B-6-layers-adapted": partial(granite_switch, True),
}

if __name__ == "__main__":
    main(SHAPES, __doc__)
