"""Recurrent families: the other layouts that their files come in, what is refused, and their state."""

import math
import re

import numpy as np
import pytest

import plait
from plait.errors import FileError, UnsupportedError
from plait.formats import open_checkpoint
from plait.quant.tensor import Tensor
from tests.models.running import batch, every_row, running, tokens
from tests.models.test_loading import VECTOR, changed

IDS = tokens(40)
kinds = pytest.mark.parametrize("name", ["qwen35moe", "nemotron-h-moe"])


def same_logits(one, other):
    return np.array_equal(every_row(one, IDS), every_row(other, IDS))


def test_nemotrons_config_as_it_was_published(tiny):
    model = tiny("nemotron-h")
    older = {"hybrid_override_pattern": "M-*", "attention_head_dim": 32, "time_step_limit": [0.0, math.inf]}
    older |= {"layers_block_type": None, "head_dim": None, "num_hidden_layers": 3}
    assert same_logits(changed(model.folder, older), model.description)


def test_layers_may_be_given_by_an_interval(tiny):
    model = tiny("qwen3next")
    assert same_logits(changed(model.folder, {"layer_types": None, "full_attention_interval": 2}), model.description)
    older = {"qwen3next.attention.recurrent_layers": None, "qwen3next.full_attention_interval": 2}
    assert same_logits(changed(model.gguf, older), changed(model.gguf))


def test_experts_may_be_stored_as_stacks(tiny):
    model = tiny("qwen35moe")
    apart = dict.fromkeys(name for name in open_checkpoint(model.folder).tensors if ".experts." in name)
    stacks = {name: Tensor.of(name, x.numpy()) for name, x in model.model.state_dict().items() if ".experts." in name}
    assert same_logits(changed(model.folder, {}, apart | stacks), model.description)


@kinds
def test_drafting_layers_are_skipped(tiny, name):
    model = tiny(name)
    folder = changed(model.folder, {"num_nextn_predict_layers": 1}, {"mtp.layers.0.enorm.weight": VECTOR})
    assert same_logits(folder, model.description)
    prefix, metadata = model.description.architecture, model.description.metadata
    longer = {key: [*x, max(x)] for key, x in metadata.items() if isinstance(x, list) and len(x) == 3}
    longer |= {f"{prefix}.block_count": 4, f"{prefix}.nextn_predict_layers": 1}
    assert same_logits(changed(model.gguf, longer, {"blk.3.nextn.enorm.weight": VECTOR}), changed(model.gguf))


def test_qwen35_files_with_fused_projections(tiny):
    path, tensors = tiny("qwen35").gguf, {}
    stored = open_checkpoint(path).tensors
    for fused, parts in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        names = [f"blk.0.{part}.weight" for part in parts]
        tensors |= dict.fromkeys(names)
        tensors[f"blk.0.{fused}.weight"] = Tensor.of(fused, np.vstack([stored[name].floats() for name in names]))
    assert same_logits(changed(path, {}, tensors), changed(path))


def test_qwen3next_files_with_parted_projections(tiny):
    path = tiny("qwen3next").gguf
    by_key_head = open_checkpoint(path).tensors["blk.0.ssm_in.weight"].floats().reshape(2, 256, -1)
    *mixed, gate = (part.reshape(-1, part.shape[2]) for part in np.split(by_key_head, [32, 64, 160], axis=1))
    parted = {"attn_qkv": Tensor.of("qkv", np.vstack(mixed)), "attn_gate": Tensor.of("gate", gate), "ssm_in": None}
    tensors = {f"blk.0.{name}.weight": tensor for name, tensor in parted.items()}
    assert same_logits(changed(path, {}, tensors), changed(path))


@pytest.mark.parametrize(
    ("name", "config", "error", "cause"),
    [
        ("nemotron-h", {"time_step_limit": [0.001, 0.1]}, UnsupportedError, "time_step_limit"),
        ("nemotron-h", {"mlp_hidden_act": "silu"}, UnsupportedError, "mlp_hidden_act"),
        ("nemotron-h", {"layers_block_type": ["mamba", "rwkv", "attention"]}, FileError, "layers_block_type"),
        ("nemotron-h", {"n_groups": 3}, FileError, "ssm.group_count"),
        ("nemotron-h", {"conv_kernel": 3}, FileError, "blk.0.ssm_conv1d.weight"),
        ("qwen3next", {"mlp_only_layers": [0]}, UnsupportedError, "mlp_only_layers"),
        ("qwen35-text", {"attn_output_gate": False}, UnsupportedError, "attn_output_gate"),
        ("qwen35-text", {"layer_types": ["sliding_attention"] * 3}, FileError, "layer_types"),
        ("qwen35-text", {"linear_num_value_heads": 6_000_000}, FileError, "blk.0.attn_qkv.weight"),
    ],
)
def test_configs_are_refused_by_name(tiny, name, config, error, cause):
    with pytest.raises(error, match=re.escape(cause)):
        changed(tiny(name).folder, config)


@kinds
def test_any_number_of_drafted_rows_can_be_dropped(tiny, name):
    description, drafted = tiny(name).description, 6
    expected = every_row(description, IDS)
    with running(description) as context:
        for kept in range(30, 30 + drafted + 1):
            context.decode(batch({"tokens": IDS[:30]}))
            context.decode(batch({"tokens": IDS[30:kept] + tokens(30 + drafted - kept, 1), "snapshots": "all"}))
            context.remove(0, start=kept)
            assert np.array_equal(context.decode(batch({"tokens": IDS[kept:]})).logits, expected[kept:])
            context.remove(0)


@kinds
def test_a_second_turn_goes_on_from_a_saved_state(tiny, name, tmp_path):
    description = tiny(name).description
    with running(description) as context:
        context.decode(batch({"tokens": IDS[:35]}))
        context.save(tmp_path / "saved", seq=0)
    with running(description) as context:
        context.decode(batch({"tokens": tokens(9, 1)}))
        context.load(tmp_path / "saved", seq=1)
        found = context.decode(batch({"tokens": IDS[35:], "seq": 1})).logits
    assert np.array_equal(found, every_row(description, IDS)[35:])


@kinds
def test_requests_at_once_keep_their_states_apart(tiny, name):
    # Each has a secret between a shared start and end, and there are more of them than sequences.
    prompts = [IDS + tokens(3 + seed, seed) + IDS[:20] for seed in range(1, 6)]
    options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 2}

    def answers(prompts):
        with plait.load(tiny(name).folder, context_size=1024, max_sequences=3) as model:
            return [reply.choices for reply in model.generate_many(prompts, **options)]

    together = answers(prompts)
    assert together == [answers([prompt])[0] for prompt in prompts]
    assert all(other != together[0] for other in together[1:])
