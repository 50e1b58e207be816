"""The Gemmas and gpt-oss, in the forms that their publishers and llama.cpp's converter give them."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import plait
from plait.convert import convert, quantizer
from plait.errors import PlaitError, UnsupportedError
from plait.formats import open_checkpoint
from plait.formats.selection import select
from plait.graph.ops import Attend
from plait.models import describe
from plait.quant.layouts import MXFP4
from plait.quant.tensor import Tensor
from tests.models.running import TOLERANCE, every_row, reference, tokens
from tests.models.test_peer import peer
from tests.tiny import VOCAB, WIDTH, Tiny, nmse

IDS = tokens(75)
# Products with quantized weights round their inputs to eight bits.
QUANTIZED = 5e-3


def altered(model, folder, settings=None, dropped=(), tensors=None):
    """A copy of a checkpoint with other text settings, and with `tensors` applied to its weights."""
    shutil.copytree(model.folder, folder)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(settings or {})
    for key in dropped:
        del text[key]
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        save_file(tensors(load_file(model.folder / "model.safetensors")), folder / "model.safetensors")
    return open_checkpoint(folder)


def without(checkpoint, *endings):
    return replace(checkpoint, metadata={k: v for k, v in checkpoint.metadata.items() if not k.endswith(endings)})


def same(checkpoint, model):
    return nmse(every_row(describe(checkpoint), IDS), every_row(model.description, IDS)) <= 1e-7


def test_gemma3_as_first_published(tiny, tmp_path):
    model = tiny("gemma3-seeing")
    older = {
        "rope_theta": 500,
        "rope_local_base_freq": 100,
        "rope_scaling": {"rope_type": "linear", "factor": 4},
        "sliding_window_pattern": 2,
    }
    assert same(altered(model, tmp_path / "m", older, ["rope_parameters", "layer_types"]), model)


def test_gemma4_as_first_published(tiny, tmp_path):
    model, older = tiny("gemma4-experts"), {"global_head_dim": 64, "num_global_key_value_heads": 1}
    assert same(altered(model, tmp_path / "m", older, ["per_layer_config"]), model)


def test_layers_that_share_keys_keep_none_and_ignore_their_own_weights(tiny, tmp_path):
    def with_idle(stored):
        idle = {name: x for name, x in stored.items() if ".1.self_attn.k_" in name or ".1.self_attn.v_" in name}
        assert len(idle) == 3
        return stored | {name.replace(".1.", ".3."): -x for name, x in idle.items()}

    model = tiny("gemma4-small")
    assert same(altered(model, tmp_path / "m", tensors=with_idle), model)
    assert [state.layer for state in model.description.states] == [0, 1, 2]


@pytest.mark.parametrize(("name", "ahead"), [("gemma4-small", []), ("gemma4-experts", [0, 1])])
def test_llama_cpp_files_look_ahead_only_without_per_layer_embeddings(tiny, name, ahead):
    graph = describe(without(open_checkpoint(tiny(name).gguf), "bidirectional_spans")).graph()
    layers = [node for node in graph.nodes if isinstance(node, Attend)]
    assert [i for i, node in enumerate(layers) if not node.causal] == ahead


@pytest.mark.parametrize(("name", "depth", "width"), [("gemma2", 46, 16), ("gemma3", 62, 16), ("gemma3", 46, 32)])
def test_llama_cpp_files_of_27b_are_known_by_their_depth(tiny, name, depth, width):
    file = without(open_checkpoint(tiny(name).gguf), "attention.scale", "sliding_window_pattern")
    # Twice the heads, so that a head's width is not the model's share of it.
    metadata = file.metadata | {f"{name}.block_count": depth, f"{name}.attention.head_count": 8}
    layer = {key: tensor for key, tensor in file.tensors.items() if key.startswith("blk.0.")}
    for part, shape in (("q", (256, WIDTH)), ("output", (WIDTH, 256))):
        layer[f"blk.0.attn_{part}.weight"] = Tensor.of(part, np.zeros(shape))
    deep = {key.replace(".0.", f".{i}."): tensor for i in range(depth) for key, tensor in layer.items()}
    graph = describe(replace(file, metadata=metadata, tensors=file.tensors | deep)).graph()
    assert {node.scale for node in graph.nodes if isinstance(node, Attend)} == {width**-0.5}


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("gemma2", {"attn_logit_softcapping": 0.0}),
        ("gemma2", {"final_logit_softcapping": 0.0}),
        ("gemma3", {"rope.freq_base_swa": 500.0}),
        ("gemma3", {"rope.scaling.factor": 1.0}),
        ("gemma4-experts", {"expert_used_count": 3}),
        ("gemma-embedding", {"attention.sliding_window": 26}),
        ("gpt-oss", {"rope.scaling.yarn_truncate": False}),
    ],
)
def test_the_recipes_show_a_wrong_setting(tiny, name, overrides):
    wrong = describe(open_checkpoint(tiny(name).folder), overrides=overrides)
    assert nmse(every_row(wrong, IDS), every_row(tiny(name).description, IDS)) > 2 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3", {"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}}, "sliding_attention.rope_type"),
        ("gemma4-small", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-small", {"per_layer_config": {"2": {"sliding_window": 3}}}, "per_layer_config.2.sliding_window"),
        ("gemma4-small", {"per_layer_config": {"2": {"head_dim": 64}}}, "per_layer_config"),
        ("gemma4-small", {"num_kv_shared_layers": 3, "use_double_wide_mlp": False}, "no earlier layer"),
        ("gpt-oss", {"swiglu_limit": 5}, "swiglu_limit"),
        ("gpt-oss", {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
    ],
)
def test_settings_are_refused_by_name(tiny, tmp_path, name, settings, cause):
    with pytest.raises(PlaitError, match=cause):
        describe(altered(tiny(name), tmp_path / "m", settings))


@pytest.mark.parametrize("added", [0, 100])
def test_the_converted_file_has_one_token_for_each_row(tiny, tmp_path, added):
    """Gemma 3 1B's tokenizer has an image token that the model lacks, and 4B's config does not give its padding."""
    from transformers import PreTrainedTokenizerFast

    altered(tiny("gemma3-seeing"), tmp_path / "m", dropped=["vocab_size"])
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny("gemma3-seeing").folder)
    tokenizer.add_tokens([f"<image_{i}>" for i in range(added)], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "m")
    assert len(tokenizer) != VOCAB
    convert(tmp_path / "m", tmp_path / "m.gguf", "F32")
    assert len(open_checkpoint(tmp_path / "m.gguf").metadata["tokenizer.ggml.tokens"]) == VOCAB


def test_suppressed_tokens_are_never_sampled(tiny, tmp_path):
    def written(path):
        with plait.load(path) as model:
            return set(model.generate(IDS, max_tokens=8, temperature=0).choices[0].tokens)

    usual = written(tiny("gemma4-unified").folder)
    shutil.copytree(tiny("gemma4-unified").folder, tmp_path / "m")
    (tmp_path / "m" / "generation_config.json").write_text(json.dumps({"suppress_tokens": sorted(usual)}))
    convert(tmp_path / "m", tmp_path / "m.gguf", "F32")
    assert usual and written(tmp_path / "m") == written(tmp_path / "m.gguf") and not usual & written(tmp_path / "m")


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """gpt-oss as it is published, with random MXFP4 experts. Its `model` has them as transformers unpacks them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "truncate": False}
    # With every expert chosen, rounding cannot change the choice.
    settings = {"rope_parameters": yarn | {"rope_theta": 500.0}, "num_experts_per_tok": 4}
    result = Tiny("gpt-oss", tmp_path_factory.mktemp("packed") / "model", **settings)
    stored, generator = load_file(result.folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, weight in result.model.named_parameters():
        if name.endswith("_proj"):
            count, inputs, outputs = stored.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(119, 122, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(stored, result.folder / "model.safetensors")
    config = result.folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}))
    return result


