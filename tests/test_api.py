import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import plait
from plait.backends.cpu.backend import CpuBackend
from tests.tiny import VOCAB, nmse

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


def logits(model):
    batch = plait.Batch()
    batch.add([5, 6, 7], outputs="all")
    return model.context(size=64).decode(batch).logits


def test_every_public_name_resolves():
    assert all(getattr(plait, name).__name__ == name for name in dir(plait))
    assert not hasattr(plait, "missing")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("device", "tpu", "device 'tpu' is not supported"),
        ("quant", "Q3", "Q8_0, Q4_0"),
        ("kv_type", "Q4_0", "kv_type"),
        ("threads", "2", "threads"),
        ("context_size", 0, "context_size"),
        ("micro_batch", -1, "micro_batch"),
        ("max_sequences", 0, "max_sequences"),
        ("overrides", ["a"], "overrides"),
        ("chat_template", Path("t.jinja"), "chat_template"),
    ],
)
def test_a_bad_setting_is_refused_before_any_file_is_opened(name, value, cause):
    with pytest.raises(plait.PlaitError, match=cause):
        plait.load("missing.gguf", **{name: value})


def test_weights_run_as_published_unless_quantized(tiny):
    exact = logits(plait.load(tiny("llama").folder))
    assert (logits(plait.load(tiny("llama").gguf, threads=1)) == exact).all()
    assert 0 < nmse(logits(plait.load(tiny("llama").folder, quant="q8_0")), exact) < 1e-2


def test_overrides_replace_the_files_settings(tiny):
    assert plait.load(tiny("llama").gguf, overrides={"context_length": 77}).context_size == 77


def test_tokenize_and_detokenize(tiny):
    model, text = plait.load(tiny("llama").gguf), "the 🙂<|im_end|>"
    assert model.detokenize(model.tokenize(text)) == text
    assert len(model.tokenize(text, parse_special=False)) > len(model.tokenize(text))
    with pytest.raises(plait.InputError, match=r"ids\[1\]"):
        model.detokenize([1, VOCAB])


def test_a_folder_without_a_tokenizer_still_decodes(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    model = plait.load(folder)
    assert logits(model).shape == (3, VOCAB)
    with pytest.raises(plait.FileError, match="tokenizer"):
        model.generate("a")


def test_a_context_capped_by_memory_is_announced(tiny, monkeypatch, capsys):
    monkeypatch.setattr(CpuBackend, "free_bytes", lambda self: 200_000)
    model = plait.load(tiny("llama").folder)
    printed = capsys.readouterr()
    assert (f"capped at {model.context_size} rows" in printed.err, printed.out) == (True, "")
    assert model.generate([4], ignore_eos=True).finish_reason == "context"


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs(tiny, example):
    done = subprocess.run([sys.executable, example, tiny("llama").folder], capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    assert len(done.stdout.splitlines()) >= 3
