"""Phi-3's two sets of RoPE factors."""

import numpy as np
import pytest

from plait.errors import FileError
from plait.formats import open_checkpoint
from plait.models import describe
from tests.models.running import TOLERANCE, batch, reference, running, tokens
from tests.models.test_loading import changed
from tests.tiny import nmse

ORIGINAL = 64


@pytest.fixture
def phi3(tiny):
    return tiny("phi", original_max_position_embeddings=ORIGINAL, sliding_window=40)


def logits(description, size, rows):
    with running(description, size=size) as context:
        return context.decode(batch({"tokens": tokens(75)[:rows]})).logits


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_a_contexts_size_chooses_the_factors_for_all_its_rows(phi3, kind):
    description = describe(open_checkpoint(getattr(phi3, kind)))
    # transformers chooses by the length of its input.
    short, long = (reference(phi3.model, input_ids=tokens(75)[:rows]).logits[0] for rows in (ORIGINAL, 75))
    assert nmse(short, long[:ORIGINAL]) > 100 * TOLERANCE
    assert nmse(logits(description, ORIGINAL, ORIGINAL), short) <= TOLERANCE
    assert nmse(logits(description, ORIGINAL + 1, 20), long[:20]) <= TOLERANCE
    assert nmse(logits(description, 128, 75), long) <= TOLERANCE


def test_the_default_size_is_the_original_length(phi3):
    with running(phi3.description, size=None) as context:
        assert (context.size, phi3.description.context_length) == (ORIGINAL, 4096)


def test_both_kinds_of_context_share_the_weights(phi3):
    assert phi3.description.for_size(128).graph().matrices == phi3.description.graph().matrices


@pytest.mark.parametrize(("saved", "same", "other"), [(32, ORIGINAL, 128), (128, 256, ORIGINAL)])
def test_a_saved_sequence_loads_only_under_the_same_factors(phi3, tmp_path, saved, same, other):
    with running(phi3.description, size=saved) as context:
        context.decode(batch({"tokens": tokens(9)}))
        context.save(tmp_path / "saved")
    with running(phi3.description, size=same) as context:
        context.load(tmp_path / "saved")
        assert context.length() == 9
    with running(phi3.description, size=other) as context, pytest.raises(FileError, match="other weights or settings"):
        context.load(tmp_path / "saved")


@pytest.mark.parametrize("spelling", ["longrope", "su"])
def test_the_published_layout_of_the_config(phi3, spelling):
    given = open_checkpoint(phi3.folder).metadata["rope_parameters"]
    scaling = {"type": spelling, "short_factor": given["short_factor"], "long_factor": given["long_factor"]}
    older = {"rope_parameters": None, "rope_theta": 500, "partial_rotary_factor": 0.75, "rope_scaling": scaling}
    assert np.array_equal(logits(changed(phi3.folder, older), 128, 9), logits(phi3.description, 128, 9))
    with pytest.raises(FileError, match="long_factor must be a list of 12"):
        changed(phi3.folder, older | {"rope_scaling": scaling | {"long_factor": [1.0]}})
