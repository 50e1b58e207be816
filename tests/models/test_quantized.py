"""Checkpoints that are stored as FP8 or MXFP4, against transformers' own dequantizing."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from plait.convert import convert
from plait.errors import PlaitError
from plait.formats import open_checkpoint
from plait.models import describe
from plait.models.hf.fp8 import scaled
from plait.models.rows import identical
from plait.models.vision.description import find_vision
from plait.quant.layouts import BF16, F16, F32, MXFP4, Layout
from plait.quant.tensor import Tensor
from tests.models.running import TOLERANCE, every_row, reference, tokens
from tests.tiny import nmse

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
MATRICES = r".*layers\.\d+\..*(_proj|_proj_with_mqa|\.w\d|\.fc\d)(\.weight)?"


def dequantized(codes, scales, block, dtype=torch.float32):
    """transformers takes only whole blocks, so the last ones are padded."""
    *stack, height, width = codes.shape
    grid = (-(-height // block[0]), -(-width // block[1]))
    padded = torch.nn.functional.pad(codes.float(), (0, -width % block[1], 0, -height % block[0])).to(codes.dtype)
    return Fp8Dequantize(None)._dequantize_one(padded, scales.reshape(*stack, *grid), dtype)[..., :height, :width]


def compressed(form="float-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


def saved(model, folder, tensors, scheme=None, **config):
    shutil.copytree(model.folder, folder)
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    config |= {"quantization_config": scheme} if scheme else {}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return open_checkpoint(folder)


def in_fp8(model, suffix="_scale_inv", block=(32, 32), kind=E4M3, shape=lambda scales: scales):
    """A checkpoint's tensors with random scales, and the same as transformers unpacks them. None is a whole axis."""
    plain, generator = load_file(model.folder / "model.safetensors"), torch.Generator().manual_seed(0)
    stored = dict(plain)
    for name in [name for name, weight in plain.items() if re.fullmatch(MATRICES, name) and weight.ndim > 1]:
        *stack, height, width = plain[name].shape
        size = (block[0] or height, block[1] or width)
        scales = (1 + torch.rand((*stack, -(-height // size[0]), -(-width // size[1])), generator=generator)) / 150
        stored |= {name: (plain[name] * 100).to(kind), name + suffix: shape(scales)}
        plain[name] = dequantized(stored[name], scales, size)
    assert len(stored) > len(plain)
    return stored, plain


def blocks(*size):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(size)}


@pytest.mark.parametrize(
    ("name", "scheme", "options"),
    [
        ("llama", blocks(48, 24), {"block": (48, 24)}),
        ("llama", {"quant_method": "fp8"}, {"suffix": "_scale", "block": (None, None), "shape": torch.squeeze}),
        ("llama", {"quant_method": "fbgemm_fp8"}, {"suffix": "_scale", "block": (1, None)}),
        ("llama", compressed(strategy="channel"), {"suffix": "_scale", "block": (1, None), "shape": torch.flatten}),
        ("llama", compressed(strategy="group", group_size=16), {"suffix": "_scale", "block": (1, 16), "kind": E5M2}),
        ("mixtral", compressed(strategy="block", block_structure=[32, 32]), {"suffix": "_scale"}),
        ("deepseek-v3", blocks(32, 32), {}),
        ("gpt-oss", blocks(48, 24), {"block": (48, 24)}),
        ("gpt-oss", {"quant_method": "fbgemm_fp8"}, {"suffix": "_scale", "block": (None, 1)}),
        ("gpt-oss", {"quant_method": "fp8"}, {"block": (None, None), "shape": torch.flatten}),
        ("smolvlm", blocks(32, 32), {}),
    ],
)
def test_fp8_weights_are_transformers_own_bit_for_bit(tiny, tmp_path, name, scheme, options):
    def tensors(checkpoint):
        description = describe(checkpoint)
        vision = find_vision(checkpoint, description)
        return description.tensors | (dict(vision.tensors) if vision else {})

    stored, plain = in_fp8(tiny(name), **options)
    hints = ("q_proj.input_scale", "q_proj.activation_scale", "k_scale", "q_proj.weight_zero_point")
    stored |= {
        f"model.layers.0.self_attn.{hint}": torch.zeros(1).to(E4M3 if "zero" in hint else torch.float32)
        for hint in hints
    }
    found = tensors(saved(tiny(name), tmp_path / "fp8", stored, scheme))
    expected = tensors(saved(tiny(name), tmp_path / "plain", plain))
    assert found.keys() == expected.keys() and all(identical(found[key], expected[key]) for key in expected)


def test_fp8_runs_and_converts_as_transformers_loads_it(tiny, tmp_path):
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config

    checkpoint = saved(
        tiny("llama"), tmp_path / "m", in_fp8(tiny("llama"), block=(16, 16))[0], blocks(16, 16), dtype="bfloat16"
    )
    original = AutoModelForCausalLM.from_pretrained(
        tmp_path / "m", quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    original, ids, name = original.float().requires_grad_(False), tokens(20), "blk.0.ffn_down.weight"
    assert describe(checkpoint).tensors[name].layout == BF16
    convert(tmp_path / "m", tmp_path / "m.gguf", "BF16")
    converted = describe(open_checkpoint(tmp_path / "m.gguf"))
    assert np.array_equal(converted.tensors[name].floats(), original.model.layers[0].mlp.down_proj.weight)
    assert nmse(every_row(describe(checkpoint), ids), reference(original, input_ids=ids).logits[0]) <= TOLERANCE


def lazy(values, layout):
    raw = values.view(torch.uint8).flatten(0, -2).numpy()
    return Tensor("w", layout, tuple(values.shape), lambda start, stop: raw[start:stop])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.sampled_from([(E4M3, "F8_E4M3"), (E5M2, "F8_E5M2")]),
    st.sampled_from([(torch.float32, F32), (torch.float16, F16), (torch.bfloat16, BF16)]),
    st.tuples(st.integers(1, 7), st.integers(1, 300)),
    st.lists(st.integers(0, 15), min_size=2, max_size=2).map(sorted),
    st.booleans(),
)
def test_every_code_in_any_rows_and_blocks(kind, target, block, rows, exponents):
    codes, generator = (
        torch.arange(256, dtype=torch.uint8).repeat(3, 5, 1).view(kind[0]),
        torch.Generator().manual_seed(0),
    )
    scales = torch.rand((3, -(-5 // block[0]), -(-256 // block[1])), generator=generator)
    scales = (scales * 20 + 110).to(torch.uint8) if exponents else scales
    given_scales = lazy(scales, Layout("U8", -1, 1, 1) if exponents else F32)
    found = scaled(lazy(codes, Layout(kind[1], -1, 1, 1)), given_scales, [block], target[1]).read(*rows)
    expected = dequantized(codes, scales, block, target[0]).flatten(0, 1)[slice(*rows)]
    assert found.shape == (len(expected), target[1].row_bytes(256))
    if len(found):
        assert np.array_equal(torch.from_numpy(found).view(target[0]).float(), expected.float(), equal_nan=True)


def test_compressed_tensors_mxfp4_stays_packed_and_exact(tiny, tmp_path):
    stored, generator = load_file(tiny("llama").folder / "model.safetensors"), torch.Generator().manual_seed(0)
    height, width = stored.pop(name := "model.layers.1.mlp.up_proj.weight").shape
    codes = torch.randint(256, (height, width // 2), generator=generator, dtype=torch.uint8)
    scales = torch.randint(119, 125, (height, width // 32), generator=generator, dtype=torch.uint8)
    stored |= {f"{name}_packed": codes, f"{name}_scale": scales}
    saved(tiny("llama"), tmp_path / "m", stored, compressed("mxfp4-pack-quantized", num_bits=4, group_size=32))
    convert(tmp_path / "m", tmp_path / "m.gguf", "Q8_0")
    found = open_checkpoint(tmp_path / "m.gguf").tensors["blk.1.ffn_up.weight"]
    expected = convert_moe_packed_tensors(codes.view(1, height, -1, 16), scales[None], dtype=torch.float32)[0].T
    assert found.layout == MXFP4
    assert np.array_equal(gguf.dequantize(found.read(0, height), gguf.GGMLQuantizationType.MXFP4), expected)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        *(({"quantization_config": {"quant_method": x}}, x) for x in ("gptq", "awq", "modelopt", "quark", "mxfp4")),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "mlx"),
        ({"text_config": {"quantization_config": {"quant_method": "gptq"}}}, "gptq"),
        ({"quantization_config": compressed("pack-quantized", type="int", num_bits=4)}, "4-bit 'int'"),
        ({"quantization_config": compressed("nvfp4-pack-quantized", num_bits=4)}, "nvfp4"),
        ({"quantization_config": compressed(symmetric=False)}, "symmetric"),
        ({"quantization_config": compressed() | {"transform_config": {"config_groups": {}}}}, "transforms"),
        ({"quantization_config": compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}}, "sparse-24"),
        ({"quantization_config": {"quant_method": "fp8", "expert_dtype": "int4"}}, "expert_dtype"),
        ({"quantization_config": blocks(0, 128)}, "weight_block_size"),
    ],
)
def test_other_schemes_are_refused_by_name_from_the_config(config, cause):
    from plait.models import recognise

    with pytest.raises(PlaitError, match=cause):
        recognise({"model_type": "llama"} | config)


@pytest.mark.parametrize(
    ("suffix", "value", "cause"),
    [
        ("_scale_inv", None, "scales are missing"),
        ("_scale_inv", torch.ones(8, 8), r"does not fit .* in blocks of \[32, 32\]"),
        ("_scale_inv", torch.ones(1, dtype=torch.int32), "I32"),
        ("_zero_point", torch.ones(1), "not zero"),
    ],
)
def test_scales_that_do_not_fit_are_refused(tiny, tmp_path, suffix, value, cause):
    stored = in_fp8(tiny("llama"))[0] | {f"model.layers.0.mlp.up_proj.weight{suffix}": value}
    with pytest.raises(PlaitError, match=cause):
        describe(
            saved(tiny("llama"), tmp_path / "m", {k: x for k, x in stored.items() if x is not None}, blocks(32, 32))
        )


def test_blocks_of_keys_may_start_again_at_each_head(tiny, tmp_path):
    model, name = tiny("mimo2"), "model.layers.1.self_attn.k_proj.weight"
    tensors = load_file(model.folder / "model.safetensors")
    # Two heads of 48 rows take two blocks of 32 each, where their 96 rows would take three.
    codes, scales = (tensors[name] * 100).to(E4M3), torch.arange(1.0, 17).reshape(4, 4) / 900
    file = saved(model, tmp_path / "model", tensors | {name: codes, f"{name}_scale_inv": scales}, blocks(32, 32))
    expected = dequantized(codes.reshape(2, 48, -1), scales, (32, 32)).flatten(0, 1)
    assert np.array_equal(describe(file).tensors["blk.1.attn_k.weight"].floats(), expected)
