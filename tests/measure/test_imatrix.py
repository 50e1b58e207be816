from collections import defaultdict

import numpy as np
import pytest
import torch

import plait
from plait.convert import convert
from plait.formats import open_checkpoint
from plait.formats.imatrix import open_imatrix, read_imatrix
from plait.measure import imatrix, importance, perplexity
from plait.models.rows import identical
from plait.quant.layouts import F32
from tests.measure.conftest import TEXT
from tests.models.running import TOLERANCE, tokens
from tests.models.test_latent import older_file
from tests.tiny import nmse

IDS, SIZE = tokens(2 * 40 + 3), 40


def gathered(path, text=IDS, **options):
    with plait.load(path, quiet=True) as model:
        return imatrix(model, text, **{"chunk_size": SIZE} | options).matrix


def hooked(model):
    """The arguments of each of transformers' modules, by its name."""
    seen = defaultdict(tuple)
    hooks = [
        module.register_forward_pre_hook(lambda _, arguments, name=name: seen.update({name: arguments}))
        for name, module in model.named_modules()
    ]
    model(torch.tensor(IDS[: 2 * SIZE]).view(2, SIZE))
    for hook in hooks:
        hook.remove()
    return seen


def squares(x):
    return x.reshape(-1, x.shape[-1]).double().square().sum(0, keepdim=True).numpy()


