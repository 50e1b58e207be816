"""Youtu-VL: Youtu, and Qwen2.5-VL's windows and RoPE round SigLIP's layers."""

import math
import re

import torch
from PIL import Image
from torch import nn
from transformers import Qwen2_5_VLVisionConfig, SiglipVisionConfig, YoutuConfig, YoutuForCausalLM
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel
from transformers.models.siglip.modeling_siglip import SiglipMLP

from tests.references.published import Processor, Published, normalised

_RENAMED = (
    (r"visual\.merger\.0", "visual.post_layernorm"),
    (r"visual\.merger\.1", "merger"),
    (r"patch_embed\.", "embeddings.patch_embedding."),
    (r"blocks\.", "encoder.layers."),
    (r"\.norm(\d)", r".layer_norm\1"),
    (r"\.attn\.proj", ".self_attn.out_proj"),
    (r"visual", "siglip2.vision_model"),
)


class Config(YoutuConfig):
    model_type = "youtu_vl"


class YoutuVl(Published, YoutuForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        own, siglip = config.vision_config, SiglipVisionConfig(**config.vision_config)
        sizes = {"depth": siglip.num_hidden_layers, "num_heads": siglip.num_attention_heads}
        self.visual = visual = Qwen2_5_VisionTransformerPretrainedModel(
            Qwen2_5_VLVisionConfig(**own | sizes, out_hidden_size=config.hidden_size, attn_implementation="eager")
        )
        norm = (siglip.hidden_size, siglip.layer_norm_eps)
        visual.patch_embed = nn.Linear(3 * siglip.patch_size**2, siglip.hidden_size)
        visual.merger = nn.Sequential(nn.LayerNorm(*norm), visual.merger)
        for block in visual.blocks:
            block.norm1, block.norm2, block.mlp = nn.LayerNorm(*norm), nn.LayerNorm(*norm), SiglipMLP(siglip)

    def see(self, tile):
        side = self.visual.config.patch_size
        rows, columns = (pixels // side for pixels in tile.shape[1:])
        patches = tile.reshape(3, rows // 2, 2, side, columns // 2, 2, side).permute(1, 4, 2, 5, 3, 6, 0)
        return self.visual(patches.reshape(rows * columns, -1), torch.tensor([[1, rows, columns]])).pooler_output

    def published(self, config, state):
        tensors = {}
        for name, x in state.items():
            for old, new in _RENAMED:
                name = re.sub(old, new, name)
            if ".attn.qkv" in name:
                for part, third in zip("qkv", x.chunk(3), strict=True):
                    tensors[name.replace("attn.qkv", f"self_attn.{part}_proj")] = third
            elif name != "lm_head.weight":
                tensors[name] = x
        return config, tensors


def processor(patch, tokenizer):
    def prepare(image, number):
        columns, rows = (math.ceil(side / (2 * patch)) for side in image.size)
        resized = image.resize((columns * 2 * patch, rows * 2 * patch), Image.Resampling.BILINEAR)
        return "<|image_pad|>" * rows * columns, [normalised(resized, 0.5, 0.5)]

    return Processor(tokenizer, "<|image_pad|>", prepare, {"patch_size": patch, "max_num_patches": 16})
