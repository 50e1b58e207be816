"""Qwen-VL and GLM-4V, which lay a picture of any shape out as a grid."""

from tests.recipes import FIRST_MARKER, WIDTH, Seeing, rope

_ENCODER = {"depth": 3, "num_heads": 2, "intermediate_size": 96, "out_hidden_size": WIDTH}
# Heads are as wide as the published models'.
_QWEN2 = {"depth": 3, "num_heads": 2, "embed_dim": 160, "hidden_size": WIDTH, "mlp_ratio": 2}
_QWEN25 = _ENCODER | {"depth": 4, "hidden_size": 160, "intermediate_size": 108, "fullatt_block_indexes": [1, 3]}
QWEN35 = _ENCODER | {"hidden_size": 288, "num_heads": 4, "num_position_embeddings": 36}
_QWEN3 = QWEN35 | {"deepstack_visual_indexes": [0, 2]}
_GLM = _ENCODER | {"hidden_size": 64, "image_size": 84}

_QWEN_MARKERS = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>")
_HEADS = {"head_dim": 32}
_EXPERTS = _HEADS | {"num_experts_per_tok": 3, "moe_intermediate_size": 96}


def _both(sections, vision, *, share=1.0, **text):
    # llama.cpp reads no epsilon for qwen2vl, so it must be too small to matter.
    rotation = rope(mrope_section=sections) if share == 1 else rope(mrope_section=sections, partial_rotary_factor=share)
    return {"text_config": text | rotation | {"rms_norm_eps": 1e-6}, "vision_config": vision}


def _soften(model):
    """Patches as large as the layers' results, so that a wrong layer shows."""
    model.model.visual.patch_embed.proj.weight.mul_(0.05)


def seeing(model, kind, patch):
    """`kind` starts the name of the processor's class."""
    glm = kind == "Glm4v"
    markers = ("<|image|>", "<|begin_of_image|>", "<|end_of_image|>") if glm else _QWEN_MARKERS

    def processor(tokenizer):
        import transformers

        class Stills(getattr(transformers, f"{kind}Processor")):
            def check_argument_for_proper_class(self, name, argument):
                """The video processor would need torchvision."""

        resizer = transformers.Glm4vImageProcessorPil if glm else transformers.Qwen2VLImageProcessorPil
        size = {"shortest_edge": 4000 * (1 + glm), "longest_edge": 40_000 * (1 + glm)}
        return Stills(resizer(patch_size=patch, size=size, image_std=[0.2, 0.3, 0.4]), tokenizer)

    name, config, *adjustments = model
    # The first is shrunk. Both end in ragged windows.
    sizes, peer_size = ((330, 190), (90, 150)), (12 * patch, 10 * patch)
    model = (name, config | {"image_token_id": FIRST_MARKER}, *adjustments, _soften)
    return Seeing(model, markers, processor, multi_axis=True, sizes=sizes, peer_size=peer_size)


DECODERS = {
    "qwen2vl": ("Qwen2VLForConditionalGeneration", _both([4, 6, 6], _QWEN2)),
    "qwen2.5vl": ("Qwen2_5_VLForConditionalGeneration", _both([2, 9, 5], _QWEN25)),
    "qwen3vl": ("Qwen3VLForConditionalGeneration", _both([6, 5, 5], _QWEN3, **_HEADS)),
    # Deepstack here reaches the last layer, whose rows the trunk crops.
    "qwen3vl-uneven": (
        "Qwen3VLForConditionalGeneration",
        _both([8, 5, 3], _QWEN3 | {"deepstack_visual_indexes": [0, 1, 2]}, **_HEADS),
    ),
    "qwen3vlmoe": ("Qwen3VLMoeForConditionalGeneration", _both([6, 5, 5], _QWEN3, num_experts=8, **_EXPERTS)),
    "glm4v": ("Glm4vForConditionalGeneration", _both([2, 3, 3], _GLM, share=0.5)),
    "glm4vmoe": ("Glm4vMoeForConditionalGeneration", _both([2, 3, 3], _GLM, share=0.5, n_routed_experts=8, **_EXPERTS)),
}
VISION = {
    **{name: seeing(DECODERS[name], "Qwen2VL", 14) for name in ("qwen2vl", "qwen2.5vl")},
    **{name: seeing(DECODERS[name], "Qwen3VL", 16) for name in ("qwen3vl", "qwen3vlmoe")},
    **{name: seeing(DECODERS[name], "Glm4v", 14) for name in ("glm4v", "glm4vmoe")},
}

# llama.cpp gives interleaved M-RoPE's leftover frequencies to the fourth axis, not to time.
DIFFERENT_THERE = {"qwen3vl-uneven"}
SEEDS = {"qwen3vlmoe": 1}