def test_dense_sums_match_hooks_in_transformers(tiny):
    sums, seen = gathered(tiny("llama").folder, process_output=True).sums, hooked(tiny("llama").model)
    modules = {f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"} | {"attn_output": "self_attn.o_proj"}
    modules |= {f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
    layers = range(tiny("llama").description.layers)
    names = {f"blk.{i}.{ours}.weight": f"model.layers.{i}.{theirs}" for i in layers for ours, theirs in modules.items()}
    assert sums.keys() == {*names, "output.weight"}
    for ours, theirs in (names | {"output.weight": "lm_head"}).items():
        assert nmse(sums[ours].squares, squares(seen[theirs][0])) < TOLERANCE and sums[ours].counts == 2 * SIZE


def test_each_expert_is_counted_on_its_own(tiny):
    original = tiny("mixtral").model
    sums, seen = gathered(tiny("mixtral").folder).sums, hooked(original)
    x, chosen, _ = seen["model.layers.0.mlp.experts"]
    assert nmse(sums["blk.0.ffn_gate_inp.weight"].squares, squares(x)) < TOLERANCE
    for expert, both in enumerate(original.model.layers[0].mlp.experts.gate_up_proj):
        rows = x[(chosen == expert).any(1)]
        gate, up = (rows @ both.T).chunk(2, -1)
        for part, inputs in (("gate", rows), ("up", rows), ("down", torch.nn.functional.silu(gate) * up)):
            found = sums[f"blk.0.ffn_{part}_exps.weight"]
            assert found.counts[expert] == len(rows) and nmse(found.squares[[expert]], squares(inputs)) < TOLERANCE


def test_a_fused_matrix_is_counted_once_under_its_stored_name(tiny):
    sums, seen = gathered(tiny("phi").folder).sums, hooked(tiny("phi").model)
    found = sums["blk.0.attn_qkv.weight"]
    assert found.counts == 2 * SIZE and sums.keys() < tiny("phi").description.tensors.keys()
    assert nmse(found.squares, squares(seen["model.layers.0.self_attn.qkv_proj"][0])) < TOLERANCE


def test_columns_are_in_the_converted_files_order(tiny):
    """Converting moves Qwen 3.5's value heads, and with them the columns of this matrix."""
    model, name = tiny("qwen35-text", linear_num_key_heads=2, linear_num_value_heads=4), "blk.0.ssm_out.weight"
    stored = model.description.tensors[name].floats()
    original = model.model.model.layers[0].linear_attn.out_proj.weight.numpy()
    order = [original[0].tolist().index(value) for value in stored[0].tolist()]
    expected = squares(hooked(model.model)["model.layers.0.linear_attn.out_proj"][0])
    assert order != sorted(order) and nmse(gathered(model.folder).sums[name].squares, expected[:, order]) < TOLERANCE


def test_an_older_files_latent_matrix_takes_the_latent(tiny, tmp_path):
    model = tiny("deepseek-v2")
    older_file(model, tmp_path / "older.gguf", F32)
    found = gathered(tmp_path / "older.gguf").sums["blk.0.attn_kv_b.weight"]
    expected = squares(hooked(model.model)["model.layers.0.self_attn.kv_b_proj"][0])
    assert found.counts == 2 * SIZE and nmse(found.squares, expected) < TOLERANCE


@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_a_folders_matrix_guides_the_quantizer(tiny, tmp_path, form):
    folder, name = tiny("deepseek-v2").folder, "blk.1.ffn_up_exps.weight"
    gathered(folder).save(tmp_path / "matrix", form)
    convert(folder, tmp_path / "with.gguf", "Q4_0", imatrix=tmp_path / "matrix")
    convert(folder, tmp_path / "without.gguf", "Q4_0")
    assert not identical(*(open_checkpoint(tmp_path / f"{x}.gguf").tensors[name] for x in ("with", "without")))


def test_a_stack_whose_matrices_run_one_by_one_does_not_stop_the_quantizer(tiny, tmp_path):
    matrix = gathered(tiny("gemma3n").folder)
    assert "altup_proj.weight" not in matrix.sums
    matrix.save(tmp_path / "matrix")
    converted = convert(tiny("gemma3n").folder, tmp_path / "m.gguf", "Q4_0", imatrix=tmp_path / "matrix")
    assert "altup_proj.weight" not in converted.unguided


def test_steps_and_runs_may_be_cut_anywhere(tiny, monkeypatch):
    path = tiny("mixtral").folder
    whole = gathered(path)
    monkeypatch.setattr(importance, "_STEP_BYTES", 1)
    monkeypatch.setattr(importance, "_FEWEST_ROWS", 7)
    parts = gathered(path, chunks=1) + gathered(path, first_chunk=1)
    assert parts.chunks == whole.chunks == 2 and "output.weight" not in whole.sums
    for name, sums in whole.sums.items():
        assert np.array_equal(parts.sums[name].counts, sums.counts)
        assert np.allclose(parts.sums[name].squares, sums.squares, rtol=1e-5)


def test_gathering_changes_no_logit(tiny):
    with plait.load(tiny("mixtral").folder) as model:
        assert imatrix(model, IDS, chunk_size=SIZE, score=True).scores == perplexity(model, IDS, chunk_size=SIZE)


def test_control_markers_are_text_unless_asked(tiny):
    plain, parsed = (
        gathered(tiny("llama").folder, "<|im_end|>" * 8, chunk_size=4, parse_special=x) for x in (False, True)
    )
    assert (plain.chunks, parsed.chunks) == (20, 2)


@pytest.mark.peer
@pytest.mark.parametrize("name", ["llama", "phi", "mixtral", "qwen3moe", "gpt-oss", "nemotron-h-moe"])
def test_sums_match_llama_imatrix(tiny, peer_tool, text_file, tmp_path, name):
    flags = ("-c", 64, "-b", 64, "-t", 1, "--chunks", 2, "--process-output", "-o", tmp_path / "theirs.gguf")
    peer_tool("llama-imatrix", "-m", tiny(name).gguf, "-f", text_file, *flags)
    ours = gathered(tiny(name).gguf, TEXT, chunk_size=64, chunks=2, process_output=True).sums
    for tensor, theirs in open_imatrix(tmp_path / "theirs.gguf").sums.items():
        # A token on the edge between two experts may go either way.
        assert nmse(ours[tensor].squares.ravel(), theirs.squares.ravel()) < 1e-3, tensor
        assert np.allclose(ours[tensor].counts, theirs.counts, atol=1), tensor


@pytest.mark.peer
@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_llama_cpp_quantizes_with_our_files_and_we_read_its(tiny, peer_tool, tmp_path, form):
    model, ours, theirs = tiny("mixtral").gguf, tmp_path / f"ours.{form}", tmp_path / f"theirs.{form}"
    gathered(model).save(ours, form)
    peer_tool("llama-quantize", "--imatrix", ours, model, tmp_path / "with.gguf", "Q4_0", 1)
    peer_tool("llama-quantize", model, tmp_path / "without.gguf", "Q4_0", 1)
    with_it, without = (open_checkpoint(tmp_path / f"{x}.gguf").tensors for x in ("with", "without"))
    name = "blk.1.ffn_up_exps.weight"
    assert not np.array_equal(with_it[name].read(0, 8), without[name].read(0, 8))
    peer_tool("llama-imatrix", "-m", model, "--in-file", ours, "--in-file", ours, "-o", theirs, "--output-format", form)
    again = read_imatrix(theirs)
    assert all(np.allclose(again[name], means, rtol=1e-5) for name, means in read_imatrix(ours).items())
