import signal

from plait.formats import open_checkpoint


def test_requantizing_takes_a_flag(command, llama, tmp_path):
    first, second = tmp_path / "first.gguf", tmp_path / "second one.gguf"
    assert command("convert", llama, first, "--type", "Q8_0", "-t", 1).status == 0
    assert command("convert", first, second, "--type", "Q4_0").refused("--allow-requantize")
    assert command("convert", llama, second, "--type", "Q4_0", "--imatrix", first).refused("not an importance matrix")
    assert command("convert", first, second, "Q4_0", "--allow-requantize").status == 0
    assert open_checkpoint(second).tensors["blk.0.ffn_up.weight"].layout.name == "Q4_0"


def test_being_terminated_leaves_no_file(command, llama, tmp_path, monkeypatch):
    before = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    assert command("convert", llama, tmp_path / "m.gguf").status == 130
    assert not list(tmp_path.iterdir()) and signal.getsignal(signal.SIGTERM) == before
