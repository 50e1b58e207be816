"""Which mmproj file goes with a model."""

import pytest

from plait.errors import FileError
from plait.formats.mmproj import choose

_TYPED = ["mmproj-A-2B-Q8_0.gguf", "mmproj-A-2B-f16.gguf", "mmproj-A-2B-F32.gguf"]


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("A-2B-Q4_K_M.gguf", [*_TYPED, "B.gguf", "mmproj-B.gguf"], "mmproj-A-2B-f16.gguf"),
        ("A-2B-Q8_0.gguf", _TYPED, "mmproj-A-2B-Q8_0.gguf"),
        ("A-2B-UD-IQ2_XXS-00001-of-00002.gguf", _TYPED, "mmproj-A-2B-f16.gguf"),
        ("A-2B.Q4_0.GGUF", ["a_2b.MMPROJ-bf16.gguf"], "a_2b.MMPROJ-bf16.gguf"),
        ("my model.gguf", ["mmproj-my model.gguf", "mmproj-my-f16.gguf"], "mmproj-my model.gguf"),
        ("A-Q4_0.gguf", ["A-Q8_0.gguf", "imatrix.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
        ("ggml-model-q4_k.gguf", ["mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        ("A-7B-Q8_0.gguf", _TYPED, None),
        ("A.gguf", ["mmproj-A.gguf.part", "README.md"], None),
    ],
)
def test_a_file_is_chosen_by_name_and_then_by_type(model, others, expected):
    assert choose(model, [model, *others]) == expected


def test_a_file_that_names_no_model_is_not_guessed_at_among_several():
    with pytest.raises(FileError, match=r"whether A\.gguf goes with mmproj-F16\.gguf"):
        choose("A.gguf", ["A.gguf", "B.gguf", "mmproj-F16.gguf"])


def test_any_name_will_do_in_a_repository_of_one_model():
    assert choose("a-qat.gguf", ["a-qat.gguf", "mmproj-org_a-f16.gguf"], repository=True) == "mmproj-org_a-f16.gguf"
    with pytest.raises(FileError, match="cannot tell"):
        choose("a.gguf", ["a.gguf", "mmproj-b.gguf", "mmproj-c.gguf"], repository=True)
