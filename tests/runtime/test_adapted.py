"""Adapters on spans: what they compute, whose bits they leave alone, and when their memory goes."""

import gc
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.adapter import Adapter, Changes, LowRank, Mix
from plait.backends.cpu.backend import CpuBackend
from plait.errors import BatchError, FileError
from plait.models import describe
from plait.quant.tensor import Tensor
from plait.runtime.context import Context
from tests.adapters import merged, random_adapter, random_pair, translated
from tests.models.running import TOLERANCE, batch, embedded, reference, tokens
from tests.tiny import LAYERS, WIDTH, nmse

IDS = tokens(9)


@pytest.fixture(scope="module")
def backend():
    cpu = CpuBackend(threads=2)
    yield cpu
    cpu.close()


@pytest.fixture
def context(tiny, backend):
    return Context(tiny("llama").description, backend, size=256, sequences=4)


def alone(context, adapters=None, **span):
    """Every row's logits, or an encoder's states, from a fresh sequence."""
    context.remove(0)
    result = context.decode(batch({"adapters": adapters} | (span or {"tokens": IDS})), hidden="outputs")
    return result.hidden if result.logits is None else result.logits


def assert_matches_merged(checkpoint, backend):
    description = describe(checkpoint)
    adapters = {random_adapter(description, 0): 1.5, random_adapter(description, 1, rank=17, only="blk.0"): -0.5}
    context = Context(description, backend, size=64, sequences=1)
    wanted = alone(Context(merged(checkpoint, adapters), backend, size=64, sequences=1))
    assert nmse(alone(context, adapters), wanted) <= TOLERANCE / 10 < nmse(alone(context), wanted) / 1000


@pytest.mark.parametrize(
    "name", ["llama-biases", "phi", "gpt-oss", "gemma4-small", "deepseek-v2", "qwen3next", "qwen3vl", "bert"]
)
def test_loras_on_every_matrix_equal_merged_weights(tiny, backend, name):
    assert_matches_merged(translated(tiny(name)), backend)


def test_a_lora_follows_a_stack_of_experts_that_is_cut_in_two(tiny, backend):
    checkpoint = translated(tiny("mixtral"))
    tensors, name = dict(checkpoint.tensors), "blk.0.ffn_gate_up_exps.weight"
    halves = [tensors.pop(f"blk.0.ffn_{part}_exps.weight").floats() for part in ("gate", "up")]
    tensors[name] = Tensor.of(name, np.concatenate(halves, axis=1))
    assert_matches_merged(replace(checkpoint, tensors=tensors), backend)


def test_a_lora_follows_the_matrix_that_expands_a_latent(tiny, backend):
    checkpoint = translated(tiny("deepseek-v2"))
    tensors, metadata = dict(checkpoint.tensors), dict(checkpoint.metadata)
    for name in [name for name in tensors if name.endswith("attn_k_b.weight")]:
        keys, values = tensors.pop(name).floats(), tensors.pop(name.replace("k_b", "v_b")).floats()
        both = np.concatenate([keys.swapaxes(1, 2), values], axis=1).reshape(-1, values.shape[-1])
        tensors[name.replace("k_b", "kv_b")] = Tensor.of(name.replace("k_b", "kv_b"), both)
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        metadata[key] = metadata.pop(f"{key}_mla")
    assert_matches_merged(replace(checkpoint, tensors=tensors, metadata=metadata), backend)


def test_a_lora_may_name_one_part_of_a_fused_matrix(tiny, backend):
    context, name = Context(tiny("phi").description, backend, size=64, sequences=1), "blk.0.ffn_up.weight"
    height = context.description.tensors[name].rows // 2
    part = random_pair(np.random.default_rng(0), (height, WIDTH), 4)
    whole = replace(part, b=np.pad(part.b, ((height, 0), (0, 0))))
    one, other = Adapter("", Changes({f"{name}[{height}:{2 * height}]": part})), Adapter("", Changes({name: whole}))
    assert np.array_equal(alone(context, {one: 1}), alone(context, {other: 1}))
    assert not np.array_equal(alone(context, {one: 1}), alone(context))


