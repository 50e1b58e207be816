"""Settings and tensors as they come: defaults, older spellings, and whatever must be refused."""

import hashlib
import json
import os
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from plait.convert import quantizer
from plait.errors import FileError, InputError, PlaitError, UnsupportedError
from plait.formats import Checkpoint, open_checkpoint
from plait.formats.gguf_types import TENSOR_TYPES
from plait.graph.ops import Linear, Lookup
from plait.models import describe
from plait.models.fingerprint import fingerprint
from plait.models.rows import reorder
from plait.quant.tensor import Tensor
from tests.formats import fuzzed
from tests.models.running import every_row, tokens
from tests.tiny import RECIPES, VOCAB, WIDTH


def changed(source, metadata=(), tensors=()):
    """The model with some keys and tensors replaced; None removes one."""
    checkpoint = open_checkpoint(source)
    tensors = {name: tensor for name, tensor in {**checkpoint.tensors, **dict(tensors)}.items() if tensor}
    return describe(replace(checkpoint, metadata={**checkpoint.metadata, **dict(metadata)}, tensors=tensors))


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "model_type = 'mamba'"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act = 'relu2'"),
        ("llama", {"rope_scaling": {"type": "longrope"}, "rope_theta": 500}, "type = 'longrope'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"num_hidden_layers": 2}, r"tensor blk\.2\."),
        ("qwen3moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("qwen3moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("bert", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("nomic-bert", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
    ],
)
def test_unsupported_configs_are_refused_by_name(tiny, name, config, cause):
    with pytest.raises(UnsupportedError, match=cause):
        changed(tiny(name).folder, config)


VECTOR = Tensor.of("extra", np.zeros(WIDTH))


@pytest.mark.parametrize(
    ("metadata", "tensors", "error", "cause"),
    [
        ({"general.architecture": "rwkv7"}, {}, UnsupportedError, "'rwkv7' is not supported"),
        ({"llama.expert_count": 8}, {"blk.0.ffn_up.weight": None}, FileError, "blk.0.ffn_gate_inp.weight is missing"),
        ({"llama.attn_logit_softcapping": 50.0}, {}, UnsupportedError, "llama.attn_logit_softcapping"),
        ({"llama.rope.scaling.type": "longrope"}, {}, UnsupportedError, "longrope"),
        ({"llama.pooling_type": 4}, {}, UnsupportedError, "reranking"),
        ({"llama.attention.head_count": 0}, {}, FileError, "llama.attention.head_count must be"),
        ({"llama.attention.head_count_kv": 3}, {}, FileError, "a divisor of 4"),
        ({"llama.block_count": 2**31}, {}, FileError, "llama.block_count must be"),
        ({"llama.rope.freq_base": float("nan")}, {}, FileError, "finite"),
        ({"llama.embedding_length": None}, {}, FileError, "llama.embedding_length is missing"),
        ({"llama.feed_forward_length": 128}, {}, FileError, r"\[128, 160\], but the settings call for \[128, 128\]"),
        ({}, {"blk.1.ffn_up.weight": None}, FileError, "blk.1.ffn_up.weight is missing"),
        ({}, {"blk.0.attn_sinks.weight": VECTOR}, UnsupportedError, "blk.0.attn_sinks.weight"),
        ({}, {"output.weight": replace(VECTOR, layout=TENSOR_TYPES[15])}, UnsupportedError, "Q8_K"),
    ],
)
def test_bad_gguf_contents_are_refused_with_the_file_and_the_cause(tiny, metadata, tensors, error, cause):
    with pytest.raises(error, match=rf"llama\d*\.gguf: .*{cause}"):
        changed(tiny("llama").gguf, metadata, tensors)


def test_a_lost_head_is_not_replaced_by_the_table(tiny):
    with pytest.raises(FileError, match="lm_head"):
        changed(tiny("llama").folder, tensors={"lm_head.weight": None})


def test_a_tied_head_is_the_table_even_when_it_is_stored_twice(tiny):
    table = open_checkpoint(tiny("llama3").folder).tensors["model.embed_tokens.weight"]
    other = Tensor.of("lm_head.weight", np.ones((VOCAB, WIDTH)))
    for head, tied in [(None, True), (table, True), (other, False)]:
        first, *_, last = changed(tiny("llama3").folder, tensors={"lm_head.weight": head}).graph().nodes
        assert isinstance(first, Lookup) and isinstance(last, Linear) and (last.weight is first.table) == tied


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("llama-biases", {"rope_parameters": None, "rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 3}}),
        ("qwen2-window", {"layer_types": None}),
        ("modern-bert", {"rope_parameters": None, "layer_types": None, "global_rope_theta": 160_000.0}),
        ("nomic-bert", {"rope_parameters": None, "rotary_emb_base": 1000, "prenorm": False, "n_embd": WIDTH}),
    ],
)
def test_older_configs_describe_the_same_model(tiny, name, older):
    assert changed(tiny(name).folder, older).metadata == tiny(name).description.metadata


def test_a_vision_model_with_flat_settings_and_a_tied_head(tiny):
    source = tiny("qwen2.5vl").folder
    text = open_checkpoint(source).metadata["text_config"]
    scaling = {"type": "mrope", "mrope_section": text["rope_parameters"]["mrope_section"]}
    flat = text | {"model_type": "qwen2_5_vl", "text_config": None, "rope_parameters": None, "rope_theta": 500}
    assert changed(source, flat | {"rope_scaling": scaling}).metadata == tiny("qwen2.5vl").description.metadata
    tied = {"tie_word_embeddings": True, "text_config": text | {"tie_word_embeddings": False}}
    assert changed(source, tied, {"lm_head.weight": None}).generates


def test_an_override_can_turn_a_scaling_off(tiny):
    plain = describe(open_checkpoint(tiny("qwen2-window").folder), overrides={"rope.scaling.type": "none"})
    expected = changed(tiny("qwen2-window").folder, {"rope_parameters": {"rope_theta": 500}})
    assert np.array_equal(every_row(plain, tokens(9)), every_row(expected, tokens(9)))


def test_dynamic_ntk_runs_only_within_the_trained_length(tiny):
    scaling = {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 2.0}
    model = changed(tiny("llama").folder, {"rope_parameters": scaling, "max_position_embeddings": 20})
    assert np.array_equal(every_row(model, tokens(20)), every_row(tiny("llama").description, tokens(20)))
    with pytest.raises(InputError, match="20"):
        every_row(model, tokens(21))


@pytest.mark.parametrize("kept", [None, np.float32(0.01)])
def test_modern_bert_with_its_epsilon_under_the_rms_key(tiny, kept):
    prefix, source = "modern-bert.attention.layer_norm", tiny("modern-bert").gguf
    found = changed(source, {f"{prefix}_epsilon": kept, f"{prefix}_rms_epsilon": np.float32(0.01)})
    assert np.array_equal(every_row(found, tokens(9)), every_row(changed(source), tokens(9)))


def test_keys_that_other_converters_write_or_leave_out(tiny):
    absent = dict.fromkeys(f"llama.{key}" for key in ("attention.key_length", "attention.value_length"))
    harmless = {"llama.vocab_size": VOCAB, "llama.expert_count": 0, "llama.rope.scaling.finetuned": False}
    older = {"llama.rope.scaling.type": None, "llama.rope.scaling.factor": None, "llama.rope.scale_linear": 3.0}
    found, expected = (changed(tiny("llama-biases").gguf, keys) for keys in (absent | harmless | older, {}))
    assert np.array_equal(every_row(found, tokens(9)), every_row(expected, tokens(9)))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05, "top_p": None},
            {"temperature": 0.6, "top_k": 20, "repeat_penalty": 1.05},
        ),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({}, {}),
    ],
)
def test_sampling_defaults(tiny, tmp_path, config, expected):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "m")
    (folder / "generation_config.json").write_text(json.dumps(config))
    assert describe(open_checkpoint(folder)).sampling == expected


