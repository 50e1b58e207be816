import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from plait.errors import FileError, PlaitError, UnsupportedError
from plait.formats import open_checkpoint
from plait.formats.safetensors import INDEX, WEIGHTS
from tests.formats import fuzzed


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama").folder, tmp_path / "a model")


@pytest.fixture
def sharded(tiny, tmp_path):
    return shutil.copytree(tiny("llama", max_shard_size="600KB", dtype="bfloat16").folder, tmp_path / "shards")


def test_tensors_equal_those_that_safetensors_reads(folder, sharded):
    assert len(list(sharded.glob("*.safetensors"))) > 1
    for source in (folder, sharded):
        expected = {name: value for path in source.glob("*.safetensors") for name, value in load_file(path).items()}
        tensors = open_checkpoint(source).tensors
        assert tensors.keys() == expected.keys()
        for name, tensor in tensors.items():
            assert np.array_equal(tensor.floats(), expected[name].float().numpy())


def test_a_folder_opens_by_its_weights_file_and_with_a_bom(folder):
    config = folder / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    checkpoint = open_checkpoint(folder / WEIGHTS)
    assert (checkpoint.kind, checkpoint.name, checkpoint.metadata["model_type"]) == ("hf", "a model", "llama")


def test_a_missing_shard_is_named(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(FileError, match=shard.name):
        open_checkpoint(sharded)


def test_an_index_cannot_point_outside_its_folder(folder, sharded):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": f"../{folder.name}/{WEIGHTS}"}}))
    with pytest.raises(FileError, match="not a file in its folder"):
        open_checkpoint(sharded)


def test_pickled_weights_are_refused_but_the_tokenizer_is_reachable(folder):
    (folder / WEIGHTS).rename(folder / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match="pickled"):
        open_checkpoint(folder)
    assert open_checkpoint(folder, weights=False).path == folder


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (WEIGHTS, lambda data: data[:-1], "cut short"),
        (WEIGHTS, lambda data: data[:100], "cut short"),
        (WEIGHTS, lambda data: data[:3], "cut short"),
        (WEIGHTS, lambda data: b"", "empty"),
        (WEIGHTS, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (WEIGHTS, lambda data: data.replace(b'"F32"', b'"F16"', 1), "disagree"),
        ("config.json", lambda data: data[:-9], "not valid JSON"),
        ("config.json", lambda data: b"[" * 100_000, "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: b"<html>", "web page"),
    ],
)
def test_damaged_files_are_named(folder, name, change, cause):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(FileError, match=f"{name}.*{cause}"):
        open_checkpoint(folder)


numbers = st.lists(st.one_of(st.integers(-2, 8), st.just(2**70), st.none()), max_size=3)
fields = {"dtype": st.sampled_from(["F32", "U8", "F4", 3]), "shape": numbers, "data_offsets": numbers}


@settings(fuzzed, max_examples=200)
@given(change=st.fixed_dictionaries({}, optional=fields), name=st.text(max_size=2))
def test_a_malformed_header_is_refused_or_stays_inside_the_file(folder, change, name):
    header = json.dumps({name: {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | change}).encode()
    (folder / WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    try:
        tensor = open_checkpoint(folder).tensors[name]
    except PlaitError as error:
        assert str(error).isprintable() and WEIGHTS in str(error)
    else:
        assert tensor.read(0, tensor.rows).tobytes() == bytes(tensor.nbytes)
