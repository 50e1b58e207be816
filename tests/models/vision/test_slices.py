"""MiniCPM-V, Youtu-VL and CogVLM, beyond the conformance tests."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import plait
from plait.formats import open_checkpoint
from plait.models.vision.description import Vision
from plait.models.vision.family import Grid
from plait.quant.tensor import Tensor
from tests.models.running import TOLERANCE
from tests.models.vision.seeing import Seer, picture
from tests.tiny import nmse


def changed(tiny, tensors=lambda stored: stored, **settings):
    """The model, with these changes to its mmproj file."""
    seer = Seer(tiny.gguf)
    mmproj = open_checkpoint(seer.vision.path)
    metadata = mmproj.metadata | {f"clip.{key.replace('__', '.')}": value for key, value in settings.items()}
    seer.vision = Vision(replace(mmproj, metadata=metadata, tensors=tensors(dict(mmproj.tensors))))
    seer.encoder = seer.vision.encoder
    return seer


def test_slices_are_those_of_transformers_at_any_size(tiny):
    encoder, slicer = Seer(tiny("minicpmv4.6").folder).encoder, tiny("minicpmv4.6").processor.image_processor
    sizes = [(48, 48), (49, 48), (67, 67), (96, 96), *np.random.default_rng(0).integers(1, 200, (40, 2)).tolist()]
    for size in sizes:
        made, pieces = slicer([picture(*size)]), encoder.layout(*size)
        assert [list(piece) for piece in pieces if isinstance(piece, Grid)] == (made["target_sizes"] // 4).tolist()
        assert pieces.count("\n") == max(made["grids"][0][0] - 1, 0)


def test_without_the_early_merger_rows_match_transformers(tiny):
    model, image = tiny("minicpmv4.6"), picture(70, 50)
    made = model.processor.image_processor([image], downsample_mode="4x", return_tensors="pt")
    expected = model.model.model.get_image_features(made["pixel_values"], made["target_sizes"], "4x").pooler_output
    found = changed(model, vision__projector__scale_factor=2).rows(image)
    assert nmse(np.concatenate(found), np.concatenate(expected)) <= TOLERANCE


def test_a_chat_numbers_its_pictures(tiny):
    with plait.load(tiny("minicpmv-wide").folder) as model:
        messages = [{"role": "user", "content": [picture(20, 20), picture(30, 20), "the"]}]
        rows = "<image>" + "(<image>./</image>)" * 6 + "</image>\n"
        assert f"<image_id>0</image_id>{rows}<image_id>1</image_id>{rows}the" in model.chat_prompt(messages).text


def test_version_2_5_nests_its_slices_and_older_files_run_every_layer(tiny):
    model = tiny("minicpmv-wide")
    older = changed(model, minicpmv_version=2, vision__block_count=1, vision__plait__image_ids=None)
    text = "".join(piece if isinstance(piece, str) else "." for piece in older.vision.layout(90, 45, 0))
    assert text == "<image>.</image><slice><image>.</image><image>.</image></slice>"
    assert np.array_equal(*(seer.rows(picture(9, 9)) for seer in (older, Seer(model.gguf))))


def test_youtu_shrinks_a_picture_to_its_bound(tiny):
    vision = Seer(tiny("youtu-vl").folder).vision
    assert [vision.encoder.grid(*size) for size in ((768, 768), (769, 768))] == [(96, 96), (95, 95)]
    vision.limit(6)
    assert [vision.encoder.grid(*size) for size in ((48, 32), (60_000, 3))] == [(2, 3), (1, 1)]


@pytest.mark.peer
def test_cogvlm_gives_the_rows_of_llama_cpp_if_the_class_row_takes_the_last_position(tiny):
    from benchmarks.peer import SeeingPeer

    def rolled(tensors):
        table = tensors["v.position_embd.weight"]
        return tensors | {table.name: Tensor.of(table.name, np.roll(table.floats(), 1, axis=0))}

    seer, image = changed(tiny("cogvlm"), rolled), picture(32, 32)
    with closing(SeeingPeer(tiny("cogvlm").gguf, seer.vision.path, threads=1, size=256)) as llama:
        assert nmse(llama.rows(image, seer.encoder.width), seer.rows(image)) <= TOLERANCE