def test_packed_experts_match_transformers(packed):
    assert nmse(every_row(packed.description, IDS), reference(packed.model, input_ids=IDS).logits[0]) <= QUANTIZED


def test_packed_experts_stay_packed_and_exact(packed, tmp_path):
    convert(packed.folder, tmp_path / "m.gguf", "Q8_0")
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    loaded = describe(open_checkpoint(packed.folder), recode=quantizer("Q4_0")).tensors
    for i, layer in enumerate(packed.model.model.layers):
        both, down = layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj
        for part, expected in (("gate", both[..., ::2]), ("up", both[..., 1::2]), ("down", down)):
            tensor = written[f"blk.{i}.ffn_{part}_exps.weight"]
            assert tensor.tensor_type == gguf.GGMLQuantizationType.MXFP4 and loaded[tensor.name].layout == MXFP4
            assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), expected.mT)


def test_the_first_gpt_oss_files_need_no_keys_for_yarn_or_the_windows(packed):
    assert same(without(open_checkpoint(packed.gguf), "yarn_truncate", "sliding_window_pattern"), packed)


@pytest.mark.parametrize("change", [lambda scales: scales[..., 1:].contiguous(), lambda scales: scales.float(), None])
def test_scales_that_do_not_fit_are_refused(packed, tmp_path, change):
    def damage(stored):
        scales = stored.pop(name := "model.layers.1.mlp.experts.down_proj_scales")
        return stored | ({name: change(scales)} if change else {})

    with pytest.raises(PlaitError, match=r"blk\.1\.ffn_down_exps"):
        describe(altered(packed, tmp_path / "m", tensors=damage))