def test_control_vectors_are_scaled_summed_and_added_to_their_layers_outputs(tiny, context):
    import torch

    model, description = tiny("llama").model, context.description
    layers = {0.5: range(LAYERS), -2.0: [LAYERS - 1]}
    adapters = {random_adapter(description, len(own), only="none", layers=own): scale for scale, own in layers.items()}
    hooks = [
        model.model.layers[layer].register_forward_hook(lambda _, __, x, step=scale * direction: x + torch.tensor(step))
        for adapter, scale in adapters.items()
        for layer, direction in adapter.changes.directions.items()
    ]
    try:
        wanted = reference(model, input_ids=IDS).logits[0]
    finally:
        for hook in hooks:
            hook.remove()
    assert nmse(alone(context, adapters), wanted) <= TOLERANCE < nmse(alone(context), wanted) / 100


def test_embedding_rows_take_no_lora_of_the_table(tiny, context):
    adapters, rows = {random_adapter(context.description, 0, only="token_embd"): 1}, embedded(tiny("llama").model, IDS)
    assert np.array_equal(alone(context, adapters, embeddings=rows), alone(context))
    assert not np.array_equal(alone(context, adapters), alone(context))


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_rows_bits_depend_only_on_its_own_adapters(tiny, backend, name):
    description = tiny(name).description
    kinds = [{"layers": [0]}, {"rank": 20, "only": "ffn"}, {"only": "attn_q", "layers": range(LAYERS)}]
    adapters = [random_adapter(description, seed, **kind) for seed, kind in enumerate(kinds)]
    scales = st.dictionaries(st.sampled_from(adapters), st.sampled_from([0, 1, -0.3]))
    spans = st.lists(st.tuples(scales, st.integers(1, 70), st.sampled_from(["all", "last"])), min_size=1, max_size=4)
    crowds = [Context(description, backend, size=512, sequences=4, micro_batch=rows) for rows in (7, 512)]

    @settings(max_examples=15, derandomize=True, deadline=None)
    @given(spans, st.sampled_from(crowds))
    def check(spans, crowd):
        asked = [{"adapters": mix, "tokens": tokens(rows), "outputs": outputs} for mix, rows, outputs in spans]
        found = crowd.decode(batch(*(span | {"seq": seq} for seq, span in enumerate(asked)))).logits
        for seq in range(len(spans)):
            crowd.remove(seq)
        # These contexts have met no other adapters, and are given theirs in the other order.
        asked = [span | {"adapters": dict(reversed(span["adapters"].items()))} for span in asked]
        wanted = [Context(description, backend, size=128, sequences=1).decode(batch(span)).logits for span in asked]
        assert np.array_equal(found, np.concatenate(wanted))

    check()


def test_loading_using_and_unloading_leaves_nothing_behind(tiny):
    backend = CpuBackend(threads=2)
    context = Context(tiny("llama").description, backend, size=64, sequences=1)
    base, kept = alone(context), random_adapter(context.description, 100, only="attn_q")
    with_kept = alone(context, {kept: 1})
    gc.disable()
    try:
        for seed in range(100):
            adapter = random_adapter(context.description, seed, only="ffn_up", layers=[0])
            assert not np.array_equal(alone(context, {adapter: 1}), base)
            pair = weakref.ref(adapter.changes.pairs["blk.0.ffn_up.weight"])
            adapter.close()
            assert pair() is None
            assert len(backend.weights.factors) == LAYERS
    finally:
        gc.enable()
    assert np.array_equal(alone(context), base)
    assert np.array_equal(alone(context, {kept: 1}), with_kept)
    backend.close()


def test_a_batch_keeps_an_adapter_that_is_unloaded(context):
    adapter = random_adapter(context.description, 0)
    wanted, mix = alone(context, {adapter: 1}), Mix({adapter: 1})
    adapter.close()
    assert np.array_equal(alone(context, mix), wanted)
    with pytest.raises(BatchError, match="span 0: the adapter 'random 0' has been unloaded"):
        alone(context, {adapter: 1})


