"""Norms, and the two places that a residual layer can have them."""

from plait.graph.ops import Norm
from plait.models.family import Block, Parts


def _norm(parts: Parts, name: str, width: int, eps_key: str, center: bool) -> Block:
    weight = parts.weights.vector(f"{name}.weight", width)
    bias = parts.weights.optional_vector(f"{name}.bias", width)
    eps = parts.settings.number(eps_key)
    return lambda x: Norm(x, weight, eps, bias, center)


def rms_norm(parts: Parts, name: str, width: int | None = None) -> Block:
    """Over the whole row, or over each run of `width` columns."""
    return _norm(parts, name, width or parts.width, "attention.layer_norm_rms_epsilon", center=False)


def layer_norm(parts: Parts, name: str) -> Block:
    return _norm(parts, name, parts.width, "attention.layer_norm_epsilon", center=True)


def pre_norm(norm: Block | None, block: Block) -> Block:
    return lambda x: x + block(norm(x) if norm else x)


def post_norm(block: Block, norm: Block) -> Block:
    return lambda x: norm(x + block(x))