@pytest.mark.peer
def test_llama_cpp_runs_packed_experts(packed):
    # llama.cpp always truncates YaRN's ramp.
    ours = describe(open_checkpoint(packed.gguf), overrides={"rope.scaling.yarn_truncate": True})
    with peer(packed.gguf) as llama:
        assert nmse(llama.decode({0: IDS}, "all"), every_row(ours, IDS)) <= QUANTIZED


def with_dense_modules(model, folder, *, bias=False, activation="linear.Identity"):
    """Lay the model out as EmbeddingGemma is. Returns the vector that sentence-transformers would give for IDS."""
    shutil.copytree(model.folder, folder)
    places = ["", "1_Pooling", "2_Dense", "3_Dense", "4_Normalize"]
    modules = [
        {"type": f"sentence_transformers.models.{place[2:] or 'Transformer'}", "path": place} for place in places
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    configs = [{"pooling_mode_mean_tokens": True}, *[{"activation_function": f"torch.nn.modules.{activation}"}] * 2]
    for place, config in zip(places[1:], configs, strict=False):
        (folder / place).mkdir()
        (folder / place / "config.json").write_text(json.dumps(config))
    vector = reference(model.model, input_ids=IDS).last_hidden_state[0].mean(dim=0)
    for place, width in (("2_Dense", 160), ("3_Dense", WIDTH)):
        weight = torch.randn(width, len(vector), generator=torch.Generator().manual_seed(width))
        extra = {"linear.bias": torch.ones(width)} if bias else {}
        save_file({"linear.weight": weight, **extra}, folder / place / "model.safetensors")
        vector = weight @ vector
    return vector


def test_dense_modules_are_applied_and_converted(tiny, tmp_path):
    expected = with_dense_modules(tiny("gemma-embedding"), tmp_path / "m")
    convert(tmp_path / "m", tmp_path / "m.gguf", "F32")
    for name in ("m", "m.gguf"):
        with plait.load(tmp_path / name) as model:
            assert nmse(model.embed([IDS])[0], expected / expected.norm()) <= TOLERANCE


@pytest.mark.peer
def test_llama_cpp_applies_the_converted_dense_modules(tiny, tmp_path):
    expected = with_dense_modules(tiny("gemma-embedding"), tmp_path / "m")
    convert(tmp_path / "m", tmp_path / "m.gguf", "F32")
    with peer(tmp_path / "m.gguf", embeddings=True) as llama:
        llama.run({0: IDS}, "all")
        assert nmse(llama.pooled(0, WIDTH), expected) <= TOLERANCE


@pytest.mark.parametrize(
    ("options", "cause"), [({"bias": True}, "biases"), ({"activation": "activation.Tanh"}, "Tanh")]
)
def test_other_dense_modules_are_refused(tiny, tmp_path, options, cause):
    with_dense_modules(tiny("gemma-embedding"), tmp_path / "m", **options)
    with pytest.raises(UnsupportedError, match=cause):
        describe(open_checkpoint(tmp_path / "m"))


def test_dense_modules_are_downloaded():
    files = ["config.json", "model.safetensors", "2_Dense/config.json", "2_Dense/model.safetensors"]
    assert sorted(select("a/b", [*files, "onnx/model.safetensors"], None)) == sorted(files)
