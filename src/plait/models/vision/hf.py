"""What the vision side of a Hugging Face checkpoint is called in an mmproj file."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from plait.formats.settings import Settings
from plait.graph.ops import require
from plait.models.hf.source import Draft, Source
from plait.models.rows import cut
from plait.models.vision.vit import ACTIVATION, RESAMPLE

# What starts the name of every tensor that is not the text model's.
PREFIX = r"(model\.)?(vision_tower\.(vision_model\.)?|vision_model\.|visual\.|connector\.|multi_modal_projector\.)"

NAMES = MappingProxyType(
    {
        # SigLIP and CLIP.
        "embeddings.patch_embedding": "v.patch_embd",
        "embeddings.position_embedding": "v.position_embd",
        "embeddings.class_embedding": "v.class_embd",
        "pre_layrnorm": "v.pre_ln",
        "encoder.layers.{}.layer_norm1": "v.blk.{}.ln1",
        "encoder.layers.{}.self_attn.q_proj": "v.blk.{}.attn_q",
        "encoder.layers.{}.self_attn.k_proj": "v.blk.{}.attn_k",
        "encoder.layers.{}.self_attn.v_proj": "v.blk.{}.attn_v",
        "encoder.layers.{}.self_attn.out_proj": "v.blk.{}.attn_out",
        "encoder.layers.{}.layer_norm2": "v.blk.{}.ln2",
        "encoder.layers.{}.mlp.fc1": "v.blk.{}.ffn_up",
        "encoder.layers.{}.mlp.fc2": "v.blk.{}.ffn_down",
        "post_layernorm": "v.post_ln",
        # Idefics3's projector.
        "modality_projection.proj": "mm.model.fc",
        # Gemma 3's, and LLaVA's.
        "mm_soft_emb_norm": "mm.soft_emb_norm",
        "mm_input_projection_weight": "mm.input_projection.weight",
        "linear_1": "mm.0",
        "linear_2": "mm.2",
    }
)
CLIP_COLOURS = MappingProxyType(
    {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
)
# What transformers assumes of a SigLIP tower.
SIGLIP = MappingProxyType(
    {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
    }
)


def source(model_type: str, translate: Callable[[Draft], None], defaults: Mapping[str, Any]) -> Source:
    """`defaults` are laid out like the draft's config, which is config.json with a "preprocessor" section added.

    That section holds preprocessor_config.json and processor_config.json. A draft's settings lack "clip.".
    """
    return Source(model_type, NAMES, translate, defaults, PREFIX, r".*(inv_freq|position_ids)|head\..*")


def _first(config: Settings, *keys: str) -> int:
    return config.integer(next((key for key in keys if key in config), keys[-1]))


def _channels(preprocessor: Settings, key: str) -> list[float]:
    values = preprocessor.get(key)
    values = values if isinstance(values, list) else [values] * 3
    return [Settings({key: value}, preprocessor.label).number(key, low=-1e6) for value in values]


def expect_square(preprocessor: Settings, key: str, side: int) -> None:
    """Refuse a size that is not the encoder's. Older files give one number, and 224 goes without saying."""
    if isinstance(preprocessor.get(key, 224), dict):
        for edge in ("height", "width"):
            preprocessor.section(key).choice(edge, {side: True})
    else:
        preprocessor.choice(key, {side: True}, 224)


def unfuse_attention(draft: Draft) -> None:
    """Queries, keys and values, for the encoders of which llama.cpp takes them only apart."""
    for name in [name for name in draft.tensors if "qkv." in name]:
        fused = draft.tensors.pop(name)
        third, rest = divmod(fused.shape[0], 3)
        require(not rest, f"{name} is {list(fused.shape)}, which is not in thirds")
        for index, part in enumerate("qkv"):
            draft.add(name.replace("qkv", part), cut(fused, index * third, third))


def translate_pixels(draft: Draft) -> None:
    """How a picture is resized and normalised."""
    preprocessor = draft.config.section("preprocessor")
    for key in ("do_resize", "do_rescale"):
        preprocessor.expect(key, True)
    if abs(preprocessor.number("rescale_factor", 1 / 255) * 255 - 1) > 1e-6:
        preprocessor.expect("rescale_factor", 1 / 255)
    normalized = preprocessor.flag("do_normalize", True)
    for key, neutral in (("image_mean", 0.0), ("image_std", 1.0)):
        draft.settings[f"vision.{key}"] = _channels(preprocessor, key) if normalized else [neutral] * 3
    if "resample" in preprocessor:
        draft.settings[RESAMPLE] = preprocessor.integer("resample", low=0)


def translate_vit(draft: Draft) -> None:
    """The settings that every transformer has. A family corrects or adds to them afterwards."""
    translate_pixels(draft)
    vision = draft.config.section("vision_config")
    width, activation = _first(vision, "embed_dim", "hidden_size"), vision.text("hidden_act")
    draft.settings.update(
        {
            "vision.image_size": vision.integer("image_size"),
            "vision.patch_size": vision.integer("patch_size"),
            "vision.embedding_length": width,
            "vision.feed_forward_length": vision.integer("intermediate_size", 4 * width),
            "vision.block_count": _first(vision, "depth", "num_hidden_layers"),
            "vision.attention.head_count": _first(vision, "num_heads", "num_attention_heads"),
            "vision.attention.layer_norm_epsilon": vision.number("layer_norm_eps", vision.number("rms_norm_eps", 1e-6)),
            ACTIVATION: activation,
        }
    )
    if activation != "quick_gelu":
        draft.settings["use_silu" if activation in ("silu", "swish") else "use_gelu"] = True
