"""Adapters read from their files, against peft and llama.cpp."""

import ctypes
import json
import os
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import gguf
import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import plait
from plait.errors import FileError, InputError, UnsupportedError
from plait.formats import open_checkpoint
from plait.models import describe
from plait.models.adapter_files.loading import load_adapter
from plait.models.hf.translate import translate
from plait.quant.layouts import FLOATS
from plait.quant.tensor import Tensor
from tests.adapter_files import lora_tensors, save_peft, write, write_control_vector, write_lora
from tests.models.running import TOLERANCE, batch, reference, running, tokens
from tests.models.test_peer import peer
from tests.tiny import DECODERS, LAYERS, VOCAB, WIDTH, nmse

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
DENSE = [f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def logits(model, ids, adapters):
    return model.context(size=256).decode(batch({"tokens": ids, "adapters": adapters})).logits


def read(path, description, layers=None):
    return load_adapter(path, description, {}, layers)


def products(adapter):
    return {name: pair.gain * pair.b @ pair.a for name, pair in adapter.changes.pairs.items()}


def assert_same(one, other):
    one, other = products(one), products(other)
    assert one.keys() == other.keys()
    assert all(nmse(one[name], other[name]) < 1e-10 for name in one)


def edit(folder, tensors=None, drop=(), **config):
    path = folder / CONFIG
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    kept = {name: values for name, values in load_file(folder / WEIGHTS).items() if name not in drop}
    save_file({name: np.ascontiguousarray(x) for name, x in (kept | (tensors or {})).items()}, folder / WEIGHTS)


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    save_peft(tiny("llama"), folder := tmp_path_factory.mktemp("peft"), target_modules=DENSE)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "my adapter")


@pytest.fixture
def llama(tiny):
    return tiny("llama").description


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", {"target_modules": [*DENSE, "embed_tokens", "lm_head"]}),
        (
            "llama",
            {
                "use_rslora": True,
                "rank_pattern": {"k_proj": 2, "layers.1.mlp.up_proj": 7},
                "alpha_pattern": {r"layers\.[01]\..*v_proj": 1, "v_proj": 9, "^model.layers.0.mlp.down_proj": 5},
            },
        ),
        ("phi", {}),
        ("gemma3n", {"target_modules": ["altup_projections.1", "altup_unembed_projections.0"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "wte", "wpe", "lm_head"]}),
        ("mixtral", EXPERTS | {"alpha_pattern": {"down_proj": 7}}),
    ],
)
def test_logits_match_peft(tiny, tmp_path, name, config):
    base, ids = tiny(name), tokens(24)
    expected = reference(save_peft(base, tmp_path, **config), input_ids=ids).logits[0]
    assert nmse(reference(base.model, input_ids=ids).logits[0], expected) > 50 * TOLERANCE
    for source in (base.folder, base.gguf):
        with plait.load(source, threads=1) as model:
            assert nmse(logits(model, ids, {model.load_adapter(tmp_path): 1}), expected) <= TOLERANCE


def test_a_file_remembers_that_its_checkpoint_rotated_halves(tiny, tmp_path):
    # Every expert is chosen, as a near tie in a router would hide the comparison.
    base, ids = tiny("deepseek-v3", rope_interleave=False, num_experts_per_tok=8, topk_group=4), tokens(24)
    adapted = save_peft(base, tmp_path, target_modules=["q_b_proj", "kv_a_proj_with_mqa"])
    expected = reference(adapted, input_ids=ids).logits[0]
    for source in (base.folder, base.gguf):
        with plait.load(source, threads=1) as model:
            assert nmse(logits(model, ids, {model.load_adapter(tmp_path): 1}), expected) <= TOLERANCE


