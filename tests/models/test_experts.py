"""The ways in which files store mixtures of experts."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.convert import convert, quantizer
from plait.errors import FileError, UnsupportedError
from plait.formats import open_checkpoint
from plait.formats.gguf_writer import write_gguf
from plait.models import describe
from plait.models.rows import cut, stack, transposed
from plait.quant.layouts import F16, F32, Q4_0, Q8_0
from plait.quant.tensor import Tensor
from tests.formats import fuzzed
from tests.models.running import TOLERANCE, every_row, reference, tokens
from tests.models.test_loading import changed
from tests.tiny import LAYERS, WIDTH, nmse

EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"


def same_logits(one, other):
    return np.array_equal(every_row(one, tokens(20)), every_row(other, tokens(20)))


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3moe", "glm4moe"])
def test_the_layout_that_transformers_holds_equals_the_published_one(tiny, tmp_path, name):
    tiny(name).model.save_pretrained(tmp_path, save_original_format=False)
    held = open_checkpoint(tmp_path)
    assert set(held.tensors) != set(open_checkpoint(tiny(name).folder).tensors)
    assert same_logits(describe(held), tiny(name).description)


def test_a_row_can_differ_from_transformers_only_where_its_router_is_nearly_tied(tiny):
    """Rounding keys and values to F16 is enough to swap such a row's last expert."""
    source, ids, tied, inputs = tiny("glm4moe", seed=0), tokens(75), 72, []
    router = source.model.model.layers[-1].mlp.gate
    with router.register_forward_pre_hook(lambda _, given: inputs.append(given[0].reshape(len(ids), -1))):
        expected = reference(source.model, input_ids=ids).logits[0]
    scores = (router.weight @ inputs[0][tied]).sigmoid() + router.e_score_correction_bias
    assert abs(scores[0] - scores[3]) < 2e-4
    found = every_row(source.description, ids)
    assert {row for row in range(len(ids)) if nmse(found[row], expected[row]) > TOLERANCE} <= {tied}


def test_a_file_with_gate_and_up_in_one_stack(tiny):
    source = tiny("qwen3moe").gguf
    stored, names = open_checkpoint(source).tensors, [f"blk.1.ffn_{part}_exps.weight" for part in ("gate", "up")]
    both = Tensor.of("both", np.concatenate([stored[name].floats() for name in names], axis=1))
    fused = changed(source, tensors={"blk.1.ffn_gate_up_exps.weight": both} | dict.fromkeys(names))
    assert same_logits(fused, changed(source))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({EXPERT.format(3): None}, "expert 3 of tensor blk.1.ffn_up_exps.weight is missing"),
        ({EXPERT.format(7): None}, r"is \[7, 64, 128\], but the settings call for \[8, 64, 128\]"),
        ({EXPERT.format(2): Tensor.of("odd", np.zeros((63, WIDTH)))}, "differ in type or shape"),
        ({"model.layers.1.mlp.experts.gate_up_proj": Tensor.of("both", np.zeros((8, 128, WIDTH)))}, "stored twice"),
    ],
)
def test_experts_that_do_not_make_a_stack(tiny, tensors, cause):
    with pytest.raises(FileError, match=cause):
        changed(tiny("qwen3moe").folder, tensors=tensors)


@pytest.mark.parametrize(
    ("name", "key", "value", "error", "cause"),
    [
        ("qwen2", "expert_count", 8, UnsupportedError, "expert_count = 8"),
        ("glm4moe", "expert_gating_func", 9, UnsupportedError, "expert_gating_func = 9"),
        ("glm4moe", "expert_used_count", 9, FileError, "expert_used_count must be"),
        ("glm4moe", "expert_used_count", 5, FileError, "cannot choose 5 of 4"),
        ("glm4moe", "expert_group_count", 3, FileError, "3 expert groups"),
        ("glm4moe", "expert_shared_count", 0, UnsupportedError, "shexp"),
    ],
)
def test_routing_that_cannot_run(tiny, name, key, value, error, cause):
    with pytest.raises(error, match=cause):
        changed(tiny(name).gguf, {f"{name}.{key}": value})


def test_experts_are_quantized_and_routers_are_not(tiny, tmp_path):
    folder, names = tiny("mixtral").folder, ["blk.0.ffn_gate_inp.weight", "blk.0.ffn_down_exps.weight"]
    loaded = describe(open_checkpoint(folder), recode=quantizer("Q4_0"))
    assert [loaded.tensors[name].layout for name in names] == [F32, Q4_0]
    convert(folder, tmp_path / "m.gguf", "Q8_0")
    written = describe(open_checkpoint(tmp_path / "m.gguf"))
    assert [written.tensors[name].layout for name in names] == [F32, Q8_0]
    assert same_logits(written, describe(open_checkpoint(folder), recode=quantizer("Q8_0")))


def test_a_bf16_router_keeps_float32_activations(tiny):
    model = tiny("mixtral", dtype="bfloat16")
    router = model.description.tensors["blk.0.ffn_gate_inp.weight"]
    assert router.layout == F32
    np.testing.assert_array_equal(router.floats(), model.model.model.layers[0].mlp.gate.weight.detach().float())


def test_layers_that_predict_further_tokens_are_skipped(tiny, tmp_path):
    model, extra = tiny("glm4moe"), Tensor.of("extra", np.ones((WIDTH, 2 * WIDTH)))
    tensors = {f"model.layers.{LAYERS}.eh_proj.weight": extra}
    assert same_logits(changed(model.folder, tensors=tensors), model.description)
    with pytest.raises(UnsupportedError, match="eh_proj"):
        changed(model.folder, {"num_nextn_predict_layers": 0}, tensors)

    source, name = open_checkpoint(model.gguf), f"blk.{LAYERS}.nextn.eh_proj.weight"
    metadata = {**source.metadata, "glm4moe.block_count": LAYERS + 1, "glm4moe.nextn_predict_layers": 1}
    write_gguf(tmp_path / "whole.gguf", metadata, {**source.tensors, name: extra})
    assert same_logits(changed(tmp_path / "whole.gguf"), describe(source))
    convert(tmp_path / "whole.gguf", tmp_path / "again.gguf", "F16")
    assert np.array_equal(open_checkpoint(tmp_path / "again.gguf").tensors[name].floats(), extra.floats())


@fuzzed
@given(start=st.integers(0, 15), count=st.integers(0, 15))
def test_any_range_of_stacked_cut_or_transposed_rows(start, count):
    values = np.arange(3 * 5 * 4, dtype=np.float16).reshape(3, 5, 4)
    members = [Tensor("m", F16, (5, 4), lambda lo, hi, m=m: m[lo:hi].view(np.uint8)) for m in values]
    whole = stack("t", members)
    cases = [(whole, values), (cut(whole, 1, 3), values[:, 1:4]), (transposed(whole), values.swapaxes(1, 2))]
    for tensor, expected in cases:
        first, stop = min(start, tensor.rows), min(start + count, tensor.rows)
        assert tensor.shape == expected.shape
        assert np.array_equal(tensor.read(first, stop).view(np.float16), expected.reshape(tensor.rows, -1)[first:stop])


def test_transposing_reads_its_source_once_for_each_pass():
    plain, reads = Tensor.of("t", np.ones((6, 8))), []
    turned = transposed(replace(plain, read=lambda lo, hi: reads.append(hi - lo) or plain.read(lo, hi)))
    for row in [*range(8), *reversed(range(8))]:
        turned.read(row, row + 1)
    assert reads == [6, 6]
