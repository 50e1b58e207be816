"""Models split between the CPU and GPUs."""

import numpy as np
import pytest

import plait
from plait.backends.cuda.device import Device
from plait.media.picture import Picture
from tests.backends.cuda.conftest import REAL
from tests.models.running import TOLERANCE, batch, running, tokens
from tests.models.vision.seeing import picture
from tests.mtp import drafted
from tests.tiny import nmse

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mistral", {"device": "cuda:0,cuda:1", "gpu_layers": 2}),
        ("gemma4-small", {"gpu_layers": 1}),
        ("qwen3next", {"gpu_layers": 2, "cpu_moe": True}),
        ("gpt-oss", {"gpu_layers": 1, "tensor_devices": {"down_exps|^output": "cpu"}}),
        ("bert", {"gpu_layers": 1}),
    ],
)
def test_a_split_model_matches_the_cpu(tiny, tmp_path, name, options):
    description, count = tiny(name).description, 70 if REAL else 2
    steps = [count, 1, 1, 1] if REAL and description.causal else [count]
    with plait.load(tiny(name).folder, context_size=128, **{"device": "cuda"} | options) as model:
        remote = [backend.remote for backend in model.backend.backends]
        assert remote == [False, True] + [True] * ("device" in options)
        split = model.context(sequences=2)
        with running(description) as cpu:
            for seed, rows in enumerate(steps):
                spans = batch({"tokens": tokens(rows, seed), "outputs": "last"})
                found, expected = (one.decode(spans, hidden="outputs", taps=[2]) for one in (split, cpu))
                assert nmse(found.hidden, expected.hidden) <= TOLERANCE
                assert nmse(found.taps[2], expected.taps[2]) <= TOLERANCE
                assert expected.logits is None or nmse(found.logits, expected.logits) <= TOLERANCE
            if description.causal:
                split.save(tmp_path / "saved")
                cpu.load(tmp_path / "saved", seq=1)
                own, moved = cpu.decode(batch({"tokens": [5]}, {"tokens": [5], "seq": 1})).logits
                assert nmse(moved, own) <= TOLERANCE


def test_a_small_gpu_takes_what_fits_and_the_plan_is_printed(tiny, monkeypatch, capsys):
    monkeypatch.setattr(Device, "free_bytes", lambda self: 1 << 20)
    options = {"max_tokens": 20 if REAL else 2, "temperature": 0, "ignore_eos": True}
    with plait.load(tiny("mistral").folder, device="cuda", context_size=64) as model:
        printed = capsys.readouterr().err
        assert "cpu: layers 0 to 1, " in printed and "cuda:0: layer 2, " in printed
        assert model.context_size == 64
        found = model.generate([5], **options).tokens
    with plait.load(tiny("mistral").folder) as model:
        assert model.generate([5], **options).tokens == found


def test_spare_memory_on_a_gpu_becomes_a_cache_of_experts(tiny, monkeypatch, capsys):
    from plait.backends.cuda.weights import packed_bytes

    description, spans = tiny("deepseek-v3").description, batch({"tokens": tokens(2)})
    graph = description.graph()
    free = sum(map(packed_bytes, graph.matrices)) - sum(map(packed_bytes, graph.expert_stacks)) // 3
    monkeypatch.setattr(Device, "free_bytes", lambda self: free)
    with plait.load(tiny("deepseek-v3").folder, device="cuda", context_size=32) as model, running(description) as cpu:
        assert "of expert cache" in capsys.readouterr().err
        assert nmse(model.context(sequences=1).decode(spans).logits, cpu.decode(spans).logits) <= TOLERANCE
        assert model.backend.expert_caches[0].misses


def test_an_encoder_with_no_room_on_the_gpu_runs_on_the_cpu(tiny, monkeypatch):
    def rows(model):
        return np.concatenate(model._eyes.look(Picture.of(picture(60, 40))).encode(lambda: None))

    with plait.load(tiny("qwen3vl").folder, device="cuda") as model, plait.load(tiny("qwen3vl").folder) as cpu:
        monkeypatch.setattr(Device, "free_bytes", lambda self: 0)
        assert model.backend.remote and np.array_equal(rows(model), rows(cpu))


@pytest.mark.parametrize(
    ("name", "options"),
    [("glm4moe", {}), ("deepseek-v3", {"gpu_layers": 1}), ("qwen35", {"gpu_layers": 1, "kv_type": "Q8_0"})],
)
def test_a_head_drafts_as_on_the_cpu(headed, name, options):
    """The last guess starts a page, so the state before it lies in another."""
    rows, kv_type, found = 30 if REAL or options else 2, options.get("kv_type", "F16"), []
    with (
        plait.load(headed(name).folder, context_size=128, device="cuda", **options) as model,
        running(headed(name).description, kv_type=kv_type) as cpu,
    ):
        for context in (model.context(sequences=2), cpu):
            context.decode(batch({"tokens": tokens(rows), "outputs": "last"}))
            found.append(drafted(context, tokens(3, 1)))
    assert nmse(*found) <= (TOLERANCE if kv_type == "F16" else 1e-3)
