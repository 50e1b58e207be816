"""Models split over two CPU backends, which must give the bits that one gives."""

import re

import numpy as np
import pytest

import plait
from plait.backends.cpu.backend import CpuBackend
from plait.cli import main
from plait.placement.composite import Composite
from plait.placement.needs import Needs, weights_in, with_head
from plait.placement.placement import Device
from plait.placement.planner import Wishes, plan
from plait.runtime.context import Context
from tests.adapters import random_adapter
from tests.models.running import batch, running, tokens
from tests.models.vision.seeing import picture
from tests.mtp import drafted

# Windows, shared keys, per-layer inputs, recurrent state, latents, experts, deepstack and an encoder.
FAMILIES = ["gemma4-small", "qwen3next", "deepseek-v3", "gpt-oss", "qwen3vl", "bert"]
# Ops that read the tokens, for products in every layer.
FAMILIES += ["cogvlm", "graniteswitch"]
SCATTERED = [(re.compile(r"attn_k\.|attn_output|up_exps|ffn_down\.|ssm_conv|token_embd"), 0)]


def needs_of(description):
    weights = weights_in(description.graph("all"))
    return Needs(description.layers, weights, description.states, scratch=not description.causal)


@pytest.fixture
def split():
    backends = [CpuBackend(threads=1) for _ in range(2)]

    def make(description, needs=None, **wishes):
        placement = plan(
            needs or needs_of(description), [Device("one", 2**40), Device("other", 2**40)], Wishes(**wishes)
        )
        assert placement.used == [0, 1]
        return Composite(dict(enumerate(backends)), placement)

    yield make
    for backend in backends:
        backend.close()


def results(context, description, path):
    """A prompt cut into micro-batches, a fork, a saved sequence, hidden states and taps."""
    ids = tokens(50)
    found = [
        context.decode(batch({"tokens": ids[:45], "outputs": "last"}), hidden="all", taps=range(description.layers))
    ]
    if description.causal:
        context.copy(0, 1)
        context.save(path)
        context.load(path, seq=2)
        rows = np.random.default_rng(0).normal(size=(2, description.input_width)).astype(np.float32)
        spans = {"tokens": ids[45:]}, {"embeddings": rows, "seq": 1, "outputs": "last"}, {"tokens": [7], "seq": 2}
        found += [context.decode(batch(*spans), hidden="outputs") for _ in range(2)]
    arrays = [array for one in found for array in (one.logits, one.hidden, *one.taps.values()) if array is not None]
    return [array.tobytes() for array in arrays] + [description.causal and path.read_bytes()]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("wishes", [{"gpu_layers": 1}, {"overrides": SCATTERED, "cpu_moe": 1}], ids=["layers", "mixed"])
def test_two_backends_give_the_bits_of_one(tiny, split, tmp_path, name, wishes):
    description, options = tiny(name).description, {"size": 256, "sequences": 3, "micro_batch": 32}
    with running(description, **options) as whole:
        expected = results(whole, description, tmp_path / "whole")
    context = Context(description, split(description, **wishes), **options)
    assert results(context, description, tmp_path / "split") == expected


@pytest.mark.parametrize("name", ["gemma4-small", "gpt-oss"])
def test_adapters_give_the_same_bits_across_a_split(tiny, split, name):
    description = tiny(name).description
    adapters = {random_adapter(description, 0): 1.5}
    spans = batch({"tokens": tokens(5), "adapters": adapters, "outputs": "last"}, {"tokens": tokens(3), "seq": 1})
    with running(description) as whole:
        expected = whole.decode(spans).logits
    for wishes in ({"gpu_layers": 1}, {"overrides": SCATTERED}):
        assert np.array_equal(Context(description, split(description, **wishes)).decode(spans).logits, expected)


def test_a_split_model_reads_pictures_as_a_whole_one_does(tiny, monkeypatch):
    monkeypatch.setattr("plait.api.devices._gpu", lambda name: CpuBackend(threads=1))
    monkeypatch.setattr("plait.api.devices.Devices._needs", lambda _, description, graph: needs_of(description))
    prompt, folder = ["a", picture(60, 40), "b"], tiny("qwen3vl").folder
    with plait.load(folder, device="cuda", gpu_layers=2) as parted, plait.load(folder) as whole:
        assert len(parted.backend.backends) == 2
        found, expected = (one.generate(prompt, max_tokens=3, seed=1, logprobs=2) for one in (parted, whole))
    assert found.logprobs == expected.logprobs


@pytest.mark.parametrize("name", ["gemma4-small", "gpt-oss"])
def test_adapters_keep_their_bits_across_a_split_and_a_cache(tiny, split, name):
    description = tiny(name).description
    adapters = {random_adapter(description, 0, layers=range(description.layers)): 1}
    spans = batch({"tokens": tokens(9), "adapters": adapters, "outputs": "last"}, {"tokens": tokens(3), "seq": 1})
    backend = split(description, overrides=SCATTERED, cpu_moe=99)
    if stacks := description.graph().expert_stacks:
        backend.cache_experts(stacks, 1 << 19)
    with running(description) as whole:
        assert np.array_equal(Context(description, backend).decode(spans).logits, whole.decode(spans).logits)


