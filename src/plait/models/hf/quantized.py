"""Checkpoints with a `quantization_config`: which are understood, and their tensors under the usual names."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from types import MappingProxyType

from plait.errors import FileError, UnsupportedError
from plait.formats.settings import Settings
from plait.models.hf import fp8, mxfp4
from plait.quant.layouts import BF16, F16, F32, Layout
from plait.quant.tensor import Tensor

_COMPRESSED = "compressed-tensors"
_METHODS = ("fp8", "fbgemm_fp8", _COMPRESSED)
_FORMATS = ("float-quantized", "naive-quantized", "mxfp8-quantized", "mxfp4-pack-quantized", "mixed-precision")
_ADVICE = "use the original, an FP8 or MXFP4 checkpoint, or a GGUF"
_DTYPES = MappingProxyType({"float32": F32, "float16": F16})
# These say how a GPU would round activations, keys and values to FP8. plait does not round them so.
_ACTIVATIONS = re.compile(r".*([._](input|activation)_scale(_ub)?|\.((output|q|k|v|kv|prob)_scale|qscale_act))")
_ZERO_POINTS = re.compile(r".*\.(weight|input|output|q|k|v)_zero_point")


def _scheme(config: Settings) -> tuple[str, Settings] | None:
    """The method's name, and its settings."""
    for holder in (config, config.section("text_config")):
        # MLX writes "quantization", and names no method. Nor do the first files of bitsandbytes.
        for key in ("quantization_config", "compression_config", "quantization"):
            if (scheme := holder.section(key)).values:
                bitsandbytes = "load_in_4bit" in scheme or "load_in_8bit" in scheme
                unnamed = "bitsandbytes" if bitsandbytes else "mlx" if "quantization" in holder else key
                return scheme.text("quant_method", unnamed), scheme
    return None


def _block(settings: Settings, key: str) -> fp8.Block:
    rows, columns = settings.items(key, int, count=2)
    if min(rows, columns) < 1 or max(rows, columns) > 2**20:
        settings.malformed(key, "two sizes", [rows, columns])
    return rows, columns


def _compressed_blocks(scheme: Settings) -> list[fp8.Block]:
    def refuse(what: str) -> UnsupportedError:
        return UnsupportedError(f"{_COMPRESSED} checkpoints {what} are not supported; {_ADVICE}")

    if scheme.section("transform_config").values:
        raise refuse("with transforms")
    if (sparse := scheme.section("sparsity_config").text("format", "dense")) != "dense":
        raise refuse(f"in the format {sparse!r}")
    groups, blocks = scheme.section("config_groups"), list[fp8.Block]()
    for group in map(groups.section, groups.values):
        if not (weights := group.section("weights")).values:
            continue
        if (kind := weights.text("type", "int")) != "float":
            raise refuse(f"with {weights.integer('num_bits', 8)}-bit {kind!r} weights")
        if (form := group.text("format", scheme.text("format", "dense"))) not in _FORMATS:
            raise refuse(f"in the format {form!r}")
        weights.expect("symmetric", True)
        if "block_structure" in weights:
            blocks.append(_block(weights, "block_structure"))
        elif (size := weights.integer("group_size", -1, low=-1, high=2**20)) > 0:
            blocks.append((1, size))
    return blocks


def _blocks(method: str, scheme: Settings) -> list[fp8.Block]:
    """The sizes of the blocks that share a scale, after checking the rest of the scheme."""
    if method == _COMPRESSED:
        return _compressed_blocks(scheme)
    scheme.expect("expert_dtype", "fp8", "fp4")
    return [_block(scheme, "weight_block_size")] if "weight_block_size" in scheme else []


def check_quantization(config: Settings, own_methods: Collection[str]) -> None:
    """Refuse by name what neither this module nor the family, with its `own_methods`, can read."""
    if not (found := _scheme(config)) or found[0] in own_methods:
        return
    if found[0] not in _METHODS:
        raise UnsupportedError(f"weights quantized with {found[0]!r} are not supported; {_ADVICE}")
    _blocks(*found)


