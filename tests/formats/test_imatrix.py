import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import FileError, InputError, PlaitError
from plait.formats.imatrix import Imatrix, Sums, open_imatrix, read_imatrix

EXPERTS = Sums(np.array([[2.0, 4, 6], [0, 0, 0]]), np.array([[2.0], [0]]))
MATRIX = Imatrix({"experts": EXPERTS, "dense": Sums(np.array([[8.0, 4]]), np.array([[4.0]]))}, ("a.txt",), 1, 4)


def test_the_gguf_package_reads_what_is_written(tmp_path):
    MATRIX.save(tmp_path / "m")
    reader = gguf.GGUFReader(tmp_path / "m")
    stored = {tensor.name: tensor.data.tolist() for tensor in reader.tensors}
    assert stored["experts.in_sum2"] == [[2, 4, 6], [0, 0, 0]] and stored["experts.counts"] == [[2], [0]]
    keys = ("general.type", "imatrix.datasets", "imatrix.chunk_count", "imatrix.chunk_size")
    assert [reader.fields[key].contents() for key in keys] == ["imatrix", ["a.txt"], 1, 4]


@pytest.mark.parametrize(("form", "experts"), [("gguf", [[1, 2, 3], [1, 1, 1]]), ("dat", [[1, 2, 3, 1, 1, 1]])])
def test_means_come_back_and_an_unseen_expert_has_ones(tmp_path, form, experts):
    MATRIX.save(tmp_path / "m", form)
    assert {name: x.tolist() for name, x in read_imatrix(tmp_path / "m").items()} == {
        "dense": [[2, 1]],
        "experts": experts,
    }
    assert open_imatrix(tmp_path / "m").datasets == ("a.txt",)


def test_the_oldest_files_have_no_ending(tmp_path):
    (tmp_path / "m").write_bytes(struct.pack("<ii1sii2f", 1, 1, b"w", 4, 2, 8, 2))
    assert read_imatrix(tmp_path / "m")["w"].tolist() == [[2, 0.5]]


def test_matrices_add_across_forms_but_not_across_models(tmp_path):
    MATRIX.save(tmp_path / "m", "dat")
    both = open_imatrix(tmp_path / "m") + MATRIX
    assert both.sums["experts"].means().tolist() == [[1, 2, 3], [1, 1, 1]]
    with pytest.raises(InputError, match="different models"):
        MATRIX + Imatrix({"dense": EXPERTS}, (), 1, 4)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"Some calibration text.", "not an importance matrix"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (struct.pack("<ii1sii", 1, 1, b"w", 1, 2**31 - 1), "cut short"),
        (struct.pack("<ii1siif", 1, 1, b"w", 1, 1, np.nan), "not finite"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "a GGUF file, but not"),
    ],
)
def test_other_files_are_refused(tmp_path, data, cause):
    (tmp_path / "m").write_bytes(data)
    with pytest.raises(FileError, match=cause):
        read_imatrix(tmp_path / "m")


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.sampled_from(["gguf", "dat"]), st.integers(0, 999), st.integers(0, 255))
def test_a_damaged_file_is_read_soundly_or_refused(tmp_path_factory, form, at, value):
    MATRIX.save(path := tmp_path_factory.getbasetemp() / "damaged.imatrix", form)
    data = bytearray(path.read_bytes())
    data[at % len(data)] = value
    path.write_bytes(data)
    try:
        found = read_imatrix(path)
    except PlaitError:
        return
    assert all((means >= 0).all() and means.ndim == 2 for means in found.values())