# The stand-ins for the other two do not have their publishers' modules.
@pytest.mark.parametrize(
    "name", [*sorted(DECODERS.keys() - {"cogvlm", "graniteswitch"}), "bert", "modern-bert", "nomic-bert"]
)
def test_every_family_gets_the_change_that_peft_merges(tiny, tmp_path, name):
    base = tiny(name)
    parameters = base.model.named_parameters()
    stacks = {label.split(".")[-1] for label, weight in parameters if ".experts." in label and weight.ndim == 3}
    # All of the text layers' products, but for a Mamba layer's last, which peft refuses.
    wanted = re.compile(r"(?!.*(vis|vpm|merger|mixer\.out_proj)).*\.\d+\.")
    modules = base.model.named_modules()
    text = [label for label, x in modules if type(x).__name__ in ("Linear", "Conv1D") and wanted.match(label)]
    config = {"target_modules": text, "target_parameters": [f"experts.{stack}" for stack in stacks] or None}
    merged = save_peft(base, tmp_path / "adapter", **config).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    before, after = base.description.tensors, describe(open_checkpoint(tmp_path / "merged")).tensors
    changes = {
        label: after[label].floats() - tensor.floats() for label, tensor in before.items() if tensor.layout in FLOATS
    }
    found = products(load_adapter(tmp_path / "adapter", base.description, open_checkpoint(base.folder).metadata, None))
    if name == "nomic-bert":  # whose fused matrix peft sees as three
        for label in [label for label in changes if "attn_qkv.weight" in label]:
            parts = np.split(changes.pop(label), 3)
            changes |= {f"{label}[{i * WIDTH}:{(i + 1) * WIDTH}]": part for i, part in enumerate(parts)}
    assert found.keys() == {label for label, change in changes.items() if change.any()}
    assert all(nmse(product, changes[label]) < 1e-8 for label, product in found.items())


def test_experts_may_be_adapted_one_by_one(tiny, tmp_path):
    description, rng = tiny("mixtral").description, np.random.default_rng(0)
    count, outputs, inputs = description.tensors["blk.0.ffn_up_exps.weight"].shape
    (tmp_path / CONFIG).write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 6}))
    expected, tensors = np.zeros((count, outputs, inputs)), {}
    for expert, rank in ((0, 2), (count - 1, 3)):
        a, b = rng.standard_normal((rank, inputs), np.float32), rng.standard_normal((outputs, rank), np.float32)
        module = f"base_model.model.model.layers.0.block_sparse_moe.experts.{expert}.w3"
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        expected[expert] = 6 / rank * b @ a
    save_file(tensors, tmp_path / WEIGHTS)
    assert nmse(products(read(tmp_path, description))["blk.0.ffn_up_exps.weight"], expected) < 1e-10
    edit(tmp_path, {name.replace("experts.0.", f"experts.{count}."): values for name, values in tensors.items()})
    with pytest.raises(FileError, match=f"expert {count} of blk.0.ffn_up_exps"):
        read(tmp_path, description)


def test_older_files_have_a_stacks_inputs_and_outputs_swapped(tiny, tmp_path):
    base = tiny("mixtral")
    save_peft(base, tmp_path, **EXPERTS)
    expected, stored, swapped = read(tmp_path, base.description), load_file(tmp_path / WEIGHTS), {}
    for name in (name for name in stored if "experts" in name and "lora_A" in name):
        a, b = stored[name], stored[other := name.replace("lora_A", "lora_B")]
        swapped[name] = b.reshape(len(b), 4, -1).transpose(2, 1, 0).reshape(len(a), -1)
        swapped[other] = a.reshape(-1, 4, a.shape[1]).transpose(2, 1, 0).reshape(-1, len(a))
    edit(tmp_path, swapped)
    assert_same(read(tmp_path, base.description), expected)


