"""What the conformance suite cannot show of DeepSeek V4: long groups, the publisher's files, and its MTP head."""

import copy
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import plait
from plait.convert import convert
from plait.errors import FileError, UnsupportedError
from plait.formats import open_checkpoint
from plait.models import describe
from plait.models.mtp import mtp_from
from plait.models.rows import unpacked
from plait.quant.tensor import Tensor
from tests.models.running import TOLERANCE, batch, embedded, every_row, reference, running, tokens
from tests.models.test_mtp import GUESSES, PROMPT, after_prompt
from tests.mtp import with_own_head
from tests.recipes.deepseek4 import SETTINGS
from tests.tiny import LAYERS, WIDTH, nmse, randomise

NAME = "deepseek-v4"
# Two groups of 128, and part of a third.
LONG = tokens(270)


def changed(checkpoint, **tensors):
    return replace(checkpoint, tensors={k: x for k, x in (checkpoint.tensors | tensors).items() if x is not None})


def test_long_groups_match_transformers(tiny):
    # All short groups are chosen. Among so many rows, rounded keys would swap some that are nearly tied.
    model = copy.deepcopy(tiny(NAME).model)
    model.model.layers[1].self_attn.compressor.indexer.index_topk = 70
    description = describe(open_checkpoint(tiny(NAME).folder), overrides={"attention.indexer.top_k": 70})
    found, expected = every_row(description, LONG), reference(model, input_ids=LONG).logits[0]
    for rows in (slice(127), slice(127, 255), slice(255, None)):
        assert nmse(found[rows], expected[rows]) <= TOLERANCE


def test_a_long_group_keeps_its_bits_through_a_rollback_and_a_copy(tiny):
    model, found = tiny(NAME), every_row(tiny(NAME).description, LONG)
    with running(model.description, micro_batch=50) as context:
        context.decode(batch({"tokens": LONG[:125]}))
        # The rows that are dropped complete a group, in a page that another sequence shares.
        context.copy(0, 1)
        context.decode(batch({"tokens": LONG[125:127] + tokens(4, 9), "snapshots": "all"}))
        context.remove(0, start=127)
        later = context.decode(batch({"tokens": LONG[127:]}, {"tokens": LONG[125:], "seq": 1})).logits
    assert np.array_equal(later, np.vstack([found[127:], found[125:]]))


@pytest.mark.peer
def test_llama_cpp_agrees_on_long_groups(tiny):
    from benchmarks.peer import Peer

    llama, found = Peer(tiny(NAME).gguf, threads=1, size=512), every_row(tiny(NAME).description, LONG)
    errors = [nmse(*pair) for pair in zip(llama.decode({0: LONG}, "all")[127:], found[127:], strict=True)]
    llama.close()
    assert np.quantile(errors, 0.8) <= TOLERANCE


def test_without_a_media_bias_embedding_rows_go_by_the_usual_scores(tiny):
    file, rows = open_checkpoint(tiny(NAME).gguf), {"embeddings": embedded(tiny(NAME).model, tokens(9))}
    names = [f"blk.{layer}.exp_probs_b_vl.bias" for layer in range(LAYERS)]
    # The layers that go by the token have no usual bias.
    usual = {name: file.tensors.get(name.replace("_vl", ""), Tensor.of(name, np.zeros(8))) for name in names}
    found = []
    for biases in (dict.fromkeys(names), usual, {}):
        with running(describe(changed(file, **biases))) as context:
            found.append(context.decode(batch(rows)).logits)
    assert np.array_equal(found[0], found[1]) and nmse(found[0], found[2]) > TOLERANCE


@pytest.mark.parametrize("expert", [-1, 8, 2**32])
def test_a_table_that_names_no_expert_is_refused(tiny, tmp_path, expert):
    shutil.copy(tiny(NAME).folder / "config.json", tmp_path)
    tensors = load_file(tiny(NAME).folder / "model.safetensors")
    next(table for name, table in tensors.items() if name.endswith("tid2eid"))[5, 1] = expert
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(FileError, match=r"tid2eid.* names an expert that does not exist"):
        describe(open_checkpoint(tmp_path))


