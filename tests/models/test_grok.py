"""Grok 2's files, which are cut up by GPU, and where llama.cpp departs from its publisher."""

import shutil
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from plait.errors import FileError, UnsupportedError
from plait.formats import open_checkpoint
from plait.models import describe
from tests.models.running import TOLERANCE, every_row, tokens
from tests.models.test_peer import peer
from tests.tiny import nmse


@pytest.fixture
def sliced(tiny, tmp_path):
    files = defaultdict(dict)
    for name, values in load_file(tiny("grok-2").folder / "model.safetensors").items():
        if ".experts." not in name:
            files["00000-TP-common"][name] = values
            continue
        for gpu, part in enumerate(values.chunk(4, dim=int(".w2." in name))):
            files[f"0000{name.split('.')[-2][1]}-TP-{gpu:03}"][name] = part.contiguous()
    for name, tensors in files.items():
        save_file(tensors, tmp_path / f"pytorch_model-{name}.safetensors")
    shutil.copy(tiny("grok-2").folder / "config.json", tmp_path)
    return tmp_path


def test_slices_are_joined(tiny, sliced):
    found, expected = describe(open_checkpoint(sliced)).tensors, tiny("grok-2").description.tensors
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name].floats(), expected[name].floats()) for name in found)


@pytest.mark.parametrize(
    ("gpu", "renamed", "words"),
    [
        (1, "lost", r"shard 1 of tensor .*w2.weight is missing"),
        (3, "lost", r"ffn_down_exps.weight is \[8, 128, 48\]"),
        (3, "pytorch_model-00009-TP-002.safetensors", "which another file has too"),
    ],
)
def test_a_missing_or_repeated_slice_is_named(sliced, gpu, renamed, words):
    (sliced / f"pytorch_model-00002-TP-00{gpu}.safetensors").rename(sliced / renamed)
    with pytest.raises(FileError, match=words):
        describe(open_checkpoint(sliced))


@pytest.mark.parametrize(
    ("setting", "words"),
    [({"architectures": ["GitForCausalLM"]}, "this kind of git model"), ({"rope_type": "yarn_log"}, "rope_type")],
)
def test_other_models_and_scalings_are_refused(tiny, setting, words):
    folder = open_checkpoint(tiny("grok-2").folder)
    with pytest.raises(UnsupportedError, match=words):
        describe(replace(folder, metadata=folder.metadata | setting))


@pytest.mark.peer
def test_llama_cpp_differs_only_in_routing_and_temperature(tiny):
    theirs = {"expert_weights_norm": True, "router_logit_softcapping": 0, "attention.temperature_length": 1000}
    with peer(tiny("grok-2").gguf) as llama:
        found = every_row(describe(open_checkpoint(tiny("grok-2").gguf), overrides=theirs), tokens(75))
        assert nmse(llama.decode({0: tokens(75)}, "all"), found) <= TOLERANCE
