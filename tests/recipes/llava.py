"""LLaVA, with each of its text sides, towers and ways to fit a picture."""

from tests.recipes import DECODER, FIRST_MARKER, Seeing

_TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 8}
_CLIP = _TOWER | {"model_type": "clip_vision_model", "image_size": 48}
# Like the published 384 by 14, this leaves a margin that no patch covers.
_SIGLIP = _TOWER | {"model_type": "siglip_vision_model", "image_size": 44}
# Like the published templates, this finds no text in content that is a plain string.
_TEMPLATE = (
    "{% for m in messages %}{{ m.role | upper }}: "
    "{% for _ in m.content | selectattr('type', 'equalto', 'image') %}{{ '<image>\n' }}{% endfor %}"
    "{% for part in m.content | selectattr('type', 'equalto', 'text') %}"
    "{% generation %}{{ part.text }} {% endgeneration %}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def modest_patches(model):
    """So that the patches do not drown what positions and layers add."""
    weight = model.model.vision_tower.embeddings.patch_embedding.weight
    weight *= 2 * weight[0].numel() ** -0.5


def _llava(text, tower, resizer, images, peer_size=None, **more):
    config = {"text_config": DECODER | text, "vision_config": tower, "image_token_index": FIRST_MARKER, **more}

    def processor(tokenizer):
        import transformers

        return transformers.LlavaProcessor(
            getattr(transformers, f"{resizer}ImageProcessorPil")(**images),
            tokenizer,
            patch_size=tower["patch_size"],
            vision_feature_select_strategy=more.get("vision_feature_select_strategy", "default"),
            num_additional_image_tokens=int(tower is _CLIP),
            chat_template=_TEMPLATE,
        )

    model = ("LlavaForConditionalGeneration", config, modest_patches)
    return Seeing(model, ("<image>",), processor, tokenizer={"chat_template": _TEMPLATE}, peer_size=peer_size)


VISION = {
    "llava": _llava({"model_type": "llama"}, _CLIP, "CLIP", {"size": 53, "crop_size": 48}),
    "llava-qwen2": _llava(
        {"model_type": "qwen2", "tie_word_embeddings": True},
        _SIGLIP,
        "Siglip",
        {"size": {"height": 44, "width": 44}},
        peer_size=(44, 44),
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    ),
    "llava-mistral": _llava(
        {"model_type": "mistral", "sliding_window": 24},
        _CLIP,
        "Llava",
        {"size": 48, "crop_size": 48, "do_pad": True, "resample": 2},
        vision_feature_layer=[-2, 0, 1],
        vision_feature_select_strategy="full",
        multimodal_projector_bias=False,
        projector_hidden_act="relu",
    ),
}
DECODERS = {name: VISION[name].model for name in ("llava", "llava-qwen2")}