def test_peft_fits_a_gguf_that_groups_its_matrices_otherwise(tiny, tmp_path):
    """llama.cpp's converter parts Qwen3-Next's input matrix, and may join the experts' gate and up."""
    base, ids = tiny("qwen3next"), tokens(24)
    peft = save_peft(base, tmp_path, **EXPERTS | {"target_modules": ["in_proj_qkvz"]})
    files, config = translate(open_checkpoint(base.folder)), base.model.config
    tensors, heads = {name: tensor.floats() for name, tensor in files.tensors.items()}, config.linear_num_key_heads
    keys, values = config.linear_key_head_dim, config.linear_value_head_dim * config.linear_num_value_heads // heads
    for name in list(tensors):
        if "ssm_in" in name:
            parts = np.split(tensors.pop(name).reshape(heads, -1, WIDTH), np.cumsum([keys, keys, values]), axis=1)
            *mixed, tensors[name.replace("ssm_in", "attn_gate")] = (part.reshape(-1, WIDTH) for part in parts)
            tensors[name.replace("ssm_in", "attn_qkv")] = np.concatenate(mixed)
        elif "ffn_gate_exps" in name:
            both = tensors.pop(name), tensors.pop(name.replace("gate", "up"))
            tensors[name.replace("gate", "gate_up")] = np.concatenate(both, axis=1)
    description = describe(replace(files, tensors={name: Tensor.of(name, x) for name, x in tensors.items()}))
    with running(description) as context:
        found = context.decode(batch({"tokens": ids, "adapters": {read(tmp_path, description): 1}})).logits
    assert nmse(found, reference(peft, input_ids=ids).logits[0]) <= TOLERANCE


def test_a_vision_encoders_pairs_must_be_zero(folder, llama):
    expected, module = read(folder, llama), "base_model.model.model.vision_model.encoder.layers.0.self_attn.q_proj"
    ones = np.ones((4, 4), np.float32)
    edit(folder, {f"{module}.lora_A.weight": ones, f"{module}.lora_B.weight": 0 * ones})
    assert_same(read(folder, llama), expected)
    edit(folder, {f"{module}.lora_B.weight": ones})
    with pytest.raises(UnsupportedError, match=r"vision_model.*no part"):
        read(folder, llama)


def test_a_config_as_an_editor_saves_it(folder, llama):
    expected, path = read(folder, llama), folder / CONFIG
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    for source in (folder, path, folder / WEIGHTS):
        adapter = read(source, llama)
        assert (adapter.name, adapter.digest) == ("my adapter", expected.digest)


ROW = np.ones(WIDTH, np.float32)
TABLE = "base_model.model.model.embed_tokens.base_layer.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"a_later_feature": 1}, "a_later_feature"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "too complex"),
        ({"alpha_pattern": {"[": 1}}, "regular expressions"),
        ({"alora_invocation_tokens": [VOCAB]}, "alora_invocation_tokens"),
        ({"auto_mapping": {"parent_library": "transformers.models.qwen2.modeling_qwen2"}}, "for a qwen2 model"),
        ({"drop": [f"{Q}.lora_B.weight"]}, "q_proj has lora_A but no lora_B"),
        ({"tensors": {f"{Q}.lora_A.weight": np.ones((3, WIDTH), np.float32)}}, "do not multiply"),
        ({"tensors": {f"{Q}.lora_A.weight": np.ones((4, WIDTH + 1), np.float32)}}, "blk.0.attn_q"),
        ({"tensors": {f"{Q}.lora_B.weight": np.ones((5, 4), np.float32)}}, "blk.0.attn_q"),
        ({"tensors": {f"{Q}.lora_A.weight": np.full((4, WIDTH), np.nan, np.float32)}}, "blk.0.attn_q"),
        ({"tensors": {f"{Q}.lora_A.weight": np.ones((4, WIDTH), np.int8)}}, "stored as I8"),
        ({"tensors": {f"{Q}.lora_A.weight": ROW}}, "not matrices"),
        ({"tensors": {f"{Q}.lora_magnitude_vector": ROW}}, "lora_magnitude_vector"),
        ({"tensors": {"base_model.model.model.norm.weight": ROW}}, "norm.weight"),
        ({"tensors": {TABLE: np.ones((VOCAB, WIDTH), np.float32)}}, "differs from the model's"),
        ({"tensors": {TABLE: np.ones((VOCAB + 2, WIDTH), np.float32)}}, f"is [{VOCAB + 2}"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(folder, llama, change, cause):
    edit(folder, **change)
    with pytest.raises((FileError, UnsupportedError)) as caught:
        read(folder, llama)
    assert cause in str(caught.value) and str(folder) in str(caught.value) and "\n" not in str(caught.value)


def test_what_is_no_adapter_is_refused(tiny, folder, llama, tmp_path):
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    for source, cause in (
        (folder, "pickled"),
        (folder / "adapter_model.bin", "pickled"),
        (tiny("llama").folder, "is no adapter"),
        (tiny("llama").gguf, "neither a LoRA nor a control vector"),
        (tmp_path / "absent.gguf", "does not exist"),
        (write_lora(tmp_path / "empty.gguf", {}), "no weights"),
        (None, "an adapter is a path"),
    ):
        with pytest.raises(plait.PlaitError, match=cause):
            read(source, llama)


def test_a_hub_name_fetches_only_the_adapter(saved, llama, tmp_path, monkeypatch):
    listed = [f"{place}{name}" for place in ("", "task/two/") for name in (CONFIG, WEIGHTS, "training_args.bin")]
    fetched = []

    def download(repo, allow_patterns, cache_dir):
        snapshot = cache_dir / "models--org--repo" / "snapshots" / "abc"
        for name in allow_patterns:
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(saved / name.split("/")[-1], snapshot / name)
        fetched.extend(allow_patterns)
        return snapshot

    info = SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename=name) for name in listed])
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "model_info", lambda repo, timeout: info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for name in ("org/repo", "org/repo:task/two") * 2:
        adapter = read(name, llama)
        assert (adapter.name, adapter.digest) == (name, read(saved, llama).digest)
    assert fetched == [name for name in listed if not name.endswith(".bin")]


