"""MiniCPM-V 2.6 and 4.5: Qwen, Idefics2's tower, and a resampler. Pictures are sliced as version 4.6 slices them."""

import torch
from torch import nn
from transformers import (
    MiniCPMV4_6ImageProcessorPil,
    Qwen2Config,
    Qwen2ForCausalLM,
    Qwen3Config,
    Qwen3ForCausalLM,
)
from transformers.models.idefics2.configuration_idefics2 import Idefics2VisionConfig
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionTransformer

from tests.references.published import Processor, Published


class Resampler(nn.Module):
    def __init__(self, queries, inputs, width):
        super().__init__()
        self.query, self.proj = nn.Parameter(torch.empty(queries, width)), nn.Parameter(torch.empty(width, width))
        self.kv_proj, self.attn = nn.Linear(inputs, width, False), nn.MultiheadAttention(width, width // 128)
        self.ln_q, self.ln_kv, self.ln_post = (nn.LayerNorm(width, 1e-6) for _ in range(3))

    def forward(self, x, columns):
        count, patches = len(self.proj) // 4, torch.arange(len(x))[:, None]
        angles = [place * 10_000 ** -(torch.arange(count) / count) for place in (patches % columns, patches // columns)]
        waves = torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], 1)
        x = self.ln_kv(self.kv_proj(x))
        return self.ln_post(self.attn(self.ln_q(self.query), x + waves, x)[0]) @ self.proj


class _MiniCpm(Published):
    def __init__(self, config):
        super().__init__(config)
        self.vpm = Idefics2VisionTransformer(Idefics2VisionConfig(**config.vision_config, attn_implementation="eager"))
        self.resampler = Resampler(config.query_num, self.vpm.config.hidden_size, config.hidden_size)

    def see(self, tile):
        return self.resampler(self.vpm(tile[None]).last_hidden_state[0], tile.shape[2] // self.vpm.config.patch_size)

    def published(self, config, state):
        return config, {
            name if name.startswith(("vpm", "resampler")) else f"llm.{name}": x for name, x in state.items()
        }


class Config26(Qwen2Config):
    model_type = "minicpmv"


class Config45(Qwen3Config):
    model_type = "minicpmv"


class MiniCpm26(_MiniCpm, Qwen2ForCausalLM):
    config_class = Config26


class MiniCpm45(_MiniCpm, Qwen3ForCausalLM):
    config_class = Config45


def processor(patch, queries, side, tokenizer):
    # With half the patch and a merge of two, its tiles are whole patches.
    half = patch // 2
    slicer = MiniCPMV4_6ImageProcessorPil(patch_size=half, downsample_mode="4x", scale_resolution=side)

    def prepare(image, number):
        made, body = slicer([image], return_tensors="pt"), "<unk>" * queries
        sizes, (rows, columns) = made["target_sizes"], made["grids"][0]
        strips = made["pixel_values"][0].split((sizes.prod(1) * half).tolist(), 2)
        tiles = [
            strip.unflatten(2, (down, -1)).transpose(1, 2).flatten(1, 2)
            for strip, (down, _) in zip(strips, sizes.tolist(), strict=True)
        ]
        slices = "\n".join([f"<slice>{body}</slice>" * columns] * rows)
        return f"<image_id>{number}</image_id><image>{body}</image>{slices}", tiles

    return Processor(tokenizer, "(<image>./</image>)", prepare, {"patch_size": patch, "scale_resolution": side})
