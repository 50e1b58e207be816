"""Norms, and the places that a residual layer can have them."""

import numpy as np

from plait.graph.ops import Norm
from plait.models.family import Block, Parts
from plait.quant.tensor import Tensor

_EPS, _RMS_EPS = "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"


def _eps(parts: Parts, key: str, other: str) -> float:
    """llama.cpp's converter files ModernBERT's and Nemotron's epsilons under the other kind of norm."""
    return parts.settings.number(other if key not in parts.settings and other in parts.settings else key)


def _norm(parts: Parts, name: str, width: int, eps: float, center: bool) -> Block:
    weight = parts.weights.vector(f"{name}.weight", width)
    bias = parts.weights.optional_vector(f"{name}.bias", width)
    return lambda x: Norm(x, weight, eps, bias, center)


def rms_norm(parts: Parts, name: str, width: int | None = None, *, key: str = _RMS_EPS) -> Block:
    """Over the whole row, or over each run of `width` columns. An epsilon under `key` wins over the usual one."""
    eps = parts.settings.number(key, _eps(parts, _RMS_EPS, _EPS))
    return _norm(parts, name, width or parts.width, eps, center=False)


def unweighted_norm(width: int, eps: float) -> Block:
    ones = Tensor.of("ones", np.ones(width))
    return lambda x: Norm(x, ones, eps)


def plain_norm(parts: Parts, width: int) -> Block:
    """An RMS norm with no weights."""
    return unweighted_norm(width, _eps(parts, _RMS_EPS, _EPS))


def layer_norm(parts: Parts, name: str) -> Block:
    return _norm(parts, name, parts.width, _eps(parts, _EPS, _RMS_EPS), center=True)


def pre_norm(norm: Block | None, block: Block) -> Block:
    return lambda x: x + block(norm(x) if norm else x)


def sandwich(before: Block | None, block: Block, after: Block) -> Block:
    return pre_norm(before, lambda x: after(block(x)))


def post_norm(block: Block, norm: Block) -> Block:
    return lambda x: norm(x + block(x))
