"""The names and tensors of recurrent layers. A shape that does not fit is left alone, to be refused later."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from plait.errors import UnsupportedError
from plait.models.hf.source import Draft
from plait.models.rows import reorder
from plait.quant.tensor import Tensor

_NAMES = MappingProxyType(
    {
        "conv1d": "ssm_conv1d",
        "dt_bias": "ssm_dt.bias",
        "A_log": "ssm_a",
        "D": "ssm_d",
        "norm": "ssm_norm",
        "out_proj": "ssm_out",
        "in_proj": "ssm_in",
        "in_proj_qkvz": "ssm_in",
        "in_proj_ba": "ssm_ba",
        "in_proj_qkv": "attn_qkv",
        "in_proj_z": "attn_gate",
        "in_proj_b": "ssm_beta",
        "in_proj_a": "ssm_alpha",
    }
)


def recurrent_names(module: str) -> MappingProxyType[str, str]:
    return MappingProxyType({f"{module}.{theirs}": f"blk.{{}}.{ours}" for theirs, ours in _NAMES.items()})


def _every(draft: Draft, kind: str) -> Iterator[tuple[str, Tensor]]:
    """One tensor of each layer that has it."""
    return ((name, tensor) for name, tensor in list(draft.tensors.items()) if name.endswith(f".{kind}"))


def translate_rates(draft: Draft, sign: int = -1) -> None:
    """Checkpoints hold the logarithms of the rates at which states decay."""
    for name, tensor in _every(draft, "ssm_a"):
        draft.tensors[name] = Tensor.of(name, sign * np.exp(tensor.floats().clip(max=80)))


def translate_recurrent(
    draft: Draft, *, heads: int, head_width: int, key_heads: int, key_width: int, taps: int
) -> None:
    draft.settings.update(
        {
            "ssm.time_step_rank": heads,
            "ssm.inner_size": heads * head_width,
            "ssm.group_count": key_heads,
            "ssm.state_size": key_width,
            "ssm.conv_kernel": taps,
        }
    )
    translate_rates(draft)
    flatten_convolutions(draft, "ssm_conv1d.weight")


def flatten_convolutions(draft: Draft, kind: str) -> None:
    for name, tensor in _every(draft, kind):
        draft.tensors[name] = replace(tensor, shape=(tensor.rows, tensor.width))


def translate_attending(draft: Draft, attending: Sequence[bool]) -> None:
    """GGUF tells the other layers by their having no key heads."""
    heads = draft.settings["attention.head_count_kv"]
    draft.settings["attention.head_count_kv"] = [heads * attends for attends in attending]


def translate_mamba2(draft: Draft, *, heads: int, head_width: int, groups: int, key_width: int, taps: int) -> None:
    config = draft.config
    # transformers spells infinity as an object.
    if config.get("time_step_limit", [0, math.inf]) not in ([0, math.inf], [0, {"__float__": "Infinity"}]):
        raise UnsupportedError(f"{config.label}time_step_limit is not supported, other than 0 to infinity")
    translate_recurrent(draft, heads=heads, head_width=head_width, key_heads=groups, key_width=key_width, taps=taps)
    for kind, rows in (("ssm_a", heads), ("ssm_d", heads), ("ssm_norm.weight", groups)):
        fold(draft, kind, rows)


def fold(draft: Draft, kind: str, rows: int) -> None:
    """Store a vector as a matrix."""
    for name, tensor in _every(draft, kind):
        if math.prod(tensor.shape) % rows == 0:
            draft.tensors[name] = Tensor.of(name, tensor.floats().reshape(rows, -1))


def _tiled_columns(tensor: Tensor, key_heads: int, group: int) -> Tensor:
    if tensor.width // (key_heads * group) % tensor.layout.block:
        raise UnsupportedError(f"the heads of tensor {tensor.name} are not whole blocks of {tensor.layout}")

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        heads = tensor.read(start, stop).reshape(stop - start, key_heads, group, tensor.row_bytes // key_heads // group)
        return np.ascontiguousarray(heads.swapaxes(1, 2)).reshape(stop - start, tensor.row_bytes)

    return replace(tensor, read=read)


def tile_heads(draft: Draft) -> None:
    """Reorder value heads to cycle through the key heads. In the checkpoint, consecutive ones share a key head."""
    settings = draft.settings
    heads, values, key_heads = (settings[f"ssm.{key}"] for key in ("time_step_rank", "inner_size", "group_count"))
    if heads == key_heads or heads % key_heads:
        return
    before = 2 * key_heads * settings["ssm.state_size"]
    # Each tensor's first row that belongs to a value head, and how many do.
    spans = {
        **dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), (before, values)),
        **dict.fromkeys(("ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias"), (0, heads)),
        "attn_gate.weight": (0, values),
    }
    for kind, (first, count) in spans.items():
        for name, tensor in _every(draft, kind):
            if tensor.shape[0] == first + count:
                moved = np.arange(first, first + count).reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1)
                draft.tensors[name] = reorder(tensor, np.concatenate([np.arange(first), moved.ravel()]))
    for name, tensor in _every(draft, "ssm_out.weight"):
        if tensor.width == values:
            draft.tensors[name] = _tiled_columns(tensor, key_heads, heads // key_heads)