def test_the_fingerprint_follows_weights_and_settings_but_not_names(tiny, tmp_path):
    source = tiny("llama").folder
    copied = shutil.copytree(source, tmp_path / "another name")
    assert describe(open_checkpoint(copied)).fingerprint == tiny("llama").description.fingerprint
    weights = load_file(source / "model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"][1, 1] += 1e-4
    save_file(weights, copied / "model.safetensors")
    models = [
        tiny("llama").description,
        describe(open_checkpoint(copied)),
        changed(source, {"rms_norm_eps": 1e-5}),
        describe(open_checkpoint(source), overrides={"rope.freq_base": 77}),
        *(describe(open_checkpoint(source), recode=quantizer(kind)) for kind in ("Q8_0", "Q4_0")),
    ]
    assert len({model.fingerprint for model in models}) == len(models)


def test_the_fingerprint_is_as_documented():
    values = np.arange(600_000, dtype="<f4").reshape(-1, 2)
    metadata = {"general.architecture": "a", "general.name": "x", "a.é": np.array([1, 2]), "a.b": 0.5}
    source = Checkpoint("gguf", "x", Path(), metadata, {"w": Tensor.of("w", values)})
    text = (
        '{"overrides":{"b":2},"recoded":{"w":"Q8_0"},"settings":{"a.b":0.5,"a.\\u00e9":[1,2]},'
        f'"tensors":{{"w":["F32",[300000,2],"{hashlib.sha256(values.tobytes()).hexdigest()}"]}}}}'
    )
    assert fingerprint(source, {"b": 2}, {"w": "Q8_0"}) == hashlib.sha256(text.encode()).hexdigest()


