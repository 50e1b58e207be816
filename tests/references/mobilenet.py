"""MobileNetV5 in plain torch, with timm's names. transformers takes this tower from timm, which needs torchvision."""

from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers
from torch import nn
from torch.nn import functional


def gelu(x):
    return functional.gelu(x, approximate="tanh")


class Conv(nn.Conv2d):
    """Padded as TensorFlow's "same" is."""

    def __init__(self, inputs, outputs, size=1, stride=1, *, groups=1, bias=False):
        super().__init__(inputs, outputs, size, stride, groups=groups, bias=bias)

    def forward(self, x):
        spare = self.kernel_size[0] - self.stride[0]
        return super().forward(functional.pad(x, (spare // 2, spare - spare // 2) * 2))


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * self.weight[:, None, None]


class Scale(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x * self.gamma[:, None, None]


def series(**steps):
    result = nn.Sequential()
    for name, step in steps.items():
        result.add_module(name, step)
    return result


def normed(inputs, outputs, *shape, active=False, **options):
    last = nn.GELU("tanh") if active else nn.Identity()
    return series(conv=Conv(inputs, outputs, *shape, **options), bn=Norm(outputs), last=last)


class Edge(nn.Module):
    def __init__(self, inputs, outputs, inner, stride=1):
        super().__init__()
        self.conv_exp, self.bn1 = Conv(inputs, inner, 3, stride), Norm(inner)
        self.conv_pwl, self.bn2 = Conv(inner, outputs), Norm(outputs)

    def forward(self, x):
        y = self.bn2(self.conv_pwl(gelu(self.bn1(self.conv_exp(x)))))
        return x + y if x.shape == y.shape else y


class Inverted(nn.Module):
    """`start` and `middle` are the sizes of its depthwise convolutions, or 0 for none."""

    def __init__(self, inputs, outputs, inner, start=0, middle=0, stride=1):
        super().__init__()
        self.dw_start = normed(inputs, inputs, start, groups=inputs) if start else nn.Identity()
        self.pw_exp = normed(inputs, inner, active=True)
        self.dw_mid = normed(inner, inner, middle, stride, groups=inner, active=True) if middle else nn.Identity()
        self.pw_proj, self.layer_scale = normed(inner, outputs), Scale(outputs)

    def forward(self, x):
        y = self.layer_scale(self.pw_proj(self.dw_mid(self.pw_exp(self.dw_start(x)))))
        return x + y if x.shape == y.shape else y


class Attention(nn.Module):
    def __init__(self, width, heads, size, stride=1):
        super().__init__()

        def shared():
            halve = {"down_conv": Conv(width, width, 3, stride, groups=width), "norm": Norm(width)}
            return series(**halve if stride > 1 else {}, proj=Conv(width, size))

        query, output = series(proj=Conv(width, heads * size)), series(proj=Conv(heads * size, width))
        self.attn = nn.ModuleDict({"query": query, "key": shared(), "value": shared(), "output": output})
        self.norm, self.layer_scale = Norm(width), Scale(width)

    def forward(self, x):
        queries, keys, values = (self.attn[part](self.norm(x)).flatten(2) for part in ("query", "key", "value"))
        size = keys.shape[1]
        scores = torch.einsum("bhdq,bdk->bhqk", queries.unflatten(1, (-1, size)), keys) / size**0.5
        mixed = torch.einsum("bhqk,bdk->bhdq", scores.softmax(-1), values)
        return x + self.layer_scale(self.attn["output"](mixed.reshape(len(x), -1, *x.shape[2:])))


class MobileNet(nn.Module):
    """Each kind of block in the published tower, in few channels."""

    def __init__(self, width):
        super().__init__()
        self.conv_stem = normed(3, 8, 3, 2, active=True, bias=True)
        levels = [
            [Edge(8, 16, 32, stride=2), Edge(16, 16, 32)],
            [Inverted(16, 16, 32, 3, 5, stride=2), Inverted(16, 16, 32, 5)],
            [Inverted(16, 32, 32, 5, 5, stride=2), Attention(32, 2, 32, stride=2), Inverted(32, 32, 32)],
            [Inverted(32, 32, 32, 5, 5, stride=2), Attention(32, 2, 32), Inverted(32, 32, 32)],
        ]
        self.blocks = nn.ModuleList(nn.Sequential(*level) for level in levels)
        ffn = series(pw_exp=normed(64, 32, active=True), pw_proj=normed(32, width))
        self.msfa = nn.ModuleDict({"ffn": ffn, "norm": Norm(width)})

    def forward(self, pixels):
        results = [self.conv_stem(pixels)]
        for level in self.blocks:
            results.append(level(results[-1]))
        fused = self.msfa["ffn"](torch.cat([results[-2], functional.interpolate(results[-1], scale_factor=2)], 1))
        return self.msfa["norm"](functional.adaptive_avg_pool2d(fused, 16))


class Tower(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.timm_model = MobileNet(config.hidden_size)

    def forward(self, pixel_values, **_):
        return transformers.modeling_outputs.BaseModelOutputWithPooling(self.timm_model(pixel_values))


class Gemma3nForConditionalGeneration(transformers.Gemma3nForConditionalGeneration):
    """With that tower, and no ears."""

    def __init__(self, config):
        parts = {"gemma3n_vision": Tower, "gemma3n_audio": nn.Identity, "gemma3n_text": transformers.Gemma3nTextModel}
        maker = SimpleNamespace(from_config=lambda part: parts[part.model_type](part))
        with patch("transformers.models.gemma3n.modeling_gemma3n.AutoModel", maker):
            super().__init__(config)
