"""Finding an encoder, refusing one that does not fit, and writing one."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from plait.convert import convert
from plait.errors import FileError, UnsupportedError
from plait.formats import open_checkpoint
from plait.formats.gguf_writer import write_gguf
from plait.formats.mmproj import mmproj_path
from plait.models import describe
from plait.models.vision.description import find_vision
from plait.quant.tensor import Tensor
from tests.models.vision.seeing import Seer, picture


def found(source, mmproj=None):
    checkpoint = open_checkpoint(source)
    return find_vision(checkpoint, describe(checkpoint), mmproj)


@pytest.fixture
def edited(tiny, tmp_path):
    """A copy of the Idefics3 pair. Each keyword is a function of the mmproj file's metadata or tensors."""

    def edit(metadata=dict, tensors=dict):
        model, mmproj = tmp_path / "m.gguf", open_checkpoint(mmproj_path(tiny("idefics3").gguf))
        shutil.copy(tiny("idefics3").gguf, model)
        write_gguf(mmproj_path(model), metadata(mmproj.metadata), tensors(mmproj.tensors))
        return model

    return edit


def test_a_text_model_has_none(tiny):
    assert found(tiny("llama").folder) is None
    assert found(tiny("llama").gguf) is None


def test_a_given_file_wins_and_serves_a_folder_too(tiny):
    other = mmproj_path(tiny("smolvlm").gguf)
    assert found(tiny("idefics3").gguf, other).path == other
    assert found(tiny("idefics3").folder, str(other)).path == other


def test_a_file_that_is_no_encoder_or_is_another_models_is_refused(tiny, edited):
    with pytest.raises(FileError, match="not an mmproj file"):
        found(tiny("idefics3").gguf, tiny("llama").gguf)
    with pytest.raises(FileError, match="does not go with a bert model"):
        found(tiny("bert").folder, mmproj_path(tiny("idefics3").gguf))
    narrow = {"mm.model.fc.weight": Tensor.of("narrow", np.zeros((96, 256)))}
    with pytest.raises(FileError, match=r"mmproj-m\.gguf: it belongs to another model: its rows are 96 wide"):
        found(edited(tensors=lambda tensors: tensors | narrow))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("projector_type", "pixtral", "'pixtral' is not supported"),
        ("vision.novelty", 1, "clip.vision.novelty is not supported"),
        ("vision.block_count", 1, "v.blk.1.* is no part"),
        ("vision.block_count", 3, "v.blk.2.* is missing"),
        ("vision.attention.head_count", 7, "heads do not fit"),
        ("vision.image_size", 64, "v.position_embd.weight is"),
        ("vision.patch_size", 0, "patch_size must be"),
        ("vision.image_std", [0.5, 0.0, 0.5], "image_std must be positive"),
        ("vision.projector.scale_factor", 3, "cannot shuffle"),
        ("vision.preproc_image_size", 10**6, "preproc_image_size must be"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(edited, key, value, cause):
    with pytest.raises((FileError, UnsupportedError), match=cause):
        found(edited(metadata=lambda metadata: {**metadata, f"clip.{key}": value}))


def test_an_older_file_with_its_feed_forward_names_swapped_gives_the_same_rows(tiny, edited):
    def swapped(tensors):
        names = (name.replace("_up", "_?").replace("_down", "_up").replace("_?", "_down") for name in tensors)
        return {name: replace(tensor, name=name) for name, tensor in zip(names, tensors.values(), strict=True)}

    def plain(metadata):
        return {key: value for key, value in metadata.items() if ".plait." not in key}

    image = picture(40, 20)
    assert np.array_equal(Seer(edited(plain, swapped)).rows(image), Seer(tiny("idefics3").gguf).rows(image))


def test_a_repositorys_file_is_downloaded_once_and_only_when_it_is_wanted(tiny, tmp_path, monkeypatch):
    model, snapshot = tiny("idefics3").gguf, tmp_path / "models--org--repo" / "snapshots" / "abc"
    remote, fetched = {"M-Q8_0.gguf": model, "mmproj-model-f16.gguf": mmproj_path(model)}, []
    snapshot.mkdir(parents=True)

    def download(repo, file, revision="abc", **_):
        fetched.append((repo, file, revision))
        return shutil.copy(remote[file], snapshot / file)

    listing = SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename=file) for file in remote])
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda repo, allow_patterns, **_: download(repo, *allow_patterns).parent
    )
    open_checkpoint("org/repo")
    assert len(fetched) == 1
    for _ in range(2):
        assert found("org/repo").path == snapshot / "mmproj-model-f16.gguf"
    assert fetched[1:] == [("org/repo", "mmproj-model-f16.gguf", "abc")]


def test_the_image_processors_settings_may_be_inside_the_processors(tiny, tmp_path):
    folder = shutil.copytree(tiny("idefics3").folder, tmp_path / "m")
    images = json.loads((folder / "preprocessor_config.json").read_bytes())
    (folder / "preprocessor_config.json").unlink()
    files, left_out, _ = convert(folder, tmp_path / "m.gguf")
    assert files == [tmp_path / "m.gguf"]
    assert "preprocessor_config.json" in left_out
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": images}))
    assert found(folder).metadata == found(tiny("idefics3").folder).metadata


def test_convert_writes_neither_file_over_an_existing_mmproj(tiny, tmp_path):
    (tmp_path / "mmproj-m.gguf").write_text("mine")
    with pytest.raises(FileError, match=r"mmproj-m\.gguf already exists"):
        convert(tiny("idefics3").folder, tmp_path / "m.gguf")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    seen = []
    files, *_ = convert(
        tiny("idefics3").gguf, tmp_path / "m.gguf", overwrite=True, progress=lambda *at: seen.append(at)
    )
    assert found(files[0]).path == files[1]
    assert seen == sorted(seen)
    assert seen[-1][0] == seen[-1][1] == seen[0][1]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(1, 400), st.integers(1, 400))
@example(96, 96)
@example(399, 400)
def test_idefics3_cuts_any_picture_as_transformers_does(tiny, width, height):
    model, image = tiny("idefics3"), picture(width, height)
    encoder, plain = found(model.folder).encoder, {"do_rescale": False, "do_normalize": False}
    expected = model.processor.image_processor([image], input_data_format="channels_first", **plain)["pixel_values"][0]
    assert np.array_equal(np.moveaxis(encoder.tiles(image), 3, 1), expected)
    assert sum(not isinstance(piece, str) for piece in encoder.layout(width, height)) == len(expected)
