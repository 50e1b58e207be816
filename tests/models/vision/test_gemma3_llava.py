"""Gemma 3 and LLaVA, in the forms that their publishers and llama.cpp's converters give them."""

import json
import re
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import plait
from plait.errors import PlaitError
from plait.formats import open_checkpoint
from plait.formats.gguf_writer import write_gguf
from plait.formats.mmproj import mmproj_path
from plait.models import recognise
from plait.models.hf.translate import translate
from plait.models.vision.hf import SIGLIP
from tests.models.running import TOLERANCE
from tests.models.vision.seeing import Seer, picture
from tests.tiny import Tiny, nmse

PICTURE = picture(70, 41)
CONFIG, PIXELS = "config.json", "preprocessor_config.json"
# From the names of today's modules to those that transformers has had.
_NESTED = {"vision_tower": "vision_tower.vision_model"}
_FIRST = {r"^model\.language_model": "language_model.model", r"^model\.": "", "^lm_head": "language_model.lm_head"}
LAYOUTS = {"today": {}, "nested": _NESTED, "first": _NESTED | _FIRST}


def edited(model, folder, file, **values):
    """A copy of a checkpoint. A dictionary is merged into its section, and `...` removes a key."""

    def merged(old, new):
        both = old | {
            key: merged(old[key], value) if isinstance(value, dict) and key in old else value
            for key, value in new.items()
        }
        return {key: value for key, value in both.items() if value is not ...}

    shutil.copytree(model.folder, folder)
    (folder / file).write_text(json.dumps(merged(json.loads((folder / file).read_text()), values)))
    return folder


def features(model, image, resizer=None):
    pixels = (resizer or model.processor.image_processor)([image], return_tensors="pt").pixel_values
    return model.model.model.get_image_features(pixels).pooler_output[0]


def as_first_converted(model, folder, **settings):
    """The pair of files, with none of plait's keys, and with the feed-forward names swapped as they once were."""
    path, stored = folder / "model.gguf", open_checkpoint(mmproj_path(model.gguf))
    shutil.copy(model.gguf, path)
    swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    names = {name: re.sub("|".join(swap), lambda found: swap[found[0]], name) for name in stored.tensors}
    tensors = {names[name]: replace(tensor, name=names[name]) for name, tensor in stored.tensors.items()}
    metadata = {key: value for key, value in stored.metadata.items() if ".plait." not in key}
    metadata |= {f"clip.{key}": value for key, value in settings.items()}
    write_gguf(mmproj_path(path), {key: value for key, value in metadata.items() if value is not ...}, tensors)
    return path


@pytest.mark.parametrize("name", ["gemma3-seeing", "llava"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_the_tensors(tiny, tmp_path, name, layout):
    model = tiny(name)
    folder, tensors = edited(model, tmp_path / "m", CONFIG), model.model.state_dict()
    for old, new in LAYOUTS[layout].items():
        tensors = {re.sub(old, new, key): tensor for key, tensor in tensors.items()}
    if layout == "first":
        tensors["vision_tower.vision_model.embeddings.position_ids"] = torch.arange(37)[None]
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    found, expected = Seer(folder), Seer(model.folder)
    assert np.array_equal(found.logits(found.spans([PICTURE])), expected.logits(expected.spans([PICTURE])))


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2"])
def test_a_sparse_text_config_means_what_it_does_to_transformers(tiny, kind):
    checkpoint = open_checkpoint(tiny("llava").folder)
    sparse = {"model_type": "llava", "text_config": {"model_type": kind}}
    whole = transformers.LlavaConfig(text_config={"model_type": kind}).to_dict()
    found, expected = (translate(replace(checkpoint, metadata=config)).metadata for config in (sparse, whole))
    assert found == expected
    assert found["general.architecture"] == kind.replace("mistral", "llama")


def test_a_null_window_is_none_and_not_the_default(tiny, tmp_path):
    folder = edited(tiny("llava-mistral"), tmp_path / "m", CONFIG, text_config={"sliding_window": None})
    assert {state.window for state in Seer(folder).description.states} == {None}


def test_siglip_defaults_are_those_of_transformers():
    assert {key: getattr(transformers.SiglipVisionConfig(), key) for key in SIGLIP} == SIGLIP


@pytest.mark.parametrize(
    ("name", "file", "values"),
    [
        ("llava", CONFIG, {"vision_config": dict.fromkeys(["hidden_act", "layer_norm_eps", "model_type"], ...)}),
        ("llava", CONFIG, dict.fromkeys(["vision_feature_layer", "vision_feature_select_strategy"], ...)),
        ("llava", CONFIG, {"vision_feature_layer": 2, "projector_hidden_act": ...}),
        ("llava", PIXELS, dict.fromkeys(["image_mean", "image_std", "resample", "do_center_crop"], ...)),
        ("llava", PIXELS, {"size": 53, "crop_size": 48, "do_pad": True}),
        ("llava", PIXELS, {"image_processor_type": ..., "feature_extractor_type": "CLIPFeatureExtractor"}),
        ("llava-qwen2", PIXELS, {"image_processor_type": "SiglipImageProcessorFast", "image_mean": ...}),
        ("gemma3-seeing", PIXELS, {"do_pan_and_scan": None, "resample": ..., "image_std": ...}),
    ],
)
def test_other_ways_to_say_the_same(tiny, tmp_path, name, file, values):
    found = Seer(edited(tiny(name), tmp_path / "m", file, **values)).rows(PICTURE)
    assert np.array_equal(found, Seer(tiny(name).folder).rows(PICTURE))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llava", {"vision_feature_layer": [0]}),
        ("llava", {"vision_feature_layer": [3, 3, -4]}),
        # With no class row, it is the first patch that goes.
        ("llava-qwen2", {"vision_feature_select_strategy": "default"}),
    ],
)
def test_unusual_choices_of_states_match_transformers(tmp_path, name, config):
    model = Tiny(name, tmp_path, **config)
    assert nmse(Seer(model.folder).rows(PICTURE)[0], features(model, PICTURE)) <= TOLERANCE


