"""The expert cache in front of the file."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

import plait
from plait.backends.cpu import system
from plait.backends.cpu.backend import CpuBackend
from plait.errors import FileError, InputError, NoRoomError, UnsupportedError
from plait.graph.columns import Columns
from plait.graph.experts import ExpertLinear, Route
from plait.quant.layouts import F16, Q4_K, Q8_0
from plait.quant.tensor import Tensor
from tests.adapters import random_adapter
from tests.backends.ops import random_weights, rows_in, runner
from tests.models.running import tokens

EXPERTS = 6


@pytest.fixture
def backend():
    backend = CpuBackend(threads=2)
    yield backend
    backend.close()


def stack_of(layout, inputs, outputs, rng):
    return replace(random_weights(layout, EXPERTS * outputs, inputs, rng)[0], shape=(EXPERTS, outputs, inputs))


def product(stacks):
    """The sum of products that share a route, which the last columns of a row decide."""
    _, outputs, inputs = stacks[0].shape
    source = rows_in(inputs + EXPERTS)
    x, route = Columns(source, 0, inputs), Route(Columns(source, inputs, EXPERTS), 2)
    bias = Tensor.of("bias", np.arange(EXPERTS * outputs).reshape(EXPERTS, outputs) / 100)
    first, *others = (ExpertLinear(x, stack, route, bias) for stack in stacks)
    return sum(others, first)


def check_same_bits(backend, layout, inputs, outputs, share, counts):
    rng = np.random.default_rng(0)
    stacks = [stack_of(layout, inputs, outputs, rng) for _ in range(2)]
    # Copies are other tensors, so these stay resident.
    resident = runner(backend, product([replace(stack) for stack in stacks]))
    backend.cache_experts(stacks, int(2 * share * stacks[0].nbytes))
    cached, (cache,) = runner(backend, product(stacks)), backend.expert_caches
    for count in counts:
        x = rng.standard_normal((count, inputs + EXPERTS), np.float32)
        x[:, -1] += 3
        np.testing.assert_array_equal(cached(x), resident(x))
    assert cache.misses
    assert cache.hits or share < 0.5


@pytest.mark.parametrize("share", [0.25, 0.6, 3])
@pytest.mark.parametrize(("layout", "inputs", "outputs"), [(F16, 33, 21), (Q8_0, 288, 64), (Q4_K, 256, 40)], ids=str)
def test_the_bits_are_those_of_resident_experts(backend, layout, inputs, outputs, share):
    check_same_bits(backend, layout, inputs, outputs, share, counts=(1, 1, 290, 3, 1, 1, 20, 1))


def test_a_matrix_is_fetched_in_pieces(backend, monkeypatch):
    monkeypatch.setattr("plait.backends.cpu.cached.PIECE_BYTES", 1)
    check_same_bits(backend, F16, 33, 70, 0.6, counts=(1, 1, 20, 1))


@pytest.mark.parametrize("error", [FileError("gone"), KeyboardInterrupt()], ids=repr)
def test_a_read_that_fails_spoils_no_later_step(backend, error):
    rng, failing = np.random.default_rng(0), []
    stack = stack_of(F16, 33, 21, rng)

    def read(start, stop):
        if failing:
            raise error
        return stack.read(start, stop)

    flaky = replace(stack, read=read)
    backend.cache_experts([flaky], stack.nbytes)
    cached, x = runner(backend, product([flaky])), rng.standard_normal((5, 33 + EXPERTS), np.float32)
    failing.append(True)
    with pytest.raises(type(error)):
        cached(x)
    failing.clear()
    np.testing.assert_array_equal(cached(x), runner(backend, product([stack]))(x))


def logits(source, adapters=None, **options):
    """A prompt in several micro-batches, of which most have no outputs, and then single rows."""
    with plait.load(source, quiet=True, micro_batch=16, **options) as model:
        context, found = model.context(), []
        for ids in (tokens(40), [5], [6], [7]):
            batch = plait.Batch()
            batch.add(ids, adapters=adapters)
            found.append(context.decode(batch).logits)
        return np.concatenate(found), model.backend.expert_caches


@pytest.mark.parametrize("name", ["granitemoe", "glm4moe"])
def test_a_model_gives_the_same_logits_with_any_budget(tiny, name):
    source = tiny(name).folder
    expected, caches = logits(source)
    assert not caches
    total = logits(source, expert_cache="1G")[1][0].budget
    for budget in (total // 8, total // 2):
        found, (cache,) = logits(source, expert_cache=budget)
        np.testing.assert_array_equal(found, expected)
        assert cache.budget <= budget
        assert cache.misses > cache.budget // max(cache.slots)


def test_an_adapter_on_experts_is_added_once_however_many_groups_there_are(tiny):
    source = tiny("granitemoe")
    adapters = {random_adapter(source.description, 0, only="_exps"): 1.0}
    expected, budget = logits(source.folder, adapters)[0], source.description.graph("none").expert_stacks[0].nbytes
    assert not np.array_equal(expected, logits(source.folder)[0])
    np.testing.assert_array_equal(logits(source.folder, adapters, expert_cache=budget)[0], expected)


def test_it_turns_on_when_the_model_does_not_fit(tiny, monkeypatch):
    source = tiny("granitemoe")
    graph = source.description.graph("none")
    free = sum(matrix.nbytes for matrix in graph.matrices) - sum(stack.nbytes for stack in graph.expert_stacks) // 4
    expected = logits(source.folder)[0]
    monkeypatch.setattr(system, "free_memory", lambda: free)
    found, caches = logits(source.folder, context_size=64, max_sequences=1)
    np.testing.assert_array_equal(found, expected)
    assert caches
    with pytest.raises(NoRoomError):
        plait.load(source.folder, expert_cache="off")


def test_a_file_that_changes_under_the_cache_is_named(tiny, tmp_path):
    path = shutil.copy(tiny("granitemoe").gguf, tmp_path / "moe.gguf")
    with plait.load(path, expert_cache="1G") as model:
        os.utime(path, (0, 0))
        with pytest.raises(FileError, match=r"moe\.gguf has changed"):
            model.generate([5, 6], max_tokens=1)


def test_settings_that_cannot_work_are_refused(tiny):
    with pytest.raises(UnsupportedError, match="expert"):
        plait.load(tiny("llama").folder, expert_cache="200M")
    with pytest.raises(UnsupportedError, match="plait convert"):
        plait.load(tiny("granitemoe").folder, expert_cache="200M", quant="Q8_0")
    with pytest.raises(InputError, match="at least"):
        plait.load(tiny("granitemoe").folder, expert_cache=200)
