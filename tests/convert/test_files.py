import gguf
import numpy as np
import pytest

import plait
from plait.backends.cpu.decode import decoded
from plait.convert import convert, quantizer
from plait.errors import FileError, InputError, UnsupportedError
from plait.formats import open_checkpoint
from plait.formats.imatrix import Imatrix, Sums
from plait.models import describe
from plait.models.rows import identical
from plait.text.tokenizer import Tokenizer
from tests.models.running import every_row, tokens
from tests.tiny import nmse

UP = "blk.0.ffn_up.weight"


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
        convert(source, tmp_path / "m.gguf", "Q4_K_XL")
    with pytest.raises(FileError, match="cannot write"):
        convert(source, tmp_path / "absent" / "m.gguf")
    with pytest.raises(FileError, match="is a folder"):
        convert(source, tmp_path, overwrite=True)
    assert not list(tmp_path.iterdir())


def test_a_file_that_appears_meanwhile_is_kept(tiny, tmp_path):
    path = tmp_path / "m.gguf"
    with pytest.raises(FileError, match="already exists"):
        convert(tiny("llama").folder, path, progress=lambda *_: path.write_text("mine"))
    assert path.read_text() == "mine" and list(tmp_path.iterdir()) == [path]


def test_the_bytes_do_not_depend_on_threads_or_chunks(tiny, tmp_path, monkeypatch):
    convert(tiny("mixtral").folder, tmp_path / "one.gguf", "Q4_0", threads=1)
    monkeypatch.setattr("plait.formats.gguf_writer._CHUNK_WEIGHTS", 700)
    convert(tiny("mixtral").folder, tmp_path / "three.gguf", "Q4_0", threads=3)
    assert (tmp_path / "one.gguf").read_bytes() == (tmp_path / "three.gguf").read_bytes()
    with pytest.raises(InputError, match="threads"):
        convert(tiny("mixtral").folder, tmp_path / "none.gguf", threads=0)


def test_a_mix_at_load_equals_its_file(tiny, tmp_path):
    convert(tiny("llama").gguf, tmp_path / "m.gguf", "Q4_K_M")
    written = open_checkpoint(tmp_path / "m.gguf")
    assert written.metadata["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    with plait.load(tiny("llama").gguf, quant=" q4_k") as model:
        assert all(identical(tensor, written.tensors[name]) for name, tensor in model.description.tensors.items())
    assert 0 < nmse(every_row(describe(written), tokens(20)), every_row(tiny("llama").description, tokens(20))) < 0.05


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_matrices_that_llama_cpp_spares_are_spared(tiny, kind):
    for name, parts in {
        "gemma3n": {"altup_proj": "F32", "laurel_l": "F32", "per_layer_model_proj": "F32", "attn_output": kind},
        "glm5-next": {"attn_k_b": "F32", "ssm_beta": "F32", "attn_q_a.": "Q8_0"},
    }.items():
        file = open_checkpoint(tiny(name).folder)
        tensors = describe(file, recode=quantizer(kind, file)).tensors
        for part, wanted in parts.items():
            assert {x.layout.name for label, x in tensors.items() if part in label} == {wanted}, part


def test_requantizing_is_done_only_when_asked(tiny, tmp_path):
    convert(tiny("llama").gguf, tmp_path / "8.gguf", "Q8_0")
    with pytest.raises(UnsupportedError, match="--allow-requantize"):
        convert(tmp_path / "8.gguf", tmp_path / "4.gguf", "Q4_0")
    convert(tmp_path / "8.gguf", tmp_path / "32.gguf", "F32", requantize=True)
    for before, after in zip(*(gguf.GGUFReader(tmp_path / f"{bits}.gguf").tensors for bits in (8, 32)), strict=True):
        assert np.array_equal(gguf.dequantize(before.data, before.tensor_type), after.data)
    convert(tmp_path / "8.gguf", tmp_path / "4.gguf", "Q4_0", requantize=True)
    convert(tmp_path / "32.gguf", tmp_path / "same.gguf", "Q4_0")
    assert identical(*(open_checkpoint(tmp_path / f"{name}.gguf").tensors[UP] for name in ("4", "same")))


def saved_imatrix(path, name, values):
    Imatrix({name: Sums(values, np.ones((len(values), 1)))}, ("text",), 1, 8).save(path)
    return path


def test_an_importance_matrix_guides_the_matrices_that_it_names(tiny, tmp_path):
    exact = open_checkpoint(tiny("llama").gguf).tensors[UP].floats()
    importance = np.where(np.arange(exact.shape[1]) % 32, 1.0, 1e3)[None]
    errors = []
    for imatrix in (None, saved_imatrix(tmp_path / "i.gguf", UP, importance)):
        done = convert(tiny("llama").gguf, tmp_path / "m.gguf", "Q4_0", imatrix=imatrix, overwrite=True)
        rounded = decoded(open_checkpoint(tmp_path / "m.gguf").tensors[UP]).floats()
        errors.append(((rounded - exact) ** 2 * importance).sum())
    assert errors[1] < errors[0] / 3
    assert "blk.0.ffn_down.weight" in done.unguided and not {UP, "output.weight"} & set(done.unguided)


@pytest.mark.parametrize(
    ("name", "kind", "cause"),
    [(UP, "Q4_0", "has 7 numbers"), ("blk.99.ffn_up.weight", "Q4_0", "names none"), (UP, "Q8_0", "changes nothing")],
)
def test_an_importance_matrix_that_cannot_apply_is_refused(tiny, tmp_path, name, kind, cause):
    imatrix = saved_imatrix(tmp_path / "i.gguf", name, np.ones((1, 7)))
    with pytest.raises(InputError, match=cause):
        convert(tiny("llama").gguf, tmp_path / "m.gguf", kind, imatrix=imatrix)
    assert list(tmp_path.iterdir()) == [imatrix]


def test_a_vision_encoder_keeps_eight_bits(tiny, tmp_path):
    _, encoder = convert(tiny("idefics3").folder, tmp_path / "m.gguf", "Q4_0").files
    assert open_checkpoint(encoder).tensors["v.blk.0.attn_out.weight"].layout.name == "Q8_0"