@pytest.mark.parametrize(("alpha", "gain"), [(6.0, 1.5), (0.0, 1.0)])
def test_a_gguf_loras_gain_is_alpha_over_rank(llama, tmp_path, alpha, gain):
    tensors = lora_tensors(llama, only=["blk.0.attn_q.", "token_embd"])
    found = products(read(write_lora(tmp_path / "a.gguf", tensors, alpha=alpha), llama))
    a, b, table_a, table_b = (tensors[f"{n}.weight.lora_{h}"] for n in ("blk.0.attn_q", "token_embd") for h in "ab")
    assert nmse(found["blk.0.attn_q.weight"], gain * b @ a) < 1e-10
    assert nmse(found["token_embd.weight"], gain * table_a @ table_b.T) < 1e-10


def test_a_gguf_lora_may_be_quantized(llama, tmp_path):
    tensors, kind = lora_tensors(llama, rank=32, only=["blk.0.attn_q."]), gguf.GGMLQuantizationType.Q8_0
    exact = read(write_lora(tmp_path / "exact.gguf", tensors), llama)
    rounded = {name: gguf.quantize(values, kind) for name, values in tensors.items()}
    found = read(write_lora(tmp_path / "rounded.gguf", rounded), llama)
    assert 0 < nmse(*products(found).values(), *products(exact).values()) < 1e-3