@pytest.mark.parametrize(
    "setting",
    [{"compress_rate_csa": 8}, {"norm_topk_prob": False}, {"rope_scaling": {"type": "yarn", "attention_factor": 2}}],
)
def test_settings_that_would_be_ignored_are_refused(tiny, setting):
    folder = open_checkpoint(tiny(NAME).folder)
    with pytest.raises(UnsupportedError, match=next(iter(setting))):
        describe(replace(folder, metadata=folder.metadata | setting))


class Head(torch.nn.Module):
    """The publisher's MTP block, which transformers lacks, from transformers' modules."""

    def __init__(self, trunk):
        super().__init__()
        self.block, self.hc_head = copy.deepcopy([trunk.layers[-1], trunk.hc_head])
        self.block.self_attn = copy.deepcopy(trunk.layers[0].self_attn)
        self.enorm, self.hnorm, self.norm = (copy.deepcopy(trunk.norm) for _ in range(3))
        self.e_proj, self.h_proj = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        randomise(self, 1)

    def drafts(self, model, ids, known):
        trunk, ids, seen, logits = model.model, torch.tensor([ids]), [], []
        with trunk.layers[-1].register_forward_hook(lambda _, __, streams: seen.append(streams)):
            trunk(ids[:, :known])
        for end in range(known + 1, ids.shape[1] + 1):
            rows, positions = trunk.embed_tokens(ids[:, 1:end]), torch.arange(1, end)[None]
            x = self.e_proj(self.enorm(rows))[:, :, None] + self.h_proj(self.hnorm(torch.cat(seen, dim=1)))
            behind = positions.T - positions
            hidden = (behind < 0) | (behind >= model.config.sliding_window)
            masks = {"sliding_attention": torch.where(hidden, -1e30, 0.0)[None, None]}
            turns = {"main": trunk.rotary_emb(rows, positions, "main")}
            seen.append(self.block(x, ids[:, 1:end], masks, positions, position_embeddings=turns)[:, -1:])
            logits.append(model.lm_head(self.norm(self.hc_head(seen[-1])))[0, 0].numpy())
        return logits


# transformers' names for modules -> the publisher's, in the order in which they apply.
_PUBLISHED = {
    r"^model\.|block\.": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    r"hc_head\.hc": "hc_head",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attn",
    "mlp": "ffn",
    "sinks": "attn_sink",
    r"compressor\.indexer\.(scorer\.)?(?=weights|q_b)": "indexer.",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    r"\.(q_a|q_b|o_a|o_b|kv)_proj": r".w\1",
    "position_bias": "ape",
    "q_a_norm": "q_norm",
    "e_score_correction_bias": "bias",
    r"gate_proj\.": "w1.",
    r"down_proj\.": "w2.",
    r"up_proj\.": "w3.",
}


def published_tensors(module, prefix=""):
    tensors = {}
    for name, values in module.state_dict().items():
        for theirs, publishers in _PUBLISHED.items():
            name = re.sub(theirs, publishers, name)
        if ".experts." not in name:
            tensors[prefix + name] = values
            continue
        parts = (
            {"w2": values} if name.endswith("down_proj") else dict(zip(("w1", "w3"), values.chunk(2, 1), strict=True))
        )
        stem = prefix + name.rpartition(".")[0]
        tensors |= {
            f"{stem}.{i}.{part}.weight": x.clone() for part, stack in parts.items() for i, x in enumerate(stack)
        }
    return tensors


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    """The recipe with a head, as DeepSeek publishes it and as `convert` writes it, and the head."""
    model, folder = tiny(NAME).model, tmp_path_factory.mktemp("published")
    head = Head(model.model)
    shutil.copytree(tiny(NAME).folder, folder, dirs_exist_ok=True)
    save_file(published_tensors(model) | published_tensors(head, "mtp.0."), folder / "model.safetensors")
    config = {"model_type": "deepseek_v4", "compress_ratios": [*SETTINGS["compress_ratios"], 0]}
    (folder / "config.json").write_text(json.dumps(SETTINGS | config))
    return folder, convert(folder, folder.with_suffix(".gguf"), "F32").files[0], head


