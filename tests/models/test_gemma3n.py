"""Gemma 3n's text side, in the forms that its publisher and llama.cpp's converter give it."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from plait.adapter import Changes, LowRank
from plait.errors import PlaitError
from plait.formats import open_checkpoint
from plait.graph.adapters import Expand
from plait.models import describe
from tests.models.running import TOLERANCE, every_row, reference
from tests.models.test_peer import peer
from tests.models.test_windowed import IDS, altered, same
from tests.tiny import Tiny, nmse


def test_as_first_published(tiny, tmp_path):
    older = {"rope_theta": 500, "rope_local_base_freq": 100, "rope_scaling": {"rope_type": "linear", "factor": 4}}

    def with_unread(stored):
        unread = {name: x for name, x in stored.items() if ".1.self_attn.k_" in name or ".1.self_attn.v_" in name}
        assert len(unread) == 3
        return stored | {name.replace(".1.", ".3."): -x for name, x in unread.items()}

    model = tiny("gemma3n")
    assert same(altered(model, tmp_path / "m", older, ["rope_parameters"], with_unread), model)
    assert [state.layer for state in model.description.states] == [0, 1]


def test_a_file_may_count_shared_layers_with_a_float(tiny):
    file = open_checkpoint(tiny("gemma3n").gguf)
    metadata = file.metadata | {"gemma3n.attention.shared_kv_layers": 2.0}
    assert same(replace(file, metadata=metadata), tiny("gemma3n"))


def test_the_corrected_stream_may_go_unscaled(tiny):
    model = tiny("gemma3n", altup_correct_scale=False)
    assert nmse(every_row(model.description, IDS), reference(model.model, input_ids=IDS).logits[0]) <= TOLERANCE


@pytest.mark.parametrize("cutoffs", [[1.0, -0.5244, -math.inf, -math.inf], [0.8416, -math.inf, -math.inf, -math.inf]])
def test_the_recipe_shows_a_wrong_cutoff(tiny, cutoffs):
    wrong = describe(open_checkpoint(tiny("gemma3n").folder), overrides={"activation_sparsity_scale": cutoffs})
    assert nmse(every_row(wrong, IDS), every_row(tiny("gemma3n").description, IDS)) > 2 * TOLERANCE


def test_an_adapter_follows_the_reordered_prediction_matrix(tiny):
    change = torch.arange(16.0)[:, None]
    pair = LowRank(np.ones((1, 4), np.float32), change.numpy())
    graph = tiny("gemma3n").description.graph(adapters=[Changes({"blk.0.altup_predict_coef.weight": pair}, {})])
    ((term,),) = (node.terms for node in graph.nodes if isinstance(node, Expand))
    assert np.array_equal(term.pair.b.ravel(), change.reshape(4, 4).T.ravel())


def test_an_adapter_may_change_the_keys_of_a_layer_that_shares_them(tiny):
    pair = LowRank(np.ones((1, 128), np.float32), np.ones((64, 1), np.float32))
    graph = tiny("gemma3n").description.graph(adapters=[Changes({"blk.3.attn_k.weight": pair})])
    assert not any(isinstance(node, Expand) for node in graph.nodes)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"altup_active_idx": 1}, "altup_active_idx"),
        ({"altup_num_inputs": 3}, "altup_proj"),
        ({"activation_sparsity_pattern": [1.0, 0, 0, 0]}, "activation_sparsity_pattern"),
        ({"activation_sparsity_pattern": [0.5, "x", 0, 0]}, "activation_sparsity_pattern"),
        ({"intermediate_size": [160]}, "intermediate_size"),
        ({"num_kv_shared_layers": 3}, "no earlier layer"),
    ],
)
def test_settings_are_refused_by_name(tiny, tmp_path, settings, cause):
    with pytest.raises(PlaitError, match=cause):
        describe(altered(tiny("gemma3n"), tmp_path / "m", settings))


@pytest.mark.peer
def test_llama_cpp_runs_a_model_with_the_sizes_that_it_fixes(tmp_path):
    # Its gates' deviation divides by one less than their number, so they must be many.
    fixed = {"num_hidden_layers": 25, "num_kv_shared_layers": 5, "intermediate_size": 4096}
    fixed |= {"hidden_size_per_layer_input": 256, "laurel_rank": 64, "final_logit_softcapping": 30.0}
    model = Tiny("gemma3n", tmp_path / "m", **fixed, layer_types=None, activation_sparsity_pattern=None)
    # So many random layers would magnify rounding errors, unless each changes the streams less.
    for name, weight in model.model.named_parameters():
        if ".post_" in name or "_coefs" in name:
            weight *= 0.2
    model.model.save_pretrained(model.folder)
    with peer(model.gguf) as llama:
        assert nmse(llama.decode({0: IDS}, "all"), every_row(model.description, IDS)) <= TOLERANCE
