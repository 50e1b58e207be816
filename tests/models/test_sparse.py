"""Which layers have an indexer, and the settings that are refused."""

from dataclasses import replace

import numpy as np
import pytest

from plait.errors import PlaitError
from plait.formats import open_checkpoint
from plait.graph.sparse import AttendChosen
from plait.models import describe
from tests.models.running import TOLERANCE, batch, every_row, running, tokens
from tests.models.test_latent import edited
from tests.mtp import drafted, with_own_head
from tests.tiny import LAYERS, Tiny, nmse

TYPES = "glm-dsa.attention.indexer.types"


def owners(description):
    """For each layer, the one whose indexer chooses its rows."""
    return [node.chosen.memory.state.layer for node in description.graph().nodes if isinstance(node, AttendChosen)]


@pytest.mark.parametrize("name", ["deepseek-v32", "glm-dsa"])
def test_the_tolerance_shows_one_row_too_many(tiny, name):
    wrong, ids = describe(open_checkpoint(tiny(name).folder), overrides={"attention.indexer.top_k": 25}), tokens(40)
    found, expected = every_row(wrong, ids), every_row(tiny(name).description, ids)
    assert np.array_equal(found[:24], expected[:24]) and nmse(found, expected) > 2 * TOLERANCE


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"index_topk_pattern": "FSS"}, [0, 0, 0]),
        ({"index_topk_pattern": ["full", "shared", "shared"]}, [0, 0, 0]),
        ({"index_topk_pattern": None, "index_topk_freq": 4}, [0, 1, 1]),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 1}, [0, 0, 0]),
    ],
)
def test_other_spellings_of_shared_choices(tiny, tmp_path, config, expected):
    folder = edited(tiny("glm-dsa"), tmp_path / "edited", indexer_types=None, **config)
    description = describe(open_checkpoint(folder))
    assert owners(description) == expected
    assert [state.layer for state in description.states if state.name == "index"] == sorted(set(expected))


def test_a_file_that_lists_no_indexers_is_known_by_its_context_length(tmp_path):
    file = open_checkpoint(Tiny("glm-dsa", tmp_path / "model", num_hidden_layers=7, indexer_types=["full"] * 7).gguf)
    metadata = {key: value for key, value in file.metadata.items() if key != TYPES}
    assert owners(describe(replace(file, metadata=metadata))) == list(range(7))
    longer = metadata | {"glm-dsa.context_length": 1 << 20}
    assert owners(describe(replace(file, metadata=longer))) == [0, 1, 2, 2, 2, 2, 6]


def test_a_head_without_an_indexer_reads_every_row(headed):
    file, found = open_checkpoint(headed("glm-dsa").folder), []
    kept = {name: tensor for name, tensor in file.tensors.items() if f".{LAYERS}.self_attn.indexer." not in name}
    for description in (headed("glm-dsa").description, with_own_head(replace(file, tensors=kept))):
        with running(description) as context:
            context.decode(batch({"tokens": tokens(24)}))
            found.append(drafted(context, [5, 6]))
    # No row attends to the first, so the second draft is the first to have more than 24 in sight.
    assert nmse(found[0][0], found[1][0]) < 1e-6 < nmse(found[0][1], found[1][1])


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("indexer_types", ["shared", "full", "shared"], "first layer has an indexer"),
        ("indexer_types", ["full", "full", "full"], "blk.2.indexer"),
        ("indexer_types", ["full", "some", "shared"], "indexer_types"),
        ("indexer_rope_interleave", False, "indexer_rope_interleave"),
        ("rope_interleave", False, "rope_interleave"),
        ("index_topk", 0, "index_topk"),
        ("index_topk", 1 << 40, "top_?k"),
        ("index_head_dim", 32, "indexer"),
        ("q_lora_rank", 0, "q_lora_rank"),
    ],
)
def test_other_settings_are_refused_by_name(tiny, tmp_path, key, value, named):
    with pytest.raises(PlaitError, match=named):
        describe(open_checkpoint(edited(tiny("glm-dsa"), tmp_path / "edited", **{key: value})))
