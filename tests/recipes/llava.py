"""LLaVA, with each of its text sides and towers."""

from tests.recipes import DECODER

_TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 8}
_CLIP = _TOWER | {"model_type": "clip_vision_model", "image_size": 48}
# Like the published 384 by 14, this leaves a margin that no patch covers.
_SIGLIP = _TOWER | {"model_type": "siglip_vision_model", "image_size": 44}


def _llava(text, tower, **more):
    return "LlavaForConditionalGeneration", {"text_config": DECODER | text, "vision_config": tower, **more}


DECODERS = {
    "llava": _llava({"model_type": "llama"}, _CLIP),
    "llava-qwen2": _llava(
        {"model_type": "qwen2", "tie_word_embeddings": True},
        _SIGLIP,
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    ),
}