def test_the_publishers_names_and_settings_give_the_same_model(tiny, whole):
    assert np.array_equal(*(every_row(describe(open_checkpoint(x)), PROMPT) for x in (whole[0], tiny(NAME).folder)))


def save_packed(source, folder):
    """Random FP4 experts and FP8 attention, stored as DeepSeek does. Returns the tensors that they stand for."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    plain, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    packed, sizes = dict(plain), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in plain if re.search(r"\.experts\.|attn\.w|_proj", name) and "weights_" not in name]:
        rows, width = plain[name].shape
        if ".experts." in name:
            codes, block = torch.randint(16, (rows, width), generator=generator), (1, 32)
            values = torch.cat([sizes, -sizes])[codes]
            packed[name] = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.int8)
        else:
            packed[name], block = (32 * plain[name]).to(torch.float8_e4m3fn), (128, 128)
            values = packed[name].float()
        scales = 2.0 ** torch.randint(-6, -4, (-(-rows // block[0]), -(-width // block[1])), generator=generator)
        packed[name.replace("weight", "scale")] = scales.to(torch.float8_e8m0fnu)
        plain[name] = values * torch.kron(scales, torch.ones(block))[:rows, :width]
    save_file(packed, folder / "model.safetensors")
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    config = json.loads((folder / "config.json").read_text()) | {"expert_dtype": "fp4", "quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config))
    return plain


def test_fp4_experts_stay_packed_and_no_weight_changes(whole, tmp_path):
    plain = {
        name: Tensor.of(name, x.numpy()) for name, x in save_packed(whole[0], tmp_path).items() if "tid2" not in name
    }
    found, expected = describe(open_checkpoint(tmp_path)), describe(changed(open_checkpoint(whole[0]), **plain))
    for name, tensor in (found.tensors | found.skipped).items():
        assert (tensor.layout.name == "MXFP4") == ("_exps" in name)
        if "tid2" not in name:
            assert np.array_equal(unpacked(tensor).floats(), expected.checkpoint.tensors[name].floats())


def test_first_and_fed_back_drafts_match_the_reference_from_any_file(tiny, whole):
    folder, gguf, head = whole
    found = after_prompt(with_own_head(open_checkpoint(folder)), micro_batch=13)
    for ours, theirs in zip(found, head.drafts(tiny(NAME).model, PROMPT + GUESSES, len(PROMPT)), strict=True):
        assert nmse(ours, theirs) <= TOLERANCE
    file = open_checkpoint(gguf)
    assert nmse(after_prompt(with_own_head(file)), found) <= 1e-7

    # llama.cpp's converter writes a head alone, with its last hyper-connection under the trunk's names.
    tensors = {name: x for name, x in file.tensors.items() if name.startswith(f"blk.{LAYERS}.")}
    for name, values in head.hc_head.state_dict().items():
        tensors[f"output_{name}.weight"] = Tensor.of(name, values.numpy())
    alone = replace(file, tensors=tensors, metadata={k: x for k, x in file.metadata.items() if ".nextn." not in k})
    target = tiny(NAME).description
    assert nmse(after_prompt(target.with_head(mtp_from(alone, target))), found) <= 1e-7


def test_drafting_changes_no_output(whole):
    replies = []
    for options in ({"speculate": False}, {"speculate": "draft", "draft_min": 3}):
        with plait.load(whole[1], threads=1, **options) as model:
            replies.append(model.generate(LONG[:120], temperature=0, max_tokens=16, ignore_eos=True))
    assert replies[0].tokens == replies[1].tokens and replies[1].usage.drafted_tokens > 0


@pytest.mark.peer
def test_llama_cpp_runs_a_converted_model_that_has_a_head(tiny, whole):
    from tests.models.test_peer import peer

    with peer(whole[1]) as llama:
        assert nmse(llama.decode({0: PROMPT}, "all"), every_row(tiny(NAME).description, PROMPT)) <= TOLERANCE
