"""CogVLM, and with `num_multi_query_heads` CogVLM2. Token 0 counts as a row for the visual expert."""

import copy
import re
from types import SimpleNamespace

import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from tests.references.published import Processor, Published, normalised


class Config(LlamaConfig):
    model_type = "cogvlm"


class TwoExperts(nn.Module):
    def __init__(self, plain, rows, bias):
        super().__init__()
        self.language, self.rows = plain, rows
        self.vision = nn.Linear(plain.in_features, plain.out_features, bias)

    def forward(self, x):
        return torch.where(self.rows.visual[..., None], self.vision(x), self.language(x))


def _named(**modules):
    return nn.ModuleDict(modules)


class Eva(nn.Module):
    def __init__(self, config, merges):
        super().__init__()
        self.own = own = SimpleNamespace(**config.vision_config)
        width, inner, outer = own.hidden_size, own.intermediate_size, config.hidden_size
        self.patch_embedding = _named(
            proj=nn.Conv2d(3, width, own.patch_size, own.patch_size),
            position_embedding=nn.Embedding((own.image_size // own.patch_size) ** 2 + 1, width),
        )
        self.patch_embedding.cls_embedding = nn.Parameter(torch.empty(1, width))
        layer = _named(
            attention=_named(query_key_value=nn.Linear(width, 3 * width), dense=nn.Linear(width, width)),
            mlp=_named(fc1=nn.Linear(width, inner), fc2=nn.Linear(inner, width)),
            input_layernorm=nn.LayerNorm(width, own.layer_norm_eps),
            post_attention_layernorm=nn.LayerNorm(width, own.layer_norm_eps),
        )
        self.transformer = _named(layers=nn.ModuleList(copy.deepcopy(layer) for _ in range(own.num_hidden_layers)))
        self.conv = nn.Conv2d(width, width, 2, 2) if merges else nn.Identity()
        self.linear_proj = _named(
            linear_proj=nn.Linear(width, outer, False),
            norm1=nn.LayerNorm(outer),
            gate_proj=nn.Linear(outer, config.intermediate_size, False),
            dense_h_to_4h=nn.Linear(outer, config.intermediate_size, False),
            dense_4h_to_h=nn.Linear(config.intermediate_size, outer, False),
        )
        self.boi, self.eoi = (nn.Parameter(torch.empty(1, 1, outer)) for _ in range(2))

    def forward(self, pixels):
        start, end = self.patch_embedding, self.linear_proj
        patches = start.proj(pixels)
        x = torch.cat([start.cls_embedding, patches.flatten(1).T]) + start.position_embedding.weight
        for layer in self.transformer.layers:
            heads = layer.attention.query_key_value(x).unflatten(1, (3, self.own.num_heads, -1)).permute(1, 2, 0, 3)
            attended = functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1)
            x = x + layer.input_layernorm(layer.attention.dense(attended))
            x = x + layer.post_attention_layernorm(layer.mlp.fc2(functional.gelu(layer.mlp.fc1(x))))
        x = self.conv(x[1:].T.reshape(patches.shape)).flatten(1).T
        x = functional.gelu(end.norm1(end.linear_proj(x)))
        x = end.dense_4h_to_h(functional.silu(end.gate_proj(x)) * end.dense_h_to_4h(x))
        return torch.cat([self.boi[0], x, self.eoi[0]])


class CogVlm(Published, LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.rows, second = SimpleNamespace(), hasattr(config, "num_multi_query_heads")
        for layer in self.model.layers:
            for block in (layer.self_attn, layer.mlp):
                for name, plain in list(block.named_children()):
                    if name.endswith("_proj"):
                        setattr(block, name, TwoExperts(plain, self.rows, second and name[0] in "qkv"))
        self.model.vision = Eva(config, second)

    def see(self, tile):
        return self.model.vision(tile)

    def forward(self, input_ids, tiles=(), **inputs):
        self.rows.visual = input_ids == 0
        if tiles:
            pictured = input_ids == self.config.image_token_id
            # A picture's last row is read as text, and those between its first and last share a position.
            self.rows.visual = pictured & pictured.roll(-1)
            inner = self.rows.visual & pictured.roll(1)
            inputs["position_ids"] = (~(inner & inner.roll(1))).cumsum(1) - 1
            inputs["attention_mask"] = torch.ones_like(input_ids)
        return super().forward(input_ids, tiles, **inputs)

    def published(self, config, state):
        tensors = {}
        for name, x in state.items():
            if found := re.fullmatch(r"(.*)\.(\w+)_proj\.(language|vision)\.(\w+)", name):
                block, part, expert, kind = found.groups()
                if part in "qkv":
                    name = f"{block}.{expert}_expert_query_key_value.{kind}"
                    x = torch.cat([state[f"{block}.{each}_proj.{expert}.{kind}"] for each in "qkv"])
                else:
                    name = f"{block}.{expert}_{'expert_dense' if part == 'o' else f'mlp.{part}_proj'}.{kind}"
            tensors[name] = x
        for absent in ("model_type", "rope_parameters", "num_key_value_heads", "head_dim"):
            del config[absent]
        return config | {"architectures": ["CogVLMForCausalLM"]}, tensors


def processor(side, rows, tokenizer):
    def prepare(image, number):
        square = image.resize((side, side), Image.Resampling.BICUBIC)
        return "<image>" * rows, [normalised(square, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)]

    return Processor(tokenizer, "<image>", prepare)
