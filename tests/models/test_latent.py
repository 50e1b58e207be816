"""Latent attention's variants, and the older layout of its GGUF files."""

import json
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from plait.errors import PlaitError
from plait.formats import open_checkpoint
from plait.formats.gguf_writer import write_gguf
from plait.models import describe
from plait.quant.layouts import F32, Q4_0
from plait.quant.tensor import Tensor
from tests.models.running import TOLERANCE, every_row, reference, tokens
from tests.recipes.latent import yarn
from tests.tiny import LAYERS, Tiny, nmse


def scaling(**more):
    return {"rope_parameters": yarn(**more)["rope_parameters"]}


VARIANTS = {
    "v2's groups": ("deepseek-v2", {"topk_method": "group_limited_greedy", "q_lora_rank": 64, **scaling()}),
    "unequal mscales": ("deepseek-v3", {"rms_norm_eps": 0.3, **scaling(mscale=2.0, mscale_all_dim=0.6)}),
    "rotated halves": (
        "deepseek-v3",
        {"rope_interleave": False, "attention_bias": True, **scaling(mscale_all_dim=1.0)},
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_match_transformers(tmp_path, variant):
    name, config = VARIANTS[variant]
    model, ids = Tiny(name, tmp_path / "model", **config), tokens(40)
    expected = reference(model.model, input_ids=ids).logits[0]
    for description in (model.description, describe(open_checkpoint(model.gguf))):
        assert nmse(every_row(description, ids), expected) <= TOLERANCE


def test_only_the_latent_is_remembered(tiny):
    states = tiny("deepseek-v3").description.states
    assert [(state.heads, *state.stored_widths) for state in states] == [(1, 96 + 32, 0)] * LAYERS


def older_file(model, path, layout):
    """The model as files were before the heads' matrices were split. The expanding matrices come back, unpacked."""
    newer, expanding = open_checkpoint(model.gguf), []
    metadata = {key: value for key, value in newer.metadata.items() if not key.endswith("_mla")}
    sizes = {"key_length": 64 + 32, "value_length": 32, "head_count_kv": 4}
    metadata |= {f"deepseek2.attention.{key}": value for key, value in sizes.items()}
    tensors = {name: tensor for name, tensor in newer.tensors.items() if "_k_b" not in name and "_v_b" not in name}
    for i, layer in enumerate(model.model.model.layers):
        name, weight = f"blk.{i}.attn_kv_b.weight", layer.self_attn.kv_b_proj.weight.numpy()
        raw = gguf.quants.quantize(weight, layout.ggml_type).view(np.uint8)
        tensors[name] = Tensor(name, layout, weight.shape, lambda start, stop, raw=raw: raw[start:stop])
        expanding.append(gguf.quants.dequantize(raw, layout.ggml_type))
    write_gguf(path, metadata, tensors)
    return expanding


def test_an_older_file_gives_the_same_bits(tiny, tmp_path):
    model, ids = tiny("deepseek-v2"), tokens(40)
    older_file(model, tmp_path / "older.gguf", F32)
    older, newer = (describe(open_checkpoint(path)) for path in (tmp_path / "older.gguf", model.gguf))
    assert np.array_equal(every_row(older, ids), every_row(newer, ids))


def test_an_older_file_is_not_rounded_again(tiny, tmp_path):
    expanding = older_file(tiny("deepseek-v2"), tmp_path / "older.gguf", Q4_0)
    matrices = describe(open_checkpoint(tmp_path / "older.gguf")).graph().matrices
    for i, both in enumerate(expanding):
        own = {matrix.shape: matrix for matrix in matrices if matrix.name.startswith(f"blk.{i}.attn_kv_b")}
        keys, values, heads = own[4, 96, 64], own[4, 32, 96], both.reshape(4, 64 + 32, 96)
        assert np.array_equal(keys.floats(), heads[:, :64].swapaxes(1, 2))
        found = gguf.quants.dequantize(values.read(0, values.rows), Q4_0.ggml_type)
        assert np.array_equal(found.reshape(values.shape), heads[:, 64:])


@pytest.mark.peer
def test_llama_cpp_agrees_on_an_older_file(tiny, tmp_path):
    from tests.models.test_peer import peer

    path, ids = tmp_path / "older.gguf", tokens(40)
    older_file(tiny("deepseek-v2"), path, F32)
    with peer(path) as llama:
        assert nmse(llama.decode({0: ids}, "all"), every_row(describe(open_checkpoint(path)), ids)) <= TOLERANCE


def edited(model, folder, **changes):
    shutil.copytree(model.folder, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_folder_as_deepseek_publishes_it(tiny, tmp_path):
    """The old spelling of YaRN, the router's settings, and a layer that predicts further tokens."""
    model, ids = tiny("deepseek-v3"), tokens(40)
    old = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128, "mscale": 1.0, "mscale_all_dim": 1.0}
    settings = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "rope_theta": 500}
    folder = edited(model, tmp_path / "hub", rope_parameters=None, rope_scaling=old, head_dim=None, **settings)
    stored = load_file(folder / "model.safetensors")
    drafting = {name.replace(".1.", f".{LAYERS}.", 1): x for name, x in stored.items() if ".layers.1." in name}
    for part in ("embed_tokens", "enorm", "hnorm", "eh_proj", "shared_head.norm", "shared_head.head"):
        drafting[f"model.layers.{LAYERS}.{part}.weight"] = np.ones(4, np.float32)
    save_file(stored | drafting, folder / "model.safetensors")
    assert np.array_equal(every_row(describe(open_checkpoint(folder)), ids), every_row(model.description, ids))


@pytest.mark.parametrize(
    ("name", "key", "value", "named"),
    [
        ("deepseek-v2", "topk_method", "noaux_tc", "topk_method"),
        ("deepseek-v2", "norm_topk_prob", True, "norm_topk_prob"),
        ("deepseek-v3", "scoring_func", "softmax", "scoring_func"),
        ("deepseek-v3", "moe_layer_freq", 2, "moe_layer_freq"),
        ("deepseek-v3", "num_key_value_heads", 2, "num_key_value_heads"),
        ("deepseek-v3", "qk_rope_head_dim", 31, "qk_rope_head_dim"),
        ("deepseek-v3", "v_head_dim", 16, "attn_kv_b"),
    ],
)
def test_other_settings_are_refused_by_name(tiny, tmp_path, name, key, value, named):
    with pytest.raises(PlaitError, match=named):
        describe(open_checkpoint(edited(tiny(name), tmp_path / "edited", **{key: value})))
