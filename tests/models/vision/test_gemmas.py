"""The encoders of Gemma 3n and 4: their sizes, and their files as llama.cpp's converter writes them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

import plait
from plait.errors import PlaitError
from plait.formats import open_checkpoint
from plait.formats.mmproj import mmproj_path
from plait.models.vision.description import Vision
from plait.quant.tensor import Tensor
from tests.models.running import TOLERANCE
from tests.models.vision.seeing import Seer, picture
from tests.tiny import nmse


def mmproj(model, settings=None, tensors=None):
    """The converted encoder without plait's own keys, and with other settings or tensors. None drops a tensor."""
    file = open_checkpoint(mmproj_path(model.gguf))
    metadata = {key: value for key, value in file.metadata.items() if ".plait." not in key}
    metadata |= {f"clip.vision.{key}": value for key, value in (settings or {}).items()}
    kept = {name: tensor for name, tensor in (file.tensors | (tensors or {})).items() if tensor}
    return replace(file, metadata=metadata, tensors=kept)


def edited(model, folder, file, **changes):
    shutil.copytree(model.folder, folder)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


@pytest.fixture(scope="module")
def tower(tiny):
    return Seer(tiny("gemma4-experts").folder).encoder


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.integers(1, 4000), st.integers(1, 4000))
@example(4000, 1)
@example(10, 705)
@example(700, 1000)
@example(120, 84)
def test_gemma4_resizes_any_picture_as_transformers_does(tower, width, height):
    expected = get_aspect_ratio_preserving_size(height, width, 4, 70 * 9, 3)
    assert tuple(count * 12 for count in tower.grid(width, height)) == expected


@pytest.mark.parametrize("name", ["gemma4-experts", "gemma4-unified"])
def test_gemma4_takes_another_budget(tiny, name):
    with plait.load(tiny(name).gguf, image_max_tokens=12, threads=1, context_size=256) as model:
        assert model.generate([picture(400, 300), "a"], max_tokens=1).usage.image_tokens == 12
    with pytest.raises(PlaitError, match="at most 140"):
        Seer(tiny(name).folder).vision.limit(141)


def test_gemma4_files_that_give_no_budget_have_the_published_one(tiny):
    tables = {"v.position_embd.weight": Tensor.of("tables", np.zeros((2, 1120, 64)))}
    assert Vision(mmproj(tiny("gemma4-unified"), tensors=tables)).encoder.grid(1400, 2000).cells == 280


def test_gemma3n_averages_a_larger_picture(tiny, tmp_path):
    model, image = tiny("gemma3n-seeing"), picture(512, 512)
    seer = Seer(edited(model, tmp_path / "m", "preprocessor_config.json", size={"height": 512, "width": 512}))
    pixels = torch.tensor(np.asarray(image) / np.float32(255)).permute(2, 0, 1)[None]
    assert nmse(seer.rows(image)[0][:-1], model.model.model.get_image_features(pixels).pooler_output[0]) <= TOLERANCE


def test_gemma3n_as_llama_cpp_converts_it(tiny):
    model, image = tiny("gemma3n-seeing"), picture(40, 30)
    seer, stored = Seer(model.gguf), mmproj(model).tensors
    expected = seer.rows(image)
    flat = {name: Tensor.of(name, stored[name].floats().ravel()) for name in stored if name.endswith(".gamma")}
    hearing = {"mm.a.embedding.weight": stored["mm.embedding.weight"]}
    seer.encoder = Vision(mmproj(model, {"block_count": 128, "attention.head_count": 8}, flat | hearing)).encoder
    assert np.array_equal(seer.rows(image), expected)


def test_gemma3n_reads_a_picture_in_a_chat(tiny):
    with plait.load(tiny("gemma3n-seeing").folder, threads=1, context_size=512) as model:
        reply = model.chat([{"role": "user", "content": [picture(40, 30), "the"]}], max_tokens=1)
    assert reply.usage.image_tokens == 257


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"image_size": 300}, {}, "no multiple of 256"),
        ({}, {"v.blk.1.0.dw_mid.conv.weight": None}, "v.blk.1.0.dw_mid.conv.weight is missing"),
        ({}, {"v.blk.3.0.pw_exp.conv.weight": None}, "level 3"),
        ({}, {"v.blk.2.1.attn.key.down_conv.weight": Tensor.of("wide", np.ones((32, 2, 3, 3)))}, "down_conv|wide"),
        ({}, {"v.blk.1.1.layer_scale.gamma": Tensor.of("short", np.ones(8))}, "gamma"),
    ],
)
def test_a_damaged_mobilenet_is_refused(tiny, settings, tensors, cause):
    with pytest.raises(PlaitError, match=cause):
        Vision(mmproj(tiny("gemma3n-seeing"), settings, tensors))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gemma3n-seeing", {"vision_soft_tokens_per_image": 64}, "vision_soft_tokens_per_image"),
        ("gemma3n-seeing", {"vision_config": {"architecture": "resnet50"}}, "architecture"),
        ("gemma3n-seeing", {"vision_config": {"model_args": {"pad_type": ""}}}, "model_args"),
        ("gemma4-experts", {"vision_config": {"patch_size": 8}}, "cells are 12 pixels"),
        ("gemma4-experts", {"vision_config": {"patch_size": 4, "hidden_activation": "relu"}}, "hidden_activation"),
    ],
)
def test_settings_are_refused_by_name(tiny, tmp_path, name, changes, cause):
    with pytest.raises(PlaitError, match=cause):
        Seer(edited(tiny(name), tmp_path / "m", "config.json", **changes))
