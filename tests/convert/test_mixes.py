import ctypes
import os

import gguf
import pytest

from plait.convert import convert
from plait.convert.mixes import MIXES, Shape, mix_named
from plait.formats import open_checkpoint

DEEP = Shape(layers=32, value_layers=tuple(range(32)), grouping=4, tied=False)


@pytest.mark.parametrize("mix", MIXES, ids=lambda mix: mix.name)
def test_file_types_are_ggufs(mix):
    assert gguf.LlamaFileType(mix.number).name.split("_", 1)[1] == mix.name


@pytest.mark.parametrize(
    ("mix", "name", "width", "shape", "expected"),
    [
        ("Q4_K_M", "blk.3.ffn_down", 256, DEEP, "Q6_K"),
        ("Q4_K_M", "blk.4.ffn_down", 256, DEEP, "Q4_K"),
        ("Q4_K_M", "blk.6.attn_v", 256, DEEP, "Q6_K"),
        ("Q4_K_M", "blk.6.attn_v", 576, DEEP, "Q8_0"),
        ("Q4_K_M", "blk.6.attn_q", 576, DEEP, "Q5_0"),
        ("Q4_K_M", "blk.6.attn_q", 50, DEEP, "None"),
        ("Q3_K_M", "blk.7.attn_qkv", 256, DEEP._replace(value_layers=(3, 7, 11)), "Q5_K"),
        ("Q3_K_M", "blk.11.attn_qkv", 256, DEEP._replace(value_layers=(3, 7, 11)), "Q4_K"),
        ("Q2_K", "token_embd", 256, DEEP, "Q2_K"),
        ("Q2_K", "token_embd", 256, DEEP._replace(tied=True), "Q6_K"),
        ("Q2_K", "blk.9.attn_k", 256, DEEP._replace(experts=8), "Q8_0"),
        ("IQ4_XS", "blk.9.ffn_up", 96, DEEP, "IQ4_NL"),
    ],
)
def test_a_matrix_gets_its_type(mix, name, width, shape, expected):
    assert str(mix_named(mix).layout(f"{name}.weight", width, shape)) == expected


WIDE = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 32}
MODELS = {
    "grouped": ("llama", WIDE | {"num_key_value_heads": 2, "intermediate_size": 256, "num_hidden_layers": 17}),
    "uneven": ("llama", WIDE | {"num_key_value_heads": 8, "intermediate_size": 96, "tie_word_embeddings": True}),
    "experts": ("mixtral", WIDE | {"num_key_value_heads": 2, "intermediate_size": 256, "num_local_experts": 8}),
    "narrow": ("llama", {}),
}


@pytest.mark.peer
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("mix", [mix for mix in MIXES[3:] if mix.name != "Q2_K_S"], ids=lambda mix: mix.name)
def test_llama_cpp_chooses_the_same_types_and_loads_our_file(tiny, tmp_path, model, mix):
    import llama_cpp

    name, config = MODELS[model]
    source, ours, theirs = tiny(name, **config).gguf, tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    convert(source, ours, mix.name)
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = mix.number, 1
    assert not llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(theirs), ctypes.byref(params))
    found, expected = (
        {name: tensor.layout for name, tensor in open_checkpoint(path).tensors.items()} for path in (ours, theirs)
    )
    assert found == expected and ours.stat().st_size <= theirs.stat().st_size
    settings = llama_cpp.llama_model_default_params()
    settings.check_tensors = True
    loaded = llama_cpp.llama_model_load_from_file(os.fsencode(ours), settings)
    assert loaded
    llama_cpp.llama_model_free(loaded)
