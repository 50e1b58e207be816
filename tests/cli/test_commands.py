import io
import json
import sys

import numpy as np
import pytest

import plait
from plait.cli import COMMANDS, terminal
from plait.formats.gguf_writer import write_gguf
from tests.text.sources import VOCABULARIES, fixture_cases, needs_fixtures, vocabulary_path
from tests.tiny import LAYERS, VOCAB


@pytest.mark.parametrize("name", COMMANDS)
def test_help(command, capsys, name):
    assert name in command().out
    with pytest.raises(SystemExit, match="0"):
        command(name, "--help")
    assert capsys.readouterr().out.startswith(f"usage: plait {name} MODEL")


@pytest.mark.parametrize("name", COMMANDS)
def test_a_bad_model_gets_one_line(command, tmp_path, name):
    (path := tmp_path / "page.gguf").write_text("<!DOCTYPE html><html></html>")
    more = {"convert": [tmp_path / "out.gguf"], "imatrix": ["-f", "-"], "perplexity": ["-f", "-"]}.get(name, [])
    assert command(name, path, *more, stdin=b"text").refused("page.gguf")
    assert command(name).refused("name a model")


def test_an_unknown_command(command):
    assert command("walk").refused("'walk'")


def test_a_terminal_is_sent_no_commands(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdout", Terminal())
    terminal.write("\x1b[2J[bold]a\r\n\tb")
    assert sys.stdout.getvalue() == "\\x1b[2J[bold]a\n\tb"


@needs_fixtures
@pytest.mark.parametrize("name", VOCABULARIES)
def test_tokenize_reads_standard_input_verbatim(command, name):
    cases = fixture_cases(name)
    for text, ids in (*cases[:4], cases[-1]):
        assert json.loads(command("tokenize", vocabulary_path(name), "--no-bos", stdin=text.encode()).out) == ids


@needs_fixtures
def test_tokenize_options(command):
    path = vocabulary_path("llama-spm")
    assert command("tokenize", path, "Hello</s>").out == "[1, 15043, 2]\n"
    assert command("tokenize", path, "", stdin=b"unread").out == "[1]\n"
    assert 2 not in json.loads(command("tokenize", path, "</s>", "--no-parse-special").out)
    assert command("tokenize", path, stdin=b"\xff").refused("UTF-8")


def test_convert_and_inspect(command, tiny, tmp_path):
    source, target = tiny("llama"), tmp_path / "my model.gguf"
    assert command("convert", source.folder, target, "--type", "q8_0", "-q") == (0, "", "")
    assert command("convert", source.folder, target).refused("--force")
    assert command("convert", source.folder, target, "--force", "--type", "Q3").refused("Q3")

    facts = json.loads(command("inspect", target, "--json", "--tensors", "--metadata").out)
    assert facts["parameters"] == sum(weight.numel() for weight in source.model.parameters())
    assert (facts["runs"], facts["layers"], facts["vocabulary"]) == (True, LAYERS, VOCAB)
    assert facts["tensors"]["blk.0.attn_q.weight"]["type"] == "Q8_0"
    assert facts["metadata"]["tokenizer.ggml.tokens"][-1] == f"... {VOCAB} in all"
    assert "<|im_end|>" in command("inspect", source.folder, "--metadata", "--tensors").out
    assert command("inspect", target, "--template").out.startswith("{% for")


def test_inspect_says_why_a_model_cannot_run(command, tmp_path):
    write_gguf(tmp_path / "new.gguf", {"general.architecture": "brand-new"}, {})
    facts = json.loads(command("inspect", tmp_path / "new.gguf", "--json").out)
    assert not facts["runs"]
    assert "brand-new" in facts["problem"]


def test_embed(command, tiny, tmp_path):
    folder = tiny("bert").folder
    with plait.load(folder, quiet=True) as model:
        expected = model.embed(["one", "two words"], pooling="cls")
    printed = command("embed", folder, "--pooling", "cls", stdin=b"\xef\xbb\xbfone\r\n\r\ntwo words\r\n").out
    np.testing.assert_array_equal(np.array(json.loads(printed), np.float32), expected)
    assert command("embed", folder, "one", "two words", "--pooling", "cls", "-o", tmp_path / "v.npy").out == ""
    np.testing.assert_array_equal(np.load(tmp_path / "v.npy"), expected)
    assert command("embed", folder, "a " * 600, "-q").refused("602")
    assert command("embed", folder, "a " * 600, "--truncate").status == 0
    assert command("run", folder, "Hi", "-q").refused("cannot generate")


def test_rerank(command, tiny):
    folder = tiny("bert-reranker").folder
    with plait.load(folder, quiet=True) as model:
        expected = model.rerank("q", ["one", "two"])
    printed = command("embed", folder, "--query", "q", "one", "two").out
    np.testing.assert_array_equal(np.array(json.loads(printed), np.float32), expected)


def test_bench(command, llama):
    result = json.loads(command("bench", llama, "-p", "20", "-n", "5", "-r", "2", "-np", "3", "--json").out)
    assert (result["sequences"], result["prompt"]["tokens"], result["generation"]["tokens"]) == (3, 20, 5)
    assert len(result["generation"]["tokens_per_second"]) == 2
    assert command("bench", llama, "-p", "0", "-n", "2").out.splitlines()[1].startswith("generation")
    assert command("bench", llama, "-q").refused("640")


def test_bench_profile(command, llama):
    flags = ("bench", llama, "-p", "20", "-n", "5", "-r", "1", "-np", "2", "--profile")
    result = json.loads(command(*flags, "--json").out)
    prompt, generation = ({(x["op"], x["kernel"]): x for x in result[n]["profile"]} for n in ("prompt", "generation"))
    query = next(key for key in prompt if key[0].startswith("Linear attn_q"))
    assert generation[query]["bytes"] == 5 * prompt[query]["bytes"] > 0
    assert 4 * generation[query]["macs"] == prompt[query]["macs"] > 0
    attend = ("Attend", "attend")
    assert generation[attend]["macs"] * sum(range(1, 21)) == prompt[attend]["macs"] * sum(range(21, 26)) > 0
    assert all(generation[key]["seconds"] > 0 for key in (query, attend, ("Python", ""), ("Waiting", "")))
    assert command(*flags).out.count("Total") == 2
