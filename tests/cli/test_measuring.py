import json

import pytest

from plait.formats.imatrix import open_imatrix
from tests.measure.conftest import TEXT


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my text.txt").write_bytes(TEXT.encode())
    return tmp_path


READ = ("-f", "my text.txt", "-c", 32)


def test_a_text_scores_the_same_however_it_was_saved(command, llama, folder):
    (folder / "windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    clean = command("perplexity", llama, *READ)
    assert "Perplexity" in clean.out and "KL" not in clean.out
    assert clean == command("perplexity", "-m", llama, "-f", "windows.txt", "-c", 32)
    assert clean == command("perplexity", llama, "-f", "-", "-c", 32, stdin=TEXT.encode())


def test_the_base_is_not_quantized_and_its_saved_logits_give_the_same(command, llama):
    direct = json.loads(command("perplexity", llama, *READ, "--quant", "Q4_0", "--base", llama, "--json").out)
    assert command("perplexity", llama, *READ, "--kl-divergence-base", "b").status == 0
    assert command("perplexity", llama, *READ, "--kl-divergence-base", "b").refused("--force")
    compare = ("perplexity", llama, "--quant", "Q4_0", "--kl-divergence-base", "b", "--kl-divergence")
    saved = json.loads(command(*compare, "--json").out)
    assert saved["kl"] == pytest.approx(direct["kl"], rel=2e-3) and direct["kl"]["value"] > 1e-3
    assert f"{direct['same_top']['value']:.2%} +/-" in command(*compare).out


def test_a_matrix_is_written_continued_and_joined(command, llama, folder):
    first = command("imatrix", llama, *READ, "--chunks", 2, "--save-frequency", 1)
    assert first.out.startswith("Perplexity") and "from 2 chunks of 32" in first.err
    assert command("imatrix", llama, *READ).refused("--force")
    more = ("--chunk", 1, "--chunks", 1, "--no-ppl", "-q", "--in-file", "imatrix.gguf.at_1")
    assert command("imatrix", "-m", llama, *READ, *more, "-o", "continued") == (0, "", "")
    assert command("imatrix", *("--in-file", "continued") * 2, "-o", "twice", "--output-format", "dat").status == 0
    whole, continued, twice = (open_imatrix(folder / name) for name in ("imatrix.gguf", "continued", "twice"))
    assert whole.datasets == ("my text.txt",) and (continued.chunks, twice.chunks) == (2, 4)
    for name, sums in whole.sums.items():
        assert continued.sums[name].squares == pytest.approx(sums.squares, rel=1e-5)
        assert twice.sums[name].means() == pytest.approx(sums.means(), rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("perplexity",), "-f FILE"),
        (("perplexity", "my text.txt"), "unexpected argument"),
        (("perplexity", "-f", "my text.txt"), "too few for one chunk of 512"),
        (("perplexity", *READ, "--kl-divergence"), "--kl-divergence-base"),
        (("perplexity", *READ, "--hellaswag"), "--hellaswag is not supported"),
        (("perplexity", *READ, "-c", 0), "tokens in a chunk"),
        (("imatrix",), "-f FILE"),
        (("imatrix", *READ, "-o", "missing/m.gguf"), "folder is missing"),
        (("imatrix", *READ, "--chunk", 99), "99 that are skipped"),
        (("imatrix", *READ, "--in-file", "my text.txt"), "not an importance matrix"),
    ],
)
def test_mistakes_get_one_line(command, llama, arguments, cause):
    assert command(arguments[0], llama, *arguments[1:]).refused(cause)


def test_no_drafting_head_is_loaded(command, headed, monkeypatch):
    monkeypatch.setattr("plait.models.mtp.own_mtp", lambda *_: pytest.fail("nothing is generated"))
    model = headed("glm4moe").folder
    assert command("perplexity", model, *READ, "--chunks", 1, "--base", model).status == 0