def test_another_thread_may_unload_the_company_of_a_running_step(context):
    mine, others = random_adapter(context.description, 0), [random_adapter(context.description, n) for n in range(1, 9)]
    wanted = alone(context, {mine: 1}, tokens=tokens(200))
    for other in others:
        alone(context, {other: 1})
        closer = threading.Timer(0.001, other.close)
        closer.start()
        assert np.array_equal(alone(context, {mine: 1}, tokens=tokens(200)), wanted)
        closer.join()


def test_a_saved_sequence_needs_the_adapters_of_its_last_row(context, tmp_path):
    path, (one, twin, other) = tmp_path / "saved", (random_adapter(context.description, seed) for seed in (0, 0, 1))
    context.decode(batch({"tokens": IDS[:3]}, {"tokens": IDS[3:], "adapters": {one: 0.5}}))
    context.save(path)
    for wrong in (None, {one: 1}, {other: 0.5}, {one: 0.5, other: 1}):
        with pytest.raises(FileError, match="was saved with adapters"):
            context.load(path, 1, adapters=wrong)
    context.load(path, 1, adapters={twin: 0.5})
    found = context.decode(batch(*({"tokens": [5], "seq": seq, "adapters": {one: 0.5}} for seq in (0, 1)))).logits
    assert np.array_equal(*found)

    context.remove(1, 3)
    context.save(path, 1)
    with pytest.raises(FileError, match="was saved with no adapters"):
        context.load(path, 2, adapters={one: 0.5})
    context.load(path, 2)


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (Changes({"blk.9.attn_q.weight": LowRank(ones(2, WIDTH), ones(WIDTH, 2))}), "no such matrix"),
        (Changes({"output_norm.weight": LowRank(ones(2, WIDTH), ones(1, 2))}), "no such matrix"),
        (Changes({"blk.0.attn_output.weight": LowRank(ones(2, 3), ones(WIDTH, 2))}), r"times \[2, 3\]"),
        (Changes({"blk.0.attn_output.weight": LowRank(ones(0, WIDTH), ones(WIDTH, 0))}), "the model's matrix is"),
        (Changes({"token_embd.weight": LowRank(ones(2, WIDTH), ones(5, 2))}), "the model's matrix is"),
        (Changes(directions={LAYERS: ones(WIDTH)}), f"steers layer {LAYERS}"),
        (Changes(directions={0: ones(3)}), r"direction.0 is \[3\]"),
        (Changes(directions={0: ones(WIDTH) * np.nan}), "not finite"),
    ],
)
def test_an_adapter_for_another_model_is_refused_and_spoils_nothing(context, changes, cause):
    good, bad = random_adapter(context.description, 0, only="attn_q"), Adapter("bad", changes)
    with pytest.raises(FileError, match=cause):
        alone(context, {bad: 1})
    assert context.length() == 0
    assert np.isfinite(alone(context, {good: 1})).all()


@pytest.mark.parametrize("scale", [np.nan, np.inf, 1e39, 10**400, "1", None, True])
def test_a_scale_must_be_a_finite_number(scale):
    with pytest.raises(BatchError, match="must be a finite number"):
        batch({"tokens": [1], "adapters": {Adapter("", Changes()): scale}})


@pytest.mark.parametrize("adapters", ["file.gguf", {"file.gguf": 1}, [Adapter("", Changes())]])
def test_adapters_must_be_a_dict_of_loaded_ones(adapters):
    with pytest.raises(BatchError, match="adapters must"):
        batch({"tokens": [1], "adapters": adapters})


def test_the_digest_is_as_documented():
    import hashlib

    a, b, direction = ones(1, 2), ones(3, 1) * 2, ones(2) * 3
    listed = (b"w 0.5 [1, 2]\n", a, b"w 0.5 [3, 1]\n", b, b"direction.4 [2]\n", direction)
    assert Changes({"w": LowRank(a, b, 0.5)}, {4: direction}).digest == hashlib.sha256(b"".join(listed)).digest()
