"""Our reader against the `gguf` package's writer, and our writer against its reader."""

import os
import struct
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import FileError, InputError, PlaitError, UnsupportedError
from plait.formats import open_checkpoint
from plait.formats.gguf_types import TENSOR_TYPES
from plait.formats.gguf_writer import write_gguf
from plait.quant.layouts import F32, Q8_0
from plait.quant.tensor import Tensor
from tests.formats import fuzzed

WORDS = ["", "a", "naïve 🙂", "nul\0inside", "\0", "x" * 300]
MATRIX = np.random.default_rng(0).normal(size=(40, 64)).astype(np.float32)
BLOCKS = gguf.quantize(MATRIX, gguf.GGMLQuantizationType.Q8_0)


def write(path, words=WORDS, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"):
        getattr(writer, f"add_{kind}")(kind, 7)
    writer.add_bool("flag", True)
    writer.add_array("words", words)
    writer.add_array("numbers", [1, -2, 3])
    writer.add_tensor("matrix", MATRIX)
    writer.add_tensor("blocks", BLOCKS, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("vector", MATRIX[0, :5].astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def check(checkpoint):
    metadata, tensors = checkpoint.metadata, checkpoint.tensors
    assert [metadata[key] for key in ("uint8", "int16", "uint64", "float32", "float64", "flag")] == [7] * 5 + [True]
    assert metadata["words"] == WORDS and metadata["numbers"].tolist() == [1, -2, 3]
    assert np.array_equal(tensors["matrix"].floats(), MATRIX)
    assert np.array_equal(tensors["vector"].floats(), MATRIX[0, :5].astype(np.float16))
    assert (tensors["blocks"].layout, tensors["blocks"].shape) == (Q8_0, MATRIX.shape)
    assert np.array_equal(tensors["blocks"].read(3, 17), BLOCKS[3:17])


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a model.gguf")


def test_types_agree_with_the_gguf_package():
    for number, layout in TENSOR_TYPES.items():
        kind = gguf.GGMLQuantizationType(number)
        assert (layout.name, (layout.block, layout.block_bytes)) == (kind.name, gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("padding", [0, 1000])
def test_versions_and_trailing_padding(path, version, padding):
    path.write_bytes(b"GGUF" + struct.pack("<I", version) + path.read_bytes()[8:] + bytes(padding))
    check(open_checkpoint(path))


def test_a_custom_alignment(tmp_path):
    check(open_checkpoint(write(tmp_path / "a.gguf", alignment=256)))


def test_a_vocabulary_longer_than_the_first_read(tmp_path):
    words = [f"{i}é" * (i % 7) for i in range(150_000)]
    assert open_checkpoint(write(tmp_path / "a.gguf", words)).metadata["words"] == words


odd_words = st.one_of(
    st.binary(max_size=3), st.sampled_from([b"\0" * 9, b"a" * 256, b"\1" + bytes(7) + b"a", b"\xe2\x82"])
)


@fuzzed
@given(before=st.integers(0, 40), odd=st.lists(odd_words, max_size=3), after=st.integers(16, 40))
def test_odd_strings_among_plain_ones(tmp_path, before, odd, after):
    words = [b"plain"] * before + odd + [b"\xc4\xa0a"] * after
    array = b"".join(struct.pack("<Q", len(word)) + word for word in words)
    header = b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 2, 1, b"k", 9, 8, len(words)) + array
    (tmp_path / "a.gguf").write_bytes(header + struct.pack("<QcIB", 1, b"n", 0, 5))
    expected = {"k": [word.decode("utf-8", "replace") for word in words], "n": 5}
    assert open_checkpoint(tmp_path / "a.gguf").metadata == expected


@pytest.mark.parametrize("positional", [True, False])
def test_threads_read_at_once(path, monkeypatch, positional):
    if not positional:
        monkeypatch.delattr(os, "preadv", raising=False)
    tensor = open_checkpoint(path).tensors["blocks"]
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda row: tensor.read(row % 40, row % 40 + 1), range(400)))
    assert np.array_equal(np.concatenate(rows), np.tile(BLOCKS, (10, 1)))


def test_split_files_open_by_any_part_or_by_their_folder(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=1)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 3
    for source in (*parts, tmp_path):
        checkpoint = open_checkpoint(source)
        check(checkpoint)
        assert (checkpoint.name, checkpoint.path) == ("m", parts[0])


def test_split_files_that_do_not_add_up(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=1)
    first, second, third = sorted(tmp_path.iterdir())
    second.unlink()
    with pytest.raises(FileError, match=r"m-00002-of-00003\.gguf is missing"):
        open_checkpoint(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(FileError, match="is not part 2"):
        open_checkpoint(first)
    with pytest.raises(FileError, match="one of 3 parts"):
        open_checkpoint(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"GG", "cut short"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE HTML><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "LFS pointer"),
        (b"PK\x03\x04....", "pickle"),
        (b"Entry not found", "not a GGUF file"),
        (b"GGUF\1\0\0\0" + bytes(16), "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "claims .* tensors"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**62), "cut short"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**40), "claims .* strings"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 9, 1), "nested arrays"),
        (b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"t", 1, 32, 99, 0), "weight type 99"),
        (b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"t", 1, 33, 8, 0) + bytes(99), "cannot be a Q8_0"),
        (
            b"GGUF"
            + struct.pack("<IQQ" + "QcIQIQ" * 2, 3, 2, 0, *(1, b"a", 1, 1, 0, 0, 1, b"b", 1, 1, 0, 0))
            + bytes(99),
            "overlaps",
        ),
    ],
)
def test_what_is_not_a_gguf_file_is_named(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(PlaitError, match=rf"a model\.gguf.*{cause}"):
        open_checkpoint(path)


def test_big_endian(tmp_path):
    with pytest.raises(UnsupportedError, match="big-endian"):
        open_checkpoint(write(tmp_path / "a.gguf", endianess=gguf.GGUFEndian.BIG))


def test_every_cut_is_noticed(path):
    size = path.stat().st_size - 22  # the last tensor's padding
    for length in [*range(size - 1, 1200, -997), *range(1200, 0, -1)]:
        os.truncate(path, length)
        with pytest.raises(FileError, match=r"a model\.gguf is cut short"):
            open_checkpoint(path)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no named pipes among files")
def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.gguf")
    with pytest.raises(FileError, match="not a regular file"):
        open_checkpoint(tmp_path / "pipe.gguf")


def test_a_file_that_shrinks_after_opening(path):
    tensor = open_checkpoint(path).tensors["blocks"]
    os.truncate(path, 100)
    with pytest.raises(FileError, match="cut short"):
        tensor.read(0, 1)


@pytest.mark.parametrize(
    "source", ["missing.gguf", "models/missing.gguf", "/no/such/folder", "a\0b", "x" * 5000, "", 7]
)
def test_sources_that_name_nothing(source):
    with pytest.raises((FileError, InputError)):
        open_checkpoint(source)


patches = st.one_of(st.binary(min_size=1, max_size=8), st.sampled_from([bytes(8), b"\xff" * 8, b"\x09\0\0\0"]))


@settings(fuzzed, max_examples=600)
@given(edits=st.lists(st.tuples(st.integers(0, 900), patches), min_size=1, max_size=3))
def test_a_damaged_header_is_refused_or_stays_inside_the_file(path, edits):
    data = bytearray(path.read_bytes())
    for at, patch in edits:
        data[at : at + len(patch)] = patch
    damaged = path.with_name("damaged.gguf")
    damaged.write_bytes(data)
    try:
        tensors = open_checkpoint(damaged).tensors
    except PlaitError as error:
        assert str(error).isprintable() and "damaged.gguf" in str(error)
    else:
        for tensor in tensors.values():
            assert tensor.read(0, tensor.rows).nbytes == tensor.nbytes


def test_what_we_write_is_read_by_the_gguf_package(path, tmp_path):
    source, seen = open_checkpoint(path), []
    more = {"negative": -1, "large": 2**40, "flags": [True, False], "scores": MATRIX[0], "none": []}
    write_gguf(tmp_path / "b.gguf", {**source.metadata, **more}, source.tensors, lambda *done: seen.append(done))
    check(open_checkpoint(tmp_path / "b.gguf"))
    reader = gguf.GGUFReader(tmp_path / "b.gguf")
    types = {key: reader.fields[key].types[-1].name for key in ("uint32", "negative", "large", "flags", "scores")}
    assert types == {"uint32": "UINT32", "negative": "INT32", "large": "UINT64", "flags": "BOOL", "scores": "FLOAT32"}
    assert np.array_equal(reader.tensors[0].data, MATRIX) and np.array_equal(reader.tensors[1].data, BLOCKS)
    assert seen[-1] == (sum(tensor.nbytes for tensor in source.tensors.values()),) * 2


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(path):
    def interrupt(start, stop):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_gguf(path, {"general.architecture": "test"}, {"t": Tensor("t", F32, (4,), interrupt)})
    assert list(path.parent.iterdir()) == [path]
    check(open_checkpoint(path))
