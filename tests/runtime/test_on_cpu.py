"""The runtime over real kernels and small random models."""

import numpy as np
import pytest

from plait.backends.cpu.backend import CpuBackend
from plait.errors import FileError
from plait.runtime.context import Context
from tests.runtime.machine import SEQUENCES, Machine, batch_of, run_machine
from tests.runtime.test_context import batch, tokens
from tests.tiny import WIDTH, nmse


@pytest.fixture
def backend():
    cpu = CpuBackend(threads=2)
    yield cpu
    cpu.close()


@pytest.mark.parametrize(
    ("name", "kv_type", "micro_batch"),
    [
        ("llama", "F16", 7),
        ("llama", "Q8_0", 48),
        ("mistral", "F16", 512),
        ("qwen2-window", "F16", 11),
        ("qwen2vl", "Q8_0", 20),
        ("qwen3next", "F16", 30),
        ("nemotron-h", "F16", 9),
    ],
)
def test_any_calls_give_the_bits_of_a_fresh_recomputation(tiny, backend, name, kv_type, micro_batch):
    description = tiny(name).description
    fresh = Context(description, backend, kv_type=kv_type, sequences=1)
    # One context for all examples, so that each starts on pages full of the last one's rows.
    settings = {"size": 250, "micro_batch": micro_batch, "kv_type": kv_type, "sequences": SEQUENCES, "slots": 400}
    context = Context(description, backend, **settings)

    def recompute(rows):
        fresh.remove(0)
        result = fresh.decode(batch_of(rows), hidden="all")
        return result.logits, result.hidden

    def make():
        for seq in range(SEQUENCES):
            context.remove(seq)
        return Machine(context, recompute)

    run_machine(make, examples=15)


def test_a_mixed_batch_of_unequal_sequences_matches_masked_transformers(tiny, backend):
    import torch

    llama, random = tiny("llama"), np.random.default_rng(0)
    # Each sequence's spans: rows, whether they are embeddings, whether they are causal.
    shapes = [[(5, False, True), (37, True, False), (3, False, True)], [(9, False, False)], [(2, True, True)] * 2]
    spans, expected = [], []
    for seq, shape in enumerate(shapes):
        inputs, ends = [], []
        for rows, embedded, causal in shape:
            ids, vectors = tokens(rows, seq), random.normal(size=(rows, WIDTH)).astype(np.float32)
            given = {"embeddings": vectors} if embedded else {"tokens": ids}
            spans.append(given | {"seq": seq, "causal": causal, "outputs": "all"})
            inputs.append(torch.tensor(vectors) if embedded else llama.model.get_input_embeddings().weight[ids])
            ends += [len(ends) + (row + 1 if causal else rows) for row in range(rows)]
        mask = torch.where(torch.arange(len(ends)) < torch.tensor(ends)[:, None], 0.0, -torch.inf)
        expected.append(llama.model(inputs_embeds=torch.cat(inputs)[None], attention_mask=mask[None, None]).logits[0])
    found = Context(llama.description, backend, micro_batch=16).decode(batch(*spans)).logits
    assert nmse(found, np.concatenate(expected)) <= 1e-4


def test_rows_that_overflowed_do_not_reach_a_pages_next_user(tiny, backend):
    context = Context(tiny("llama").description, backend)
    prompt = batch({"tokens": tokens(3)})
    expected = context.decode(prompt).logits
    for state in context.description.states:
        # All ones is a NaN in float16.
        context._storage.write(state, [0], np.full_like(context._storage.read(state, [0]), 0xFF))
    context.remove(0)
    assert np.array_equal(context.decode(prompt).logits, expected)


def test_an_encoders_results_do_not_depend_on_the_micro_batch(tiny, backend):
    spans = [
        {"tokens": tokens(20), "seq": [0, 1]},
        {"tokens": tokens(9), "seq": 2},
        {"embeddings": np.random.default_rng(0).normal(size=(5, WIDTH)), "seq": 1},
        {"tokens": tokens(40), "seq": 3, "tags": 1},
    ]
    contexts = [Context(tiny("bert").description, backend, micro_batch=rows) for rows in (8, 512)]
    small, large = (context.decode(batch(*spans), hidden="all").hidden for context in contexts)
    assert np.array_equal(small, large)
    alone = contexts[1].decode(batch(spans[0] | {"seq": 1}, spans[2]), hidden="all").hidden
    assert np.array_equal(small[29:34], alone[20:])


def test_a_saved_sequence_loads_only_with_the_same_weights_and_kv_type(tiny, backend, tmp_path):
    context, path = Context(tiny("llama").description, backend), tmp_path / "saved"
    context.decode(batch({"tokens": tokens(40)}))
    context.save(path)
    with pytest.raises(FileError, match="another model"):
        Context(tiny("llama", seed=1).description, backend).load(path)
    with pytest.raises(FileError, match="kv_type"):
        Context(context.description, backend, kv_type="Q8_0").load(path)