def _take_scales(tensors: dict[str, Tensor], weight: str) -> Tensor:
    module = weight.removesuffix(".weight")
    # Whatever its name, a scale multiplies.
    for name in (f"{weight}_scale_inv", f"{weight}_scale", f"{module}.scale", f"{module}.qscale_weight"):
        if name in tensors:
            return tensors.pop(name)
    raise FileError(f"tensor {weight} is quantized, but its scales are missing")


def _mxfp4(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """compressed-tensors does not give each block of codes an axis of its own."""
    blocks, size = scales.width, mxfp4.CODE_BYTES
    if codes.shape != (*scales.shape[:-1], blocks * size):
        raise FileError(f"tensors {codes.name} and {scales.name} do not fit together as MXFP4")
    # `packed` reads whole rows of the matrix.
    split = replace(
        codes, shape=(*scales.shape, size), read=lambda lo, hi: codes.read(lo // blocks, hi // blocks).reshape(-1, size)
    )
    return mxfp4.packed(name, split, scales)


def _fp4_experts(config: Settings, scheme: Settings) -> bool:
    return scheme.text("expert_dtype", config.text("expert_dtype", "fp8")) == "fp4"


def _as_bytes(tensor: Tensor) -> Tensor:
    """DeepSeek labels MXFP4's codes as I8, and its scales as F8_E8M0."""
    labelled = tensor.layout.name in ("I8", "F8_E8M0")
    return replace(tensor, layout=replace(tensor.layout, name="U8")) if labelled else tensor


def _scaled(config: Settings, weight: Tensor, scales: Tensor, blocks: list[fp8.Block], layout: Layout) -> Tensor:
    """MiMo-V2-Flash's keys were quantized a head at a time, which shows in their having more rows of scales."""
    size = config.integer("head_dim", 0, low=0) if blocks and weight.name.endswith(".k_proj.weight") else 0
    heads, spare = divmod(weight.rows, size) if size else (0, 1)
    if spare or scales.rows == -(-weight.rows // blocks[0][0]) or scales.rows != heads * -(-size // blocks[0][0]):
        return fp8.scaled(weight, scales, blocks, layout)
    codes, factors = (replace(tensor, shape=(heads, tensor.rows // heads, tensor.width)) for tensor in (weight, scales))
    return replace(fp8.scaled(codes, factors, blocks, layout), shape=weight.shape)


def plain_tensors(config: Settings, stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """The tensors as an unquantized checkpoint names them, each joined with its scales. Nothing large is read."""
    if not (found := _scheme(config)) or found[0] not in _METHODS:
        return stored
    blocks = _blocks(*found)
    # transformers too gives FP8 weights the type of the rest of the model.
    holders = (config, config.section("text_config"))
    dtypes = (holder.text(key) for holder in holders for key in ("dtype", "torch_dtype") if key in holder)
    layout = _DTYPES.get(next(dtypes, ""), BF16)
    tensors = {name: tensor for name, tensor in stored.items() if not _ACTIVATIONS.fullmatch(name)}
    for name, tensor in stored.items():
        if name not in tensors:
            continue
        if _ZERO_POINTS.fullmatch(name):
            if name.endswith("weight_zero_point") and any(piece.any() for piece in tensor.pieces()):
                raise UnsupportedError(f"tensor {name} is not zero; only symmetric FP8 is supported")
            del tensors[name]
        elif name.endswith(".weight_packed"):
            weight = name.removesuffix("_packed")
            tensors[weight] = _mxfp4(weight, tensors.pop(name), _take_scales(tensors, weight))
        elif tensor.layout.name in ("I8", "U8") and name.endswith(".weight") and _fp4_experts(config, found[1]):
            pair = (tensor, _take_scales(tensors, name))
            tensors[name] = _mxfp4(name, *map(_as_bytes, pair))
        elif tensor.layout.name in fp8.TYPES:
            tensors[name] = _scaled(config, tensor, _take_scales(tensors, name), blocks, layout)
    return tensors
