"""Qwen-VL and GLM-4V: their sizes, their files' layouts, and how a large picture's work is cut up."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import plait
from plait.backends.cpu.backend import CpuBackend, CpuPlan
from plait.errors import FileError, UnsupportedError
from plait.formats import open_checkpoint
from plait.models.vision import stage
from plait.models.vision.description import Vision, find_vision
from plait.runtime.stages import Runner
from tests.models.running import TOLERANCE, batch, embedded, every_row, running, tokens
from tests.models.vision.seeing import Seer, layout, picture
from tests.tiny import VISION, WIDTH, nmse

ENCODERS = ["qwen2vl", "qwen2.5vl", "qwen3vl", "qwen35", "glm4v"]
SIDES = st.integers(1, 400) | st.integers(1, 65_535)


def edited(tiny, folder, file, change):
    """A copy of the model, after `change` has been made to one of its JSON files."""
    shutil.copytree(tiny.folder, folder / "model")
    path = folder / "model" / file
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))
    return path.parent


@pytest.mark.parametrize("name", ["qwen2vl", "qwen35", "glm4v"])
def test_grids_match_transformers_and_thin_ones_keep_the_bound(tiny, name):
    encoder, processor = Seer(tiny(name).folder).encoder, tiny(name).processor.image_processor

    @settings(derandomize=True, max_examples=400, deadline=None)
    @given(SIDES, SIDES)
    # Halves round to even.
    @example(70, 98)
    @example(80, 112)
    def check(width, height):
        (grid,) = encoder.layout(width, height)
        if max(width, height) < 190 * min(width, height):
            assert 4 * grid.cells == processor.get_number_of_image_patches(height, width)
        elif max(width, height) > 210 * min(width, height):
            assert min(grid) == 1 and grid.cells * encoder.cell**2 <= 40_000

    check()


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("size", [(330, 190), (20, 1000)])
def test_rows_match_transformers(tiny, name, size):
    """Without the text model, in which a small error would be lost."""
    image = picture(*size)
    inputs = tiny(name).processor.image_processor([image], return_tensors="pt")
    result = tiny(name).model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"])
    expected = torch.cat([result.pooler_output, *result.get("deepstack_features", ())], dim=1)
    assert nmse(Seer(tiny(name).folder).rows(image)[0], expected) <= 1e-6


def test_deepstack_up_to_the_last_layer_matches_transformers(tiny):
    model, description = tiny("qwen3vl-uneven").model, tiny("qwen3vl-uneven").description
    wide = np.random.default_rng(0).normal(size=(20, 4 * WIDTH)).astype(np.float32)
    with running(description) as context:
        found = context.decode(batch({"tokens": tokens(5)}, {"embeddings": wide, "outputs": "last"})).logits
    rows, *deepstack = torch.tensor(wide).chunk(4, dim=1)
    states = model.get_decoder()(
        inputs_embeds=torch.cat([torch.tensor(embedded(model, tokens(5))), rows])[None],
        visual_pos_masks=torch.arange(25)[None] >= 5,
        deepstack_visual_embeds=deepstack,
    )
    assert nmse(found, model.lm_head(states.last_hidden_state[0, [*range(5), 24]])) <= TOLERANCE


@pytest.mark.parametrize("name", ["qwen2.5vl", "qwen35"])
def test_no_step_of_a_large_picture_passes_the_bound_on_work(tiny, monkeypatch, name):
    encoder, work, pauses = Seer(tiny(name).folder).encoder, [], []
    (tile,) = encoder.tiles(picture(330, 190))
    planned, run = CpuPlan.__init__, CpuPlan.run

    def remember(plan, backend, graph, *rest):
        planned(plan, backend, graph, *rest)
        plan.graph = graph

    def count(plan, step):
        products = len(step.tokens) * sum(matrix.rows * matrix.width for matrix in plan.graph.matrices)
        scores = step.ends.sum() * sum(node.width for node in plan.graph.nodes if hasattr(node, "queries"))
        work.append(2 * products + 4 * scores)
        return run(plan, step)

    monkeypatch.setattr(CpuPlan, "__init__", remember)
    monkeypatch.setattr(CpuPlan, "run", count)
    monkeypatch.setattr(stage, "STEP_WORK", 3 * 10**7)
    with closing(CpuBackend(threads=2)) as backend:
        encoder.encode(tile, Runner(backend, lambda: pauses.append(len(work))))
    assert pauses == list(range(len(work)))
    assert max(work) <= stage.STEP_WORK < sum(work) / 10


@pytest.mark.parametrize(("name", "cell_pixels"), [("qwen2vl", 28**2), ("qwen35", 32**2), ("glm4v", 2 * 28**2)])
def test_image_max_tokens_is_transformers_max_pixels(tiny, name, cell_pixels):
    image, processor = picture(330, 190), tiny(name).processor.image_processor
    size = {"shortest_edge": cell_pixels, "longest_edge": 12 * cell_pixels}
    grid = processor([image], size=size, return_tensors="pt")["image_grid_thw"]
    with plait.load(tiny(name).gguf, image_max_tokens=12) as model:
        assert model.generate([image], max_tokens=1).usage.image_tokens == grid.prod() // 4 == 8


def test_no_picture_passes_image_max_tokens(tiny):
    vision = Seer(tiny("qwen2vl").folder).vision

    @settings(derandomize=True, max_examples=300, deadline=None)
    @given(SIDES, SIDES, st.integers(5, 100))
    # transformers makes these 9 and 22 cells.
    @example(10, 10, 5)
    @example(3000, 30, 5)
    def check(width, height, most):
        vision.limit(most)
        (grid,) = vision.encoder.layout(width, height)
        assert 1 <= grid.cells <= most

    check()


@pytest.mark.parametrize(("name", "most"), [("idefics3", 64), ("llama", 64), ("qwen2vl", 0), ("qwen2vl", 10**6)])
def test_an_image_max_tokens_that_cannot_be_kept_is_refused(tiny, name, most):
    with pytest.raises(plait.PlaitError, match="image_max_tokens"):
        plait.load(tiny(name).folder, image_max_tokens=most)


def test_older_processors_name_their_bounds_in_pixels(tiny, tmp_path):
    def older(values):
        values.update(size={"min_pixels": 1, "max_pixels": 2}, min_pixels=8000, max_pixels=20_000)

    encoder = Seer(edited(tiny("qwen2vl"), tmp_path, "preprocessor_config.json", older)).encoder
    assert (encoder.layout(1000, 1000), encoder.layout(10, 10)) == ([(5, 5)], [(4, 4)])


def test_an_mmproj_without_bounds_has_llama_cpps(tiny):
    path = Seer(tiny("qwen2.5vl").gguf).vision.path
    file = open_checkpoint(path)
    metadata = {key: value for key, value in file.metadata.items() if not key.endswith("_pixels")}
    encoder = Vision(replace(file, metadata=metadata)).encoder
    assert (encoder.layout(4000, 4000), encoder.layout(10, 20)) == ([(64, 64)], [(4, 2)])


@pytest.mark.parametrize(
    ("name", "vision", "error", "cause"),
    [
        ("qwen2.5vl", {"fullatt_block_indexes": [0, 3]}, UnsupportedError, "fullatt_block_indexes"),
        ("qwen2.5vl", {"window_size": 14}, FileError, "window_size"),
        ("qwen2vl", {"spatial_merge_size": 4}, UnsupportedError, "spatial_merge_size"),
        ("qwen2vl", {"rope_parameters": {"rope_theta": 100}}, UnsupportedError, "rope_theta"),
        ("qwen3vlmoe", {"deepstack_visual_indexes": [0, 7]}, FileError, "deepstack_visual_indexes"),
        ("glm4v", {"patch_size": 16}, UnsupportedError, "patch_size"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused_by_name(tiny, tmp_path, name, vision, error, cause):
    folder = edited(tiny(name), tmp_path, "config.json", lambda values: values["vision_config"].update(vision))
    with pytest.raises(error, match=cause):
        Seer(folder)


def test_an_mmproj_without_the_models_deepstack_is_refused(tiny):
    model, other = tiny("qwen3vl"), Seer(tiny("qwen35").gguf).vision.path
    with pytest.raises(FileError, match="128 wide, and the model's are 384"):
        find_vision(open_checkpoint(model.folder), model.description, other)


def test_qwen3_vl_experts_may_be_stored_either_way_round(tiny, tmp_path):
    model = tiny("qwen3vlmoe")
    path = shutil.copytree(model.folder, tmp_path / "model") / "model.safetensors"
    tensors = load_file(path)
    turned = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    assert turned
    save_file(tensors | turned, path)
    found = every_row(Seer(path.parent).description, tokens(20))
    assert np.array_equal(found, every_row(model.description, tokens(20)))


@pytest.mark.peer
@pytest.mark.parametrize("name", ["qwen2.5vl", "qwen3vl", "qwen35", "glm4v", "glm4vmoe"])
def test_llama_cpp_gives_the_same_logits_after_a_picture(tiny, name):
    """This shows that both read M-RoPE's sections, GLM's reordered heads and deepstack alike."""
    from benchmarks.peer import SeeingPeer

    seer, image = Seer(tiny(name).gguf), picture(*VISION[name].peer_size)
    spans = seer.spans([image])
    with closing(SeeingPeer(tiny(name).gguf, seer.vision.path, threads=1, size=256)) as llama:
        rows, logits = llama.read(f"in the{llama.marker} a thing 0\n", image)
    assert rows == len(layout(spans))
    assert nmse(logits, seer.logits(spans)[-1]) <= TOLERANCE
