import gguf
import numpy as np
import pytest

from plait.convert import convert, quantizer
from plait.errors import FileError, InputError, UnsupportedError
from plait.formats import open_checkpoint
from plait.models import describe
from plait.text.tokenizer import Tokenizer
from tests.models.running import every_row, tokens
from tests.tiny import nmse


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0"])
def test_matrices_are_rounded_as_the_gguf_package_rounds_them(tiny, tmp_path, kind):
    convert(tiny("bert-reranker").folder, tmp_path / "m.gguf", kind.lower())
    exact = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tiny("bert-reranker").gguf).tensors}
    for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors:
        small = exact[tensor.name].ndim == 1 or tensor.name.startswith(("position", "token_types", "cls"))
        assert tensor.tensor_type.name == ("F32" if small else kind)
        assert tensor.data.tobytes() == gguf.quantize(exact[tensor.name], tensor.tensor_type).tobytes()


def test_rows_that_are_no_whole_blocks_stay_floats(tiny, tmp_path):
    folder = tiny("llama", intermediate_size=50, dtype="bfloat16").folder
    convert(folder, tmp_path / "m.gguf", "Q8_0")
    names = ["blk.0.ffn_down.weight", "blk.0.ffn_up.weight", "output.weight", "output_norm.weight"]
    written = open_checkpoint(tmp_path / "m.gguf").tensors
    assert [written[name].layout.name for name in names] == ["F16", "Q8_0", "Q8_0", "F32"]
    loaded = describe(open_checkpoint(folder), recode=quantizer("q4_0")).tensors
    assert [loaded[name].layout.name for name in names] == ["BF16", "Q4_0", "Q8_0", "BF16"]


@pytest.mark.parametrize("name", ["llama3", "modern-bert"])
def test_quantizing_at_load_equals_converting(tiny, tmp_path, name):
    convert(tiny(name).gguf, tmp_path / "m.gguf", "Q8_0")
    found = every_row(describe(open_checkpoint(tiny(name).gguf), recode=quantizer("Q8_0")), tokens(20))
    assert np.array_equal(found, every_row(describe(open_checkpoint(tmp_path / "m.gguf")), tokens(20)))
    assert 0 < nmse(found, every_row(tiny(name).description, tokens(20))) < 5e-3
    with pytest.raises(UnsupportedError, match="already quantized"):
        describe(open_checkpoint(tmp_path / "m.gguf"), recode=quantizer("Q4_0"))


def test_the_tokenizer_travels_with_the_weights(tiny):
    converted = Tokenizer.from_gguf(open_checkpoint(tiny("llama").gguf).metadata)
    original = Tokenizer.from_folder(tiny("llama").folder)
    assert converted.encode("in the é<|im_end|>") == original.encode("in the é<|im_end|>")
    assert converted.template == original.template


def test_a_file_is_overwritten_only_when_asked(tiny, tmp_path):
    (path := tmp_path / "m.gguf").write_text("mine")
    with pytest.raises(FileError, match="already exists"):
        convert(tiny("llama").folder, path)
    assert path.read_text() == "mine"
    convert(tiny("llama").folder, path, overwrite=True)
    assert describe(open_checkpoint(path)).architecture == "llama"


def test_a_failure_leaves_no_file(tiny, tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    source = tiny("llama").folder
    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "m.gguf", progress=interrupt)
    with pytest.raises(InputError, match="F32, F16, BF16, Q8_0"):
        convert(source, tmp_path / "m.gguf", "Q4_K_M")
    with pytest.raises(FileError, match="cannot write"):
        convert(source, tmp_path / "absent" / "m.gguf")
    with pytest.raises(FileError, match="is a folder"):
        convert(source, tmp_path, overwrite=True)
    assert not list(tmp_path.iterdir())
