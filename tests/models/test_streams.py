"""Ling 3, GLM-5.3-Flash and Qwen4-Exp: their MTP heads, their published files, and what no recipe covers."""

import copy
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer, MtpLayerHC
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextDecoderLayer

import plait
from plait.convert import convert
from plait.errors import FileError, UnsupportedError
from plait.formats import open_checkpoint
from plait.formats.gguf_writer import write_gguf
from plait.models import describe
from plait.models.rows import concatenated
from tests.adapter_files import save_peft
from tests.models.running import TOLERANCE, batch, embedded, every_row, reference, running, tokens
from tests.models.test_mtp import GUESSES, PROMPT, after_prompt
from tests.models.test_peer import peer
from tests.mtp import with_own_head
from tests.tiny import LAYERS, nmse, randomise

families = pytest.mark.parametrize("name", ["bailingmoe3", "glm5-next", "qwen4exp"])
_QWEN = {
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
}


class _OneStream(torch.nn.Module):
    """The block of GLM's head, which transformers lacks: a layer's parts without its hyper-connections."""

    def __init__(self, config, number):
        super().__init__()
        layer = Glm5NextTextDecoderLayer(config, number)
        for name, module in layer.named_children():
            if not name.endswith("_hc"):
                self.add_module(name, module)

    def forward(self, x, attention_mask, **_):
        x = x + self.self_attn(self.input_layernorm(x), attention_mask)[0]
        return x + self.mlp(self.post_attention_layernorm(x))


class Further:
    """A tiny model's folder with a random head, made like layer 1, under the names that its publisher uses."""

    def __init__(self, name, plain, folder):
        self.name, self.model, self.folder = name, plain.model, folder
        decoder, config = plain.model.get_decoder(), copy.deepcopy(plain.model.config.get_text_config())
        kind = _OneStream if name == "glm5-next" else type(decoder.layers[1])
        if name == "qwen4exp":
            mixer = decoder.hyper_connection_mixer
            self.head = MtpLayerHC(config, kind, type(mixer.hc_norm), type(mixer), 1)
        else:
            config.expert_swiglu_limit_list = config.share_expert_swiglu_limit_list = [0] * LAYERS
            self.head = MtpLayer(config, kind, type(decoder.norm), 1)
        randomise(self.head.eval(), 1)
        shutil.copytree(plain.folder, folder, dirs_exist_ok=True)
        tensors = {self._published(label): x for label, x in self.head.state_dict().items()}
        save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
        self.description = with_own_head(open_checkpoint(folder))

    def _published(self, label):
        module, rest = label.split(".", 1)
        if self.name == "qwen4exp":
            return f"mtp.{'layers.0' if module == 'mtp_block' else _QWEN.get(module, module)}.{rest}"
        last = "shared_head.norm" if self.name == "glm5-next" else "final_layernorm"
        return f"model.layers.{LAYERS}." + {"mtp_block": rest, "post_norm": f"{last}.{rest}"}.get(module, label)

    def drafts(self):
        decoder, wide, kept = self.model.get_decoder(), self.name == "qwen4exp", []
        # The state is the last norm's result or, with several streams, what their mixer is given.
        ends = (decoder.layers[-1], self.head.mtp_block) if wide else (decoder.norm, self.head.post_norm)
        first, second = (end.register_forward_hook(lambda _, __, state: kept.append(state)) for end in ends)
        rows, logits = torch.tensor(embedded(self.model, PROMPT + GUESSES))[None], []
        with first, second:
            decoder(torch.tensor([PROMPT]))
            for count in range(len(PROMPT), rows.shape[1]):
                states = torch.cat([kept[0], *(state[:, -1:] for state in kept[1:])], dim=1)
                positions, mask = torch.arange(1, count + 1)[None], torch.arange(count + 1)[None]
                if self.name == "bailingmoe3":
                    mask = torch.full((1, 1, count, count), -1e30).triu(1)
                rotary = getattr(decoder, "rotary_emb", None)
                angles = rotary and rotary(rows, positions.expand(3, 1, -1) if wide else positions)
                result = self.head(rows[:, 1 : count + 1], states, angles, mask, None, None)
                logits.append(self.model.lm_head(result[0, -1]).numpy())
        return logits


@pytest.fixture(scope="module")
def further(tiny, tmp_path_factory):
    return cache(lambda name: Further(name, tiny(name), tmp_path_factory.mktemp(name)))


@families
def test_drafts_match_transformers_and_survive_convert(further, tmp_path, name):
    model = further(name)
    found = after_prompt(model.description, micro_batch=13)
    assert max(map(nmse, found, model.drafts())) <= TOLERANCE
    converted = open_checkpoint(convert(model.folder, tmp_path / "model.gguf", "F32").files[0])
    assert nmse(after_prompt(with_own_head(converted)), found) <= 1e-7


@pytest.mark.peer
@families
def test_llama_cpp_runs_a_converted_model_that_has_a_head(further, tmp_path, name):
    with peer(convert(further(name).folder, tmp_path / "model.gguf", "F32").files[0]) as llama:
        assert nmse(llama.decode({0: PROMPT}, "all"), every_row(further(name).description, PROMPT)) <= TOLERANCE


