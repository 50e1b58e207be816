"""Whole models on the CUDA backend."""

from dataclasses import fields

import numpy as np
import pytest

import plait
from plait.graph.ops import Node
from plait.models.vision import stage
from plait.runtime.context import Context
from plait.runtime.stages import Runner
from tests.backends.cuda.conftest import REAL
from tests.models import running
from tests.models import test_conformance as conformance
from tests.models.running import TOLERANCE, batch, every_row, tokens
from tests.models.vision.seeing import Seer, picture
from tests.tiny import RECIPES, VISION, nmse

pytestmark = pytest.mark.gpu


@pytest.fixture
def on_gpu(gpu, monkeypatch):
    """The conformance suite's contexts use the GPU."""
    monkeypatch.setattr(running, "CpuBackend", lambda threads: gpu)


@pytest.fixture
def small(tiny, monkeypatch):
    """`tiny`, with as few layers and rows as the slow interpreter needs."""
    if REAL:
        return tiny
    monkeypatch.setattr(conformance, "LAYERS", 1)
    monkeypatch.setattr(conformance, "ROWS", 62)
    return lambda name, **options: tiny(name, num_hidden_layers=1, **options)


def features(graph):
    """Each op, with the settings that choose between branches of its rule, and the ops that it may fuse."""
    from plait.backends.cuda.lower import LAZY

    def feature(value):
        if isinstance(value, Node) and not isinstance(value, LAZY):
            return Node
        return value if isinstance(value, bool | str) else type(value)

    return {(type(node), *(feature(getattr(node, field.name)) for field in fields(node))) for node in graph.nodes}


@pytest.fixture(scope="module")
def interpreted():
    return set()


@pytest.mark.parametrize("name", RECIPES)
def test_every_family_matches_the_cpu(gpu, tiny, interpreted, name):
    description, ids = tiny(name).description, tokens(75 if REAL else 2)
    if not REAL and features(description.graph("all")) <= interpreted:
        pytest.skip("the interpreter has run the same ops, joined in the same ways, for another family")
    interpreted |= features(description.graph("all"))
    result = Context(description, gpu, size=128, sequences=1).decode(batch({"tokens": ids}), hidden="all")
    assert (
        nmse(result.hidden if result.logits is None else result.logits, every_row(description, ids)) <= TOLERANCE / 10
    )


@pytest.mark.parametrize("name", conformance.DECODERS if REAL else ["mistral"])
@pytest.mark.parametrize(
    "check",
    [
        conformance.test_a_prompt_and_then_steps_match_transformers,
        conformance.test_hidden_states_and_taps_match_transformers,
        conformance.test_bidirectional_spans_of_unequal_length_match_a_masked_run,
    ],
)
def test_conformance(on_gpu, small, check, name):
    check(small, name)


def test_half_width_weights_conform(on_gpu, small):
    conformance.test_f16_weights_match_transformers(small)
    if REAL:
        conformance.test_bf16_weights_are_as_close_as_transformers_is_in_bf16(small, "qwen3")


@pytest.mark.parametrize("kv_type", ["F16", "Q8_0"])
def test_a_sequence_moves_between_backends_through_its_file(gpu, small, tmp_path, kv_type):
    description, ids = small("mistral").description, tokens(40)
    with running.running(description, kv_type=kv_type) as cpu:
        remote = Context(description, gpu, size=128, sequences=2, kv_type=kv_type)
        cpu.decode(batch({"tokens": ids[:35]}))
        cpu.save(tmp_path / "first")
        remote.load(tmp_path / "first")
        remote.copy(0, 1)
        found = remote.decode(batch({"tokens": ids[35:38], "seq": 1})).logits
        remote.save(tmp_path / "second", seq=1)
        cpu.load(tmp_path / "second", seq=1)
        expected = cpu.decode(batch({"tokens": ids[35:]})).logits
        assert nmse(found, expected[:3]) <= TOLERANCE
        assert nmse(cpu.decode(batch({"tokens": ids[38:], "seq": 1})).logits, expected[3:]) <= TOLERANCE


@pytest.mark.skipif(not REAL, reason="an encoder takes the interpreter most of a minute, and has no ops of its own")
@pytest.mark.parametrize("name", VISION)
def test_vision_encoders_match_the_cpu(gpu, tiny, monkeypatch, name):
    seer = Seer(tiny(name).folder)
    image = picture(*VISION[name].sizes[0])
    # Little enough that a tile is taken in pieces.
    monkeypatch.setattr(stage, "STEP_WORK", 3 * 10**7)
    found = [seer.encoder.encode(tile, Runner(gpu)) for tile in seer.encoder.tiles(image)]
    assert nmse(np.concatenate(found), np.concatenate(seer.rows(image))) <= TOLERANCE / 10


def test_sampling_from_a_shortlist_gives_the_tokens_that_whole_logits_do(gpu, small, monkeypatch):
    widths, decode = set(), Context.decode

    def watched(*arguments, **options):
        result = decode(*arguments, **options)
        widths.add(result.logits.shape[1])
        return result

    monkeypatch.setattr(Context, "decode", watched)
    options = {"max_tokens": 30 if REAL else 3, "seed": 3, "ignore_eos": True, "repeat_penalty": 1.3}
    with plait.load(small("mistral").folder, device="cuda") as model:
        short = model.generate([5], **options).tokens
        assert widths == {128}
        assert model.generate([5], logprobs=0, **options).tokens == short
        assert widths == {128, model.description.vocab_size}


@pytest.mark.skipif(not REAL, reason="only a GPU captures graphs")
def test_replayed_steps_match_the_cpu_as_shapes_come_and_go(gpu, tiny, monkeypatch):
    monkeypatch.setattr("plait.backends.cuda.backend._MOST_SHAPES", 3)
    description, rng = tiny("llama").description, np.random.default_rng(0)
    with running.running(description, size=4096) as cpu:
        remote, kept = Context(description, gpu, size=4096), []
        for seed in range(120):
            spans = [
                {"tokens": tokens(rng.choice([1, 1, 1, 20]), seed), "seq": seq} for seq in range(rng.integers(1, 4))
            ]
            kept.append([context.decode(batch(*spans)).logits for context in (remote, cpu)])
    assert max(nmse(*pair) for pair in kept) <= TOLERANCE