def test_a_file_that_was_written_to_after_loading_is_not_taken_for_the_model(tiny, tmp_path):
    path = Path(shutil.copy(tiny("llama").gguf, tmp_path))
    os.utime(path, (0, 0))
    model = describe(open_checkpoint(path))
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    with pytest.raises(FileError, match="has changed since it was opened"):
        _ = model.fingerprint


def test_a_tied_head_that_is_stored_is_kept_if_any_weight_differs(tiny):
    source = tiny("llama").folder
    table = open_checkpoint(source).tensors["model.embed_tokens.weight"].floats()
    for change in (0, 1):
        table[1, 1] += change
        model = changed(source, {"tie_word_embeddings": True}, {"lm_head.weight": Tensor.of("head", table)})
        assert ("output.weight" in model.tensors) == bool(change)


@pytest.mark.parametrize("key", ["rope.scaling.factor", "rope.scaling.original_context_length", "vocab_size", "base"])
def test_an_override_that_would_change_nothing_is_refused(tiny, key):
    with pytest.raises(UnsupportedError, match=f"overriding {key}"):
        describe(open_checkpoint(tiny("llama").folder), overrides={"rope.scaling.type": "none", key: 2})


@pytest.mark.parametrize("options", [{"hidden": "last"}, {"taps": [3]}, {"taps": [-1]}])
def test_a_graph_that_cannot_be_traced(tiny, options):
    with pytest.raises(InputError):
        tiny("llama").description.graph(**options)


@fuzzed
@given(order=st.permutations(range(12)), start=st.integers(0, 12), count=st.integers(0, 12))
def test_any_range_of_reordered_rows(order, start, count):
    values, stop = np.arange(36, dtype=np.float32).reshape(12, 3), min(start + count, 12)
    found = reorder(Tensor.of("t", values), np.array(order)).read(start, stop)
    assert np.array_equal(found.view(np.float32), values[order][start:stop])


ODD_VALUES = [None, True, "", "yarn", "a\nb", -1, 0, 1, 2, 3, 64, 2**31 - 1, 10**400, 0.5, 1e-30, 1e30, float("inf")]
ODD_VALUES += [[], [1], [[]], ["a"] * 3, [2**40] * 4, {}, {"type": "yarn"}, np.array([1, 2]), np.zeros(3, np.float32)]


def variations(values):
    """The mapping with each of its values, at any depth, replaced by each odd one."""
    for key, value in values.items():
        for odd in [*ODD_VALUES, *(variations(value) if isinstance(value, dict) else ())]:
            yield {**values, key: odd}


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_odd_settings_are_refused_in_one_line_or_give_a_model(tiny, name, kind):
    checkpoint, refused = open_checkpoint(getattr(tiny(name), kind)), 0
    every = list(variations({key: value for key, value in checkpoint.metadata.items() if "tokenizer" not in key}))
    for index in np.random.default_rng(0).permutation(len(every))[:60]:
        try:
            with warnings.catch_warnings(action="error"):
                describe(replace(checkpoint, metadata=every[index]))
        except PlaitError as error:
            assert str(error).isprintable() and len(str(error)) < 500
            refused += 1
    assert refused


@pytest.mark.parametrize("name", ["qwen2", "modern-bert-reranker"])
def test_a_damaged_file_is_refused_or_runs(tiny, tmp_path, name):
    """Whatever passes the checks reaches kernels that have none."""
    original, random, ran = tiny(name).gguf.read_bytes(), np.random.default_rng(0), 0
    table = original.index(b"blk.0.")
    # The settings and the table of tensors, which lie on either side of the vocabulary.
    places = [*range(original.index(b"tokenizer.")), *range(table, table + 2000)]
    for case in range(300):
        data, at = bytearray(original), random.choice(places)
        data[at] = random.choice([0, 1, 2, 8, 30, 255, data[at] // 2, data[at] ^ 1])
        (path := tmp_path / f"{case % 2}.gguf").write_bytes(data)
        try:
            if data != original:
                assert len(every_row(describe(open_checkpoint(path)), tokens(3))) == 3
                ran += 1
        except PlaitError as error:
            assert str(error).isprintable()
    assert 0 < ran < 150