def test_each_backend_loads_only_its_own_weights_and_progress_counts_them_all(tiny, split):
    description, seen = tiny("mistral").description, []
    backend = split(description, gpu_layers=1)
    backend.load(description.graph(), lambda *counts: seen.append(counts))
    first, last = ({tensor.name[:6] for tensor in one.weights.matrices} - {"blank"} for one in backend.backends)
    assert (first, last) == ({"token_", "blk.0.", "blk.1."}, {"blk.2.", "output"})
    assert seen == sorted(seen) and seen[0][0] < seen[-1][0] == seen[-1][1] == seen[0][1]
    assert [len(piece.inputs) for piece in backend.pieces(description.graph())] == [0, 1]


def test_a_context_is_capped_by_the_fullest_backend(tiny, split, monkeypatch):
    description = tiny("mistral").description
    backend = split(description, gpu_layers=1)
    for member, free in zip(backend.backends, (1000, 100), strict=True):
        monkeypatch.setattr(member, "free_bytes", lambda free=free: free)
    assert backend.free_bytes() == 300


def test_a_cache_on_one_side_of_a_split_changes_no_bits(tiny, split):
    description, spans = tiny("gpt-oss").description, batch({"tokens": tokens(9)})
    backend = split(description, cpu_moe=99)
    backend.cache_experts(description.graph().expert_stacks, 1 << 19)
    with running(description) as whole:
        assert np.array_equal(Context(description, backend).decode(spans).logits, whole.decode(spans).logits)
    assert backend.expert_caches[0].misses


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu,tpu"}, "'tpu' is not supported"),
        ({"device": []}, "one or more"),
        ({"device": ["cuda", "CUDA0"]}, "each once"),
        ({"gpu_layers": -2}, "gpu_layers must be"),
        ({"cpu_moe": "yes"}, "cpu_moe must be"),
        ({"tensor_devices": ["exps"]}, "tensor_devices must be a dict"),
        ({"tensor_devices": {"(": "cpu"}}, "not a regular expression"),
        ({"tensor_devices": {"exps": "CUDA0"}}, "'CUDA0', which is not among the devices"),
    ],
)
def test_a_bad_argument_is_named_before_the_model_is_opened(options, message):
    with pytest.raises(plait.PlaitError, match=message):
        plait.load("no-such-file.gguf", **options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (r"-ngl all -cmoe -ncmoe 2 -dev none -ot blk\.[0-9]{1,2}\.ffn=CPU,output=cpu -ot attn=CPU", ""),
        ("-ot attn=CPU,atn=CPU", "'atn' matches none"),
        ("-ot exps", "REGEX=DEVICE"),
        ("-ngl many", "auto or all"),
    ],
)
def test_llama_cpps_flags(tiny, capsys, flags, message):
    status = main(["run", str(tiny("mistral").folder), "a", "--raw", "-n", "1", "-q", *flags.split()])
    assert bool(status) == bool(message) and message in capsys.readouterr().err


def test_a_model_that_cannot_fit_is_refused_before_a_weight_is_read(tiny, monkeypatch):
    monkeypatch.setattr("plait.backends.cpu.system.free_memory", lambda: 1 << 18)
    monkeypatch.setattr(CpuBackend, "load", None)
    with pytest.raises(plait.NoRoomError, match=r"need \d.* MiB of memory, and 0.25 MiB is free"):
        plait.load(tiny("gpt-oss").folder, expert_cache="200K")


@pytest.mark.parametrize("pattern", ["token_embd|^output", r"nextn|blk\.3\.attn_v", r"blk\.3\.", r"blk\.[012]\."])
def test_a_head_drafts_alike_wherever_its_weights_are(headed, split, pattern):
    description, found = headed("qwen35").description, []
    trunk, whole = weights_in(headed("qwen35").plain.description.graph()), weights_in(description.loadable())
    needs = Needs(description.layers, with_head(trunk, whole, description.layers), description.states)
    backend = split(description, needs, overrides=[(re.compile(pattern), 0)])
    backend.load(description.loadable())
    with running(description) as one:
        for context in (one, Context(description, backend, size=64, sequences=2)):
            context.decode(batch({"tokens": tokens(30), "outputs": "none"}))
            found.append(drafted(context, tokens(4, 1)))
    assert np.array_equal(*found)


def test_closing_a_model_closes_a_draft_that_is_on_another_device(tiny, monkeypatch):
    monkeypatch.setattr("plait.api.devices._gpu", lambda name: CpuBackend(threads=1))
    monkeypatch.setattr("plait.api.devices.Devices._needs", lambda _, description, graph: needs_of(description))
    closed, close = set(), CpuBackend.close
    monkeypatch.setattr(CpuBackend, "close", lambda backend: (closed.add(backend), close(backend)))
    plait.load(tiny("llama").gguf, device="cuda", draft=tiny("llama").gguf, threads=1).close()
    assert len(closed) == 2


def test_layers_for_a_gpu_that_was_not_named_get_a_notice(tiny, capsys):
    for layers in (0, 99):
        plait.load(tiny("llama").gguf, gpu_layers=layers, threads=1).close()
        assert ("--device cuda" in capsys.readouterr().err) == bool(layers)
