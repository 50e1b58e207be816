"""MiniCPM-V, and Youtu."""

from importlib import import_module
from types import SimpleNamespace

from tests.recipes import FIRST_MARKER, Seeing, hybrid, latent, rope

_SIGLIP = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
    "layer_norm_eps": 0.01,
}
# llama.cpp takes the position table to be 70 patches square.
_TOWER = {"vision_config": _SIGLIP | {"image_size": 70 * 4}, "image_token_id": FIRST_MARKER}
_MARKS = {
    f"{name}_{end}_token": f"<{slash}{name}>"
    for name in ("image", "slice", "image_id")
    for end, slash in (("start", ""), ("end", "/"))
}
_RESAMPLED = rope() | _TOWER | {"query_num": 6}
_V46 = _TOWER | {"text_config": hybrid.DECODERS["qwen35"][1]["text_config"], "insert_layer_id": 0}
_YOUTU = rope() | {
    key: value for key, value in latent.DECODERS["deepseek-v3"][1].items() if key.endswith(("_rank", "_dim"))
}
_YOUTU |= {"num_key_value_heads": 4, "rms_norm_eps": 1e-6}
_WINDOWS = _SIGLIP | {"num_hidden_layers": 3, "window_size": 24, "fullatt_block_indexes": [1]}

DECODERS = {
    "minicpmv2.6": ("tests.references.minicpm:MiniCpm26", _RESAMPLED | {"version": 2.6}),
    "minicpmv4.5": ("tests.references.minicpm:MiniCpm45", _RESAMPLED | {"version": 4.5, "head_dim": 64}),
    "minicpmv4.6": ("MiniCPMV4_6ForConditionalGeneration", _V46, hybrid.remember_long),
    "youtu": ("YoutuForCausalLM", _YOUTU),
    "youtu-vl": (
        "tests.references.youtu_vl:YoutuVl",
        _YOUTU | {"vision_config": _WINDOWS, "image_token_id": FIRST_MARKER},
    ),
}


def _processor_46(tokenizer):
    import transformers

    class Stills(transformers.MiniCPMV4_6Processor):
        def check_argument_for_proper_class(self, name, argument):
            """The video processor would need torchvision."""

    slicer = transformers.MiniCPMV4_6ImageProcessorPil(patch_size=4, scale_resolution=48, image_std=[0.2, 0.3, 0.4])
    return Stills(slicer, SimpleNamespace(slice_mode=False, downsample_mode="16x"), tokenizer)


# The first is cut into two rows of slices, and the second is enlarged.
_SIZES = {"sizes": ((130, 90), (20, 41)), "peer_size": (48, 48)}
# Two of the resampler's heads. llama.cpp gives its norms the tower's epsilon, where the publisher always takes this.
_WIDE = {"hidden_size": 256, "vision_config": _TOWER["vision_config"] | {"layer_norm_eps": 1e-6}}
VISION = {
    "minicpmv-wide": Seeing(
        (DECODERS["minicpmv2.6"][0], DECODERS["minicpmv2.6"][1] | _WIDE),
        ("<unk>", *_MARKS.values()),
        lambda tokenizer: import_module("tests.references.minicpm").processor(4, 6, 48, tokenizer),
        **_SIZES,
    ),
    "minicpmv4.6": Seeing(
        DECODERS["minicpmv4.6"],
        ("<|image_pad|>", "<|video_pad|>", *_MARKS.values()),
        _processor_46,
        tokenizer={
            "pad_token": "<|endoftext|>",
            "extra_special_tokens": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", **_MARKS},
        },
        **_SIZES,
    ),
    "youtu-vl": Seeing(
        DECODERS["youtu-vl"],
        ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
        lambda tokenizer: import_module("tests.references.youtu_vl").processor(4, tokenizer),
        peer_size=(56, 40),
    ),
}
