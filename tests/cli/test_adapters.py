import json

import numpy as np
import pytest

import plait
from tests.adapter_files import lora_tensors, write_control_vector, write_lora
from tests.tiny import WIDTH


@pytest.fixture
def files(tiny, tmp_path):
    description, rows = tiny("llama").description, np.random.default_rng(0).standard_normal((2, WIDTH))
    return (
        write_lora(tmp_path / "one.gguf", lora_tensors(description)),
        write_lora(tmp_path / "two, tuned.gguf", lora_tensors(description, 1)),
        write_control_vector(tmp_path / "vector.gguf", dict(enumerate(rows))),
    )


def test_the_flags_give_what_python_does(command, llama, files):
    one, two, vector = files
    with plait.load(llama, threads=1) as model:
        first, second, steering = map(model.load_adapter, files)
        narrow = model.load_adapter(vector, layers=[1])
        for flags, adapters in (
            (("--lora", one), {first: 1}),
            (("--lora", two, "--lora-scaled", f"{one}:-0.5"), {second: 1, first: -0.5}),
            (("--lora", f'{one},"{two}"'), {first: 1, second: 1}),
            (("--lora-scaled", f"{one}:0.5,{one}:2"), {first: 2.5}),
            (("--lora-scaled", two, "-2e0"), {second: -2}),
            (("--control-vector", vector), {steering: 1}),
            (("--control-vector-scaled", f"{vector}:3", "--control-vector-layer-range", 1, 1), {narrow: 3}),
        ):
            found = json.loads(command("embed", llama, *flags, "hello", "-t", 1).out)
            assert np.array_equal(np.float32(found), model.embed("hello", adapters=adapters)), flags
        plain, tuned = (model.generate("hi", temperature=0, max_tokens=8, adapters=a).text for a in ({}, {first: 1}))
    arguments = ("run", llama, "hi", "--raw", "--temp", 0, "-n", 8, "-t", 1)
    assert plain != tuned and command(*arguments, "--lora", one).out != command(*arguments).out
    assert command("bench", llama, "-p", 4, "-n", 2, "-r", 1, "-t", 1, "--lora", one).status == 0


def test_mistakes_are_one_line(command, llama, files):
    one, _, vector = files
    for flags, cause in (
        (("--lora", "absent.gguf"), "absent.gguf does not exist"),
        (("--lora", ""), "an adapter is a path"),
        (("--lora", vector), "--control-vector"),
        (("--control-vector", one), "--lora"),
        (("--lora-scaled", one), "PATH:SCALE"),
        (("--lora-scaled", f"{one}:nan"), "PATH:SCALE"),
        (("--control-vector-layer-range", 1, 2), "needs a --control-vector"),
        (("--control-vector", vector, "--control-vector-layer-range", 5, 9), "no direction"),
    ):
        assert command("run", llama, "hi", "-t", 1, *flags).refused(cause), flags


def test_an_adapter_in_place_of_the_model_is_named(command, llama, files, tmp_path):
    one, _, vector = files
    (folder := tmp_path / "peft").mkdir()
    (folder / "adapter_config.json").write_text("{}")
    for path, flag in ((one, "--lora"), (folder, "--lora"), (vector, "--control-vector")):
        assert command("run", path, "hi").refused(f"give this with {flag}")
    assert command("run", llama, "hi", "-md", one).refused("is a LoRA")