def test_gemmas_first_mmproj_files(tiny, tmp_path):
    model = tiny("gemma3-seeing")
    path = as_first_converted(model, tmp_path, has_llava_projector=False)
    assert nmse(Seer(path).rows(PICTURE)[0], features(model, PICTURE)) <= TOLERANCE


def test_llavas_first_mmproj_files_pad_the_picture_and_run_every_stored_layer(tiny, tmp_path):
    model = tiny("llava")
    absent = dict.fromkeys(["projector_type", "vision.feature_layer", "vision.image_aspect_ratio"], ...)
    path = as_first_converted(model, tmp_path, use_gelu=False, has_text_encoder=False, **absent)
    expected = features(model, PICTURE, transformers.LlavaImageProcessorPil(size=48, crop_size=48, do_pad=True))
    assert nmse(Seer(path).rows(PICTURE)[0], expected) <= TOLERANCE


def test_llava_chats_as_its_processor_does_even_with_no_image_token(tiny, tmp_path):
    model, stored = tiny("llava"), open_checkpoint(tiny("llava").gguf)
    # The first GGUF files have Vicuna's vocabulary as it was.
    pieces = [piece.replace("<image>", "<unused>") for piece in stored.metadata["tokenizer.ggml.tokens"]]
    write_gguf(tmp_path / "m.gguf", {**stored.metadata, "tokenizer.ggml.tokens": pieces}, stored.tensors)
    parts = [{"type": "text", "text": "what is in the"}, {"type": "image", "image": PICTURE}]
    for content in (parts, parts[:1]):
        messages = [{"role": "user", "content": content}]
        inputs = model.processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        expected = model.model.generate(**inputs, max_new_tokens=4, do_sample=False)[0]
        with plait.load(tmp_path / "m.gguf", mmproj=mmproj_path(model.gguf), threads=1, context_size=256) as loaded:
            reply = loaded.chat(messages, temperature=0, max_tokens=4)
        assert (reply.usage.prompt_tokens, reply.tokens) == (len(expected) - 4, expected[-4:].tolist())


@pytest.mark.parametrize(
    ("name", "file", "values", "named"),
    [
        ("gemma3-seeing", PIXELS, {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("gemma3-seeing", PIXELS, {"size": {"width": 64}}, "size.width"),
        ("gemma3-seeing", CONFIG, {"mm_tokens_per_image": 25}, "mm_tokens_per_image"),
        ("gemma3-seeing", CONFIG, {"mm_tokens_per_image": 400}, "mm_tokens_per_image"),
        ("llava", CONFIG, {"vision_feature_layer": -5}, "vision_feature_layer"),
        ("llava", CONFIG, {"vision_feature_layer": []}, "vision_feature_layer"),
        ("llava", CONFIG, {"vision_feature_select_strategy": "cls"}, "vision_feature_select_strategy"),
        ("llava", CONFIG, {"projector_hidden_act": "mish"}, "mish"),
        ("llava", CONFIG, {"vision_config": {"model_type": "pixtral"}}, "pixtral"),
        ("llava", CONFIG, {"text_config": {"model_type": "phi"}}, "text_config.model_type = 'phi'"),
        ("llava", PIXELS, {"image_processor_type": "LlavaNextImageProcessor"}, "LlavaNext"),
        ("llava", PIXELS, {"crop_size": 40}, "crop_size"),
        ("llava", PIXELS, {"do_center_crop": False}, "size"),
    ],
)
def test_a_folders_unsupported_settings_are_refused_by_name(tiny, tmp_path, name, file, values, named):
    with pytest.raises(PlaitError, match=re.escape(named)):
        Seer(edited(tiny(name), tmp_path / "m", file, **values))


@pytest.mark.parametrize("kind", ["llava_next", "llava_onevision"])
def test_llavas_that_tile_are_refused(kind):
    with pytest.raises(PlaitError, match=kind):
        recognise({"model_type": kind})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("vision.image_grid_pinpoints", [48, 96]),
        ("vision.image_aspect_ratio", "anyres"),
        ("vision.mm_patch_merge_type", "spatial_unpad"),
        ("vision.feature_layer", [3]),
        ("projector_type", "ldpv2"),
    ],
)
def test_an_mmproj_files_unsupported_settings_are_refused_by_name(tiny, tmp_path, key, value):
    with pytest.raises(PlaitError, match=re.escape(key)):
        Seer(as_first_converted(tiny("llava"), tmp_path, **{key: value}))


@pytest.mark.peer
def test_llama_cpp_differs_on_clip_only_by_putting_the_class_row_last(tiny):
    from benchmarks.peer import SeeingPeer

    model, image = tiny("llava"), picture(48, 48)
    embeddings = model.model.model.vision_tower.embeddings
    table = embeddings.position_embedding.weight
    with embeddings.register_forward_hook(lambda _, inputs, rows: (rows - table).roll(-1, 1) + table):
        expected = features(model, image, transformers.CLIPImageProcessorPil(size=48, crop_size=48))
    with closing(SeeingPeer(model.gguf, mmproj_path(model.gguf), threads=1, size=256)) as llama:
        assert nmse(llama.rows(image, expected.shape[1])[0], expected) <= TOLERANCE
