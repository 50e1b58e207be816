"""What CogVLM and Granite Switch do beyond the conformance tests."""

import json
import shutil

import numpy as np
import pytest

import plait
from plait.backends.cpu.backend import CpuBackend
from plait.convert import convert
from plait.errors import FileError, UnsupportedError
from plait.formats import open_checkpoint
from plait.measure import imatrix
from plait.models import describe
from plait.models.families.granite_switch import latest
from plait.quant.layouts import F16, Q8_0
from tests.adapters import merged, random_adapter, translated
from tests.backends.ops import runner
from tests.models.running import TOLERANCE, batch, every_row, reference, running, tokens
from tests.models.test_peer import peer
from tests.recipes.by_row import CONTROLS
from tests.tiny import WIDTH, nmse


@pytest.mark.parametrize("kv_type", [F16, Q8_0], ids=str)
def test_the_last_control_token_wins_far_into_a_text(kv_type):
    ids, backend = np.zeros(300, int), CpuBackend(threads=1)
    ids[[3, 4, 5, 255, 256, 290]] = [8, 7, 8, 9, 7, 9]
    ids[100:120] = -1 - np.arange(20)
    run = runner(backend, latest(((9,), (7,), (8,))), 10, kv_type)
    for first in (0, 2**20 - 257):
        found = run(np.zeros((300, 1)), tokens=ids, positions=np.tile(first + np.arange(300)[:, None], 4))
        assert found.argmax(1).tolist() == [0] * 3 + [2, 1] + [2] * 250 + [0] + [1] * 34 + [0] * 10
    backend.close()


def test_a_leading_control_token_returns_to_the_base_model(tiny):
    model, ids = tiny("graniteswitch", num_adapters=2), tokens(75)
    assert nmse(every_row(model.description, ids), reference(model.model, input_ids=ids).logits[0]) <= TOLERANCE


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"dual_stream": True}, UnsupportedError, "dual_stream"),
        ({"num_local_experts": 4}, UnsupportedError, "num_local_experts"),
        ({"adapter_kinds": ["classifier"]}, UnsupportedError, "adapter_kinds"),
        ({"adapter_token_ids": [4, 4, 5]}, FileError, "different tokens"),
        ({"adapter_substitute_token_ids": [4, 5, 320]}, FileError, "3 tokens below 320"),
        ({"max_lora_rank": 4}, FileError, "lora_a is"),
    ],
)
def test_other_switches_are_refused_by_name(tiny, tmp_path, change, error, cause):
    config = shutil.copytree(tiny("graniteswitch").folder, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(error, match=cause):
        describe(open_checkpoint(config))


def test_quantizing_leaves_the_built_in_adapters_as_floats(tiny, tmp_path):
    convert(tiny("graniteswitch").folder, tmp_path / "model.gguf", "Q8_0")
    quantized, ids = describe(open_checkpoint(tmp_path / "model.gguf")), tokens(75)
    assert [quantized.tensors[name].layout for name in ("blk.0.attn_q.lora_a", "token_embd.weight")] == [F16, Q8_0]
    assert nmse(every_row(quantized, ids), every_row(tiny("graniteswitch").description, ids)) <= 5e-3


@pytest.mark.parametrize("name", ["cogvlm", "graniteswitch"])
def test_a_loaded_adapter_changes_the_rows_of_its_own_matrices(tiny, name):
    description, rows = tiny(name).description, np.random.default_rng(0).normal(size=(5, WIDTH))
    adapters, found = {random_adapter(description, 0, only=only): 1.0 for only in ("qkv.weight", "down.weight")}, []
    for model, mix in ((description, adapters), (merged(translated(tiny(name)), adapters), None)):
        with running(model) as context:
            spans = {"tokens": tokens(20), "adapters": mix}, {"embeddings": rows, "adapters": mix}
            found.append(context.decode(batch(*spans)).logits)
    assert nmse(*found) <= TOLERANCE


def test_an_importance_matrix_counts_only_the_rows_that_a_matrix_gets(tiny):
    with plait.load(tiny("cogvlm").folder, quiet=True) as model:
        sums = imatrix(model, tokens(83), chunk_size=40).matrix.sums
    assert [sums[f"blk.0.{name}.weight"].counts for name in ("ffn_down", "vis_down")] == [80, 0]


@pytest.mark.peer
@pytest.mark.parametrize("control", CONTROLS)
def test_llama_cpp_switches_alike_at_one_control_token(tiny, control):
    ids = [token for token in tokens(50) if token not in CONTROLS]
    ids[20] = control
    with peer(tiny("graniteswitch").gguf) as llama:
        assert nmse(llama.decode({0: ids}, "all"), every_row(tiny("graniteswitch").description, ids)) <= TOLERANCE


@pytest.mark.peer
def test_llama_cpp_gives_embedding_rows_the_visual_expert_too(tiny):
    rows = np.random.default_rng(0).normal(size=(9, WIDTH)).astype(np.float32)
    with running(tiny("cogvlm").description) as context:
        found = context.decode(batch({"embeddings": rows}, {"tokens": [5, 6]})).logits[-2:]
    with peer(tiny("cogvlm").gguf) as llama:
        llama.run_embeddings(0, rows)
        # Asked for only the last row's logits, it gives the first's.
        assert nmse(llama.decode({0: [5, 6]}, "all"), found) <= TOLERANCE
