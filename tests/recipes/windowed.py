"""The Gemmas and gpt-oss."""

from tests.recipes import DECODER, FIRST_MARKER, VOCAB, Seeing, rope
from tests.recipes.llava import modest_patches

NEAR, FAR = "sliding_attention", "full_attention"
_WINDOWED = DECODER | {"head_dim": 32, "sliding_window": 24}
# llama.cpp takes Gemma's scale from the width of a head.
_GEMMA = _WINDOWED | {"query_pre_attn_scalar": 32}
_GEMMA2 = _GEMMA | rope() | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 10.0}
ROPES = {
    NEAR: {"rope_type": "default", "rope_theta": 100.0},
    FAR: {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0},
}
_GEMMA3 = _GEMMA | {"layer_types": [NEAR, FAR, NEAR], "rope_parameters": ROPES}
# As in the published tower, heads are 72 wide and the feed-forward network is no whole number of Q8_0 blocks.
_SIGLIP = {"hidden_size": 288, "intermediate_size": 112, "num_hidden_layers": 2, "num_attention_heads": 4}
_SEEING = {
    "text_config": _GEMMA3 | {"query_pre_attn_scalar": 12},
    "vision_config": _SIGLIP | {"image_size": 48, "patch_size": 4, "layer_norm_eps": 0.01},
    # More than the window.
    "mm_tokens_per_image": 36,
    "image_token_index": FIRST_MARKER,
}
IMAGE_MARKERS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}

_PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.25}
_GEMMA4 = _WINDOWED | {
    "global_head_dim": 64,
    "rope_parameters": ROPES | {FAR: _PROPORTIONAL},
    "final_logit_softcapping": 10.0,
    "vocab_size_per_layer_input": VOCAB,
}
_SMALL = {
    "num_hidden_layers": 5,
    "layer_types": [NEAR, NEAR, FAR, NEAR, FAR],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
}
_LARGE = {
    "layer_types": [NEAR, NEAR, FAR],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}

_EYES = {"patch_size": 4, "rms_norm_eps": 0.01}
_TOWER = _EYES | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "position_embedding_size": 420,
    "use_clipped_linears": True,
    "standardize": True,
}
_MARKERS4 = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_SOUND4 = {"boa_token": "<|audio>", "eoa_token": "<audio|>"}


def _seeing4(text, vision):
    return {"text_config": _GEMMA4 | text, "vision_config": vision, "image_token_id": FIRST_MARKER}


_YARN = {"factor": 16.0, "original_max_position_embeddings": 32}
_GPT_OSS = _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}


def _norms_near_one(model):
    """These norms add 1 to their weights."""
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):
            weight -= 1


def soft_scores(model):
    """Gemma 4 leaves the scaling of its scores to these weights."""
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):
            weight *= len(weight) ** -0.5


def _modest_tower(model):
    """Bounds that a good share of the values pass, and patches that drown nothing."""
    for name, weight in model.model.vision_tower.state_dict().items():
        if name.endswith("_min"):
            weight.neg_()
        elif name.endswith("input_proj.weight"):
            weight *= 0.5
        elif name == "std_bias":
            weight *= 10


def _gemma4_processor(patch, pool):
    """The unified models' own needs torchvision. It cuts the same cells as this one does with no pooling."""

    def processor(tokenizer):
        from transformers import Gemma4ImageProcessorPil, Gemma4Processor

        class Pictures(Gemma4Processor):
            def check_argument_for_proper_class(self, name, argument):
                """There is nothing here for sound or video."""

        images = Gemma4ImageProcessorPil(patch_size=patch, pooling_kernel_size=pool, max_soft_tokens=70)
        return Pictures(None, images, tokenizer, None)

    return processor


def _reach_the_clamps(model):
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj *= 6
        layer.mlp.experts.down_proj *= 0.05


def _gemma3_processor(tokenizer):
    from transformers import Gemma3ImageProcessorPil, Gemma3Processor

    return Gemma3Processor(Gemma3ImageProcessorPil(size={"height": 48, "width": 48}), tokenizer, image_seq_length=36)


DECODERS = {
    "gemma2": ("Gemma2ForCausalLM", _GEMMA2, _norms_near_one),
    "gemma3": ("Gemma3ForCausalLM", _GEMMA3, _norms_near_one),
    "gemma3-seeing": ("Gemma3ForConditionalGeneration", _SEEING, _norms_near_one, modest_patches),
    "gemma4-small": ("Gemma4ForCausalLM", _GEMMA4 | _SMALL, soft_scores),
    "gemma4-experts": (
        "Gemma4ForConditionalGeneration",
        _seeing4(_LARGE | _EXPERTS, _TOWER),
        soft_scores,
        _modest_tower,
    ),
    "gemma4-unified": (
        "Gemma4UnifiedForConditionalGeneration",
        _seeing4(_LARGE, _EYES | {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 140}),
        soft_scores,
    ),
    "gpt-oss": ("GptOssForCausalLM", _GPT_OSS | rope("yarn", **_YARN), _reach_the_clamps),
}
VISION = {
    "gemma3-seeing": Seeing(
        DECODERS["gemma3-seeing"],
        # Gemma has a token for each run of newlines, so a picture's own join those beside it.
        (*IMAGE_MARKERS.values(), "\n\n", "\n\n\n"),
        _gemma3_processor,
        bidirectional=True,
        tokenizer={"extra_special_tokens": IMAGE_MARKERS},
        peer_size=(48, 48),
    ),
    **{
        name: Seeing(
            DECODERS[name],
            (*_MARKERS4.values(), *_SOUND4.values()),
            _gemma4_processor(*cell),
            bidirectional=True,
            tokenizer={"extra_special_tokens": _MARKERS4 | _SOUND4, "pad_token": "<|endoftext|>"},
            peer_size=(120, 84),
        )
        for name, cell in (("gemma4-experts", (4, 3)), ("gemma4-unified", (12, 1)))
    },
}
EMBEDDERS = {
    "gemma-embedding": ("Gemma3TextModel", _GEMMA3 | {"use_bidirectional_attention": True}, _norms_near_one),
}
# llama.cpp reads no scale for Gemma's scores.
DIFFERENT_THERE = {"gemma3-seeing"}
HIDDEN_BEFORE_NORM = {"gpt-oss"}
