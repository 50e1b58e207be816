"""What every vision family must do. A family is covered by being registered and having a VISION recipe."""

from functools import cache

import numpy as np
import pytest

from plait.convert import quantizer
from plait.models.vision import stage
from plait.models.vision.families import VISION_FAMILIES
from plait.models.vision.family import Grid
from plait.quant.layouts import Q8_0
from tests.models.running import TOLERANCE
from tests.models.vision.seeing import Seer, layout, picture, reference
from tests.tiny import VISION, nmse

recipes = pytest.mark.parametrize("name", VISION)


def pictures(name):
    return [picture(*size, seed) for seed, size in enumerate(VISION[name].sizes)]


@pytest.fixture(scope="module")
def seen(tiny):
    """seen(name) is the folder's model, and its spans for a prompt with the recipe's pictures."""

    def see(name):
        seer = Seer(tiny(name).folder)
        return seer, seer.spans(pictures(name))

    return cache(see)


def test_every_registered_kind_of_checkpoint_has_a_recipe(tiny):
    registered = {(name, source.model_type) for name, family in VISION_FAMILIES.items() for source in family.sources}
    assert {
        (Seer(tiny(name).folder).family.projector, tiny(name).model.config.model_type) for name in VISION
    } == registered


@recipes
def test_layout_positions_and_logits_match_transformers(tiny, seen, name):
    seer, spans = seen(name)
    ids, positions, logits = reference(tiny(name), seer.prompt(len(VISION[name].sizes)), pictures(name))
    assert layout(spans) == ids
    found = np.concatenate([span["positions"] for span in spans])[:, :3]
    assert np.array_equal(found, np.broadcast_to(positions, found.shape))
    assert nmse(seer.logits(spans), logits) <= TOLERANCE


@recipes
def test_the_causality_and_position_rules_are_pinned_and_matter(seen, name):
    seer, spans = seen(name)
    multi_axis = seer.family.offsets(Grid(2, 3)) is not None
    assert (seer.family.bidirectional, multi_axis) == (VISION[name].bidirectional, VISION[name].multi_axis)
    expected = seer.logits(spans)
    flipped = [span | {"causal": not span["causal"]} if "causal" in span else span for span in spans]
    assert nmse(seer.logits(flipped), expected) > 10 * TOLERANCE
    linear = nmse(seer.logits([span | {"positions": None} for span in spans]), expected)
    assert linear > 10 * TOLERANCE if multi_axis else linear == 0


@recipes
def test_the_converted_pair_gives_the_same_results(tiny, seen, name):
    (seer, spans), converted = seen(name), Seer(tiny(name).gguf)
    assert converted.vision.path.name == f"mmproj-{tiny(name).gguf.name}"
    again = converted.spans(pictures(name))
    assert layout(again) == layout(spans)
    # A file holds settings as float32, and config.json as decimals.
    assert nmse(converted.logits(again), seer.logits(spans)) <= 1e-6


@recipes
@pytest.mark.parametrize("work", [10**7, 3 * 10**8])
def test_bits_do_not_depend_on_threads_or_on_the_work_in_a_step(seen, monkeypatch, name, work):
    seer, image = seen(name)[0], pictures(name)[0]
    expected = np.concatenate(seer.rows(image))
    monkeypatch.setattr(stage, "STEP_WORK", work)
    assert np.array_equal(np.concatenate(seer.rows(image, threads=3)), expected)


@recipes
@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (2, 1500)])
def test_tiny_and_thin_pictures_give_the_rows_that_their_layout_promises(seen, name, size):
    spans = seen(name)[0].spans([picture(*size)])
    assert np.isfinite(np.concatenate([span["embeddings"] for span in spans if "embeddings" in span])).all()


@recipes
def test_quantizing_applies_to_the_encoder(tiny, seen, name):
    quantized, image = Seer(tiny(name).folder, quantizer("Q8_0")), pictures(name)[0]
    tensors = quantized.vision.tensors
    # Gemma's encoders need have no such layer.
    assert (tensors.get("v.blk.0.attn_out.weight") or tensors["mm.input_projection.weight"]).layout == Q8_0
    assert 0 < nmse(np.concatenate(quantized.rows(image)), np.concatenate(seen(name)[0].rows(image))) <= 5e-3