@pytest.mark.parametrize("name", ["glm5-next", "qwen4exp"])
def test_a_quantized_file_drafts_past_the_budget_and_changes_no_output(further, tmp_path, name):
    path, replies = convert(further(name).folder, tmp_path / "model.gguf", "Q8_0").files[0], []
    for options in ({"speculate": "draft", "draft_min": 3}, {"speculate": False}):
        with plait.load(path, threads=1, context_size=256, kv_type="Q8_0", **options) as model:
            replies.append(model.generate(tokens(45), max_tokens=8, temperature=0, ignore_eos=True))
    assert replies[0].usage.drafted_tokens and replies[0].tokens == replies[1].tokens


def test_n_grams_start_again_after_an_end_token_even_across_steps(tiny):
    model, ids = tiny("qwen4exp"), [2, 9, 8, 2, 7, 6, 2, 2, 5, 4, 3]
    with running(model.description) as context:
        found = np.vstack([context.decode(batch({"tokens": piece})).logits for piece in np.split(ids, [1, 4, 5])])
    assert nmse(found, reference(model.model, input_ids=ids).logits[0]) <= TOLERANCE


def test_a_gate_with_no_bound_matches_transformers(tiny):
    model, ids = tiny("bailingmoe3", kda_safe_gate=False), tokens(20)
    assert nmse(every_row(model.description, ids), reference(model.model, input_ids=ids).logits[0]) <= TOLERANCE


def changed(source, **settings):
    """A GGUF file with other settings."""
    file = open_checkpoint(source)
    prefix = file.metadata["general.architecture"]
    return replace(file, metadata={**file.metadata, **{f"{prefix}.{key}": value for key, value in settings.items()}})


def test_the_value_width_that_llama_cpps_converter_gives_ling_changes_nothing(tiny):
    usual, theirs = (describe(changed(tiny("bailingmoe3").gguf, **{"attention.value_length": n})) for n in (96, 32))
    assert np.array_equal(every_row(theirs, PROMPT), every_row(usual, PROMPT))


def test_matrices_that_llama_cpps_converter_fuses_give_the_same_bits_and_take_adapters(tiny, tmp_path):
    base, results = tiny("qwen4exp"), []
    file = open_checkpoint(base.gguf)
    tensors = dict(file.tensors)
    for stem, *pair in [
        ("hc_attn", "down", "inject"),
        ("hc_ffn", "down", "inject"),
        ("attn", "qkv", "gate"),
        ("ssm", "beta", "alpha"),
    ]:
        fused = f"blk.0.{stem}_{'_'.join(pair)}.weight"
        tensors[fused] = concatenated(fused, [tensors.pop(f"blk.0.{stem}_{part}.weight") for part in pair])
    write_gguf(tmp_path / "fused.gguf", file.metadata, tensors)
    save_peft(base, tmp_path / "adapter", target_modules=r".*layers\.0\..*(in_proj_.*|weight_down|inject_weight)")
    for path in (base.gguf, tmp_path / "fused.gguf"):
        with plait.load(path, threads=1) as model:
            spans = (
                {"tokens": PROMPT},
                {"tokens": PROMPT, "seq": 1, "adapters": {model.load_adapter(tmp_path / "adapter"): 1}},
            )
            results.append(model.context(size=128).decode(batch(*spans)).logits)
    assert np.array_equal(*results) and nmse(*np.split(results[0], 2)) > TOLERANCE


@pytest.mark.peer
def test_llama_cpp_agrees_on_the_text_side_of_lings_vision_model(tiny, tmp_path):
    file, ids = changed(tiny("bailingmoe3").gguf, **{"rope.dimension_sections": [4, 6, 6, 0]}), tokens(30)
    write_gguf(tmp_path / "model.gguf", file.metadata, file.tensors)
    with peer(tmp_path / "model.gguf") as llama:
        assert nmse(llama.decode({0: ids}, "all"), every_row(describe(file), ids)) <= TOLERANCE


@pytest.mark.parametrize(
    ("name", "change", "error", "words"),
    [
        ("bailingmoe3", {"use_mla_nope": True}, UnsupportedError, "use_mla_nope"),
        ("glm5-next", {"linear_attn_config": {"num_heads": 2}}, UnsupportedError, "num_heads = 2"),
        ("glm5-next", {"indexer_types": ["full", "shared", "shared"]}, FileError, "first layer that has attention"),
        ("qwen4exp", {"ple_layer_ids": [1, 3]}, UnsupportedError, "ple_layer_ids"),
        ("qwen4exp", {"indexer_compress_ratio": 3}, UnsupportedError, "groups of 3 rows"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tiny, name, change, error, words):
    file = open_checkpoint(tiny(name).folder)
    config = copy.deepcopy(dict(file.metadata))
    config.get("text_config", config).update(change)
    with pytest.raises(error, match=words):
        describe(replace(file, metadata=config))