def test_fused_and_separate_matrices_take_each_others_pairs(tiny, llama, tmp_path):
    with plait.load(tiny("phi").folder, threads=1) as model:
        fused = lora_tensors(model.description, only=["blk.0.attn_qkv"])
        a, b = fused.values()
        queries = model.description.tensors["blk.0.attn_output.weight"].width
        parts = zip("qkv", np.split(b, [queries, (len(b) + queries) // 2]), strict=True)
        apart = {f"blk.0.attn_{p}.weight.lora_{h}": x for p, part in parts for h, x in (("a", a), ("b", part))}
        one, other = (model.load_adapter(write_lora(tmp_path / f"{len(t)}", t, "phi3")) for t in (fused, apart))
        assert np.array_equal(logits(model, tokens(9), {one: 1}), logits(model, tokens(9), {other: 1}))
    apart = lora_tensors(llama, only=["blk.0.attn_q.", "blk.0.attn_k.", "blk.0.attn_v."])
    apart |= {name: apart["blk.0.attn_q.weight.lora_a"] for name in apart if name.endswith("a")}
    b = np.concatenate([apart[f"blk.0.attn_{part}.weight.lora_b"] for part in "qkv"])
    fused = {"blk.0.attn_qkv.weight.lora_a": apart["blk.0.attn_q.weight.lora_a"], "blk.0.attn_qkv.weight.lora_b": b}
    assert_same(*(read(write_lora(tmp_path / f"llama{len(t)}", t), llama) for t in (fused, apart)))


def test_a_bad_gguf_adapter_is_one_clear_error(llama, tmp_path):
    good, path = lora_tensors(llama), tmp_path / "bad.gguf"
    a, b = "blk.0.attn_q.weight.lora_a", "blk.0.attn_q.weight.lora_b"
    for make, cause in (
        (lambda: write_lora(path, good, "qwen2"), "for a 'qwen2' model, and this one is llama"),
        (lambda: write_lora(path, {a: good[a]}), "has lora_a but no lora_b"),
        (lambda: write_lora(path, good | {a: good[a].T.copy()}), "blk.0.attn_q"),
        (lambda: write_lora(path, {name.replace("blk.0", "blk.99"): good[name] for name in (a, b)}), "blk.99"),
        (lambda: write_lora(path, good | {"output_norm.weight": ROW}), "output_norm.weight"),
        (lambda: write(path, "llama", {"general.type": "adapter", "adapter.type": "ia3"}, good), "ia3"),
        (lambda: write_control_vector(path, {1: ROW[1:]}), "direction.1"),
        (lambda: write_control_vector(path, {LAYERS: ROW}), f"{LAYERS}"),
        (lambda: write_control_vector(path, {1: ROW, "x": ROW}), "direction.x"),
        (lambda: write_control_vector(path, {1: ROW}, "gemma2"), "for a gemma2 model"),
    ):
        with pytest.raises((FileError, UnsupportedError), match=cause):
            read(make(), llama)


def test_a_control_vector_sums_a_layers_directions_and_may_be_narrowed(saved, llama, tmp_path):
    path = write_control_vector(tmp_path / "v.gguf", {0: ROW, 1: 2 * ROW, "1.more": 3 * ROW}, "mistral")
    assert {layer: row[0] for layer, row in read(path, llama).changes.directions.items()} == {0: 1, 1: 5}
    assert list(read(path, llama, range(1, 10**12)).changes.directions) == [1]
    for source, layers, cause in ((path, [7], "no direction"), (path, 1, "a range"), (saved, [1], "is a LoRA")):
        with pytest.raises(InputError, match=cause):
            read(source, llama, layers)


@pytest.mark.peer
@pytest.mark.parametrize("name", ["llama", "phi", "mixtral"])
def test_llama_cpp_agrees_on_two_loras_and_a_control_vector(tiny, tmp_path, name):
    import llama_cpp

    base, ids, scales = tiny(name), tokens(24), (0.5, -0.25)
    only = ("attn_", "ffn_up", "ffn_down", "ffn_gate.", "ffn_gate_exps", "token_embd") if name != "phi" else ("blk.",)
    architecture = base.description.architecture
    paths = [
        write_lora(
            tmp_path / f"{seed}.gguf", lora_tensors(base.description, seed, only=(*only, "output.w")), architecture
        )
        for seed in (0, 1)
    ]
    directions = np.random.default_rng(0).standard_normal((LAYERS - 1, WIDTH), np.float32)
    vector = write_control_vector(tmp_path / "vector.gguf", dict(enumerate(directions, 1)), architecture)
    with peer(base.gguf) as llama, plait.load(base.gguf, threads=1) as model:
        theirs = [llama_cpp.llama_adapter_lora_init(llama.model, os.fsencode(path)) for path in paths]
        pointers = (llama_cpp.llama_adapter_lora_p_ctypes * 2)(*theirs)
        assert not llama_cpp.llama_set_adapters_lora(llama.context, pointers, 2, (ctypes.c_float * 2)(*scales))
        data = (ctypes.c_float * directions.size)(*(0.75 * directions).ravel())
        assert not llama_cpp.llama_set_adapter_cvec(llama.context, data, len(data), WIDTH, 1, LAYERS)
        ours = dict(zip(map(model.load_adapter, [*paths, vector]), [*scales, 0.75], strict=True))
        assert nmse(logits(model, ids, ours), llama.decode({0: ids}, "all")) <= TOLERANCE
