"""Each trained drafter's own logits, against a reference. A wrong drafter would only be slow, so output cannot tell."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGUFReader

from plait.convert import convert
from plait.errors import FileError, InputError, UnsupportedError
from plait.formats import open_checkpoint
from plait.models import describe
from plait.models.drafters.description import trained_head
from plait.models.drafters.vocabulary import stored_map
from plait.quant.tensor import Tensor
from tests.drafters import DRAFTERS, MASK, drafted_logits, error
from tests.models.running import TOLERANCE, batch, running, tokens

KINDS = ("eagle3", "dflash", "assistant")


def headed(made, file=None):
    target = made.target.description
    return target.with_head(trained_head(open_checkpoint(file or made.folder), target))


def drafted(description, prompt, guesses, **options):
    with running(description, **options) as context:
        context.decode(batch({"tokens": prompt}))
        return drafted_logits(context, {0: guesses})[0]


@pytest.mark.parametrize("name", DRAFTERS)
def test_logits_match_the_reference_from_a_folder_and_from_gguf(drafter, name):
    made, guesses = drafter(name), {0: tokens(5, 1), 1: tokens(2, 2), 2: tokens(3, 3)}
    # Past a window and ending on a page's edge; shorter than any window; and one row.
    prompts = {0: tokens(64), 1: tokens(9, 4), 2: tokens(1, 5)}
    found = []
    for file in (made.folder, made.gguf):
        with running(headed(made, file), micro_batch=23) as context:
            context.decode(batch(*({"tokens": ids, "seq": seq, "outputs": "last"} for seq, ids in prompts.items())))
            found.append(drafted_logits(context, guesses))
    for seq, prompt in prompts.items():
        expected = made.logits(prompt, guesses[seq])
        assert np.array_equal(np.isfinite(found[0][seq]), np.isfinite(expected))
        assert error(found[0][seq], expected) <= TOLERANCE
        assert error(found[1][seq], expected) <= TOLERANCE


@pytest.mark.parametrize("name", KINDS)
def test_drafts_depend_only_on_the_rows_that_were_kept(drafter, name, tmp_path):
    """Through earlier drafts, rejected rows, a copy and a saved file. Nor do they change the model's own logits."""
    made, prompt, guesses = drafter(name), tokens(45), tokens(4, 1)
    description = headed(made)
    with running(description) as context:
        first = context.decode(batch({"tokens": prompt[:30]})).logits
        drafted_logits(context, {0: tokens(5, 2)})
        second = context.decode(batch({"tokens": prompt[30:33] + tokens(3, 3), "snapshots": "all"})).logits
        context.remove(0, 33)
        context.copy(0, 1)
        drafted_logits(context, {0: tokens(5, 4), 1: tokens(2, 5)})
        third = context.decode(batch({"tokens": prompt[33:], "seq": 1})).logits
        context.save(tmp_path / "saved", 1)
        context.load(tmp_path / "saved", 2)
        found = drafted_logits(context, {1: guesses, 2: guesses})
    expected = drafted(description, prompt, guesses)
    assert np.array_equal(found[1], expected)
    assert np.array_equal(found[2], expected)
    with running(made.target.description) as context:
        assert np.array_equal(context.decode(batch({"tokens": prompt})).logits, np.vstack([first, second[:3], third]))


@pytest.mark.parametrize("name", KINDS)
def test_a_quantized_file_needs_no_target_to_be_written(drafter, name, tmp_path):
    made, prompt, guesses = drafter(name), tokens(20), tokens(3, 1)
    convert(made.folder, tmp_path / "draft.gguf", "Q8_0")
    assert open_checkpoint(tmp_path / "draft.gguf").tensors["blk.0.attn_q.weight"].layout.name == "Q8_0"
    found = drafted(headed(made, tmp_path / "draft.gguf"), prompt, guesses, kv_type="Q8_0")
    assert TOLERANCE / 10 < error(found, made.logits(prompt, guesses)) <= 5e-3


def test_files_are_laid_out_as_llama_cpp_lays_them_out(drafter):
    eagle, dflash, assistant = (GGUFReader(drafter(name).gguf) for name in KINDS)
    assert eagle.fields["eagle3.target_layers"].contents() == [2, 1, 0]
    stored = next(tensor for tensor in eagle.tensors if tensor.name == "d2t")
    assert stored.data.dtype == np.int64
    assert stored.data.tolist() == drafter("eagle3").tokens.tolist()
    assert dflash.fields["dflash.target_layers"].contents() == [1, 3]
    assert dflash.fields["tokenizer.ggml.mask_token_id"].contents() == MASK
    assert assistant.fields["gemma4-assistant.nextn_predict_layers"].contents() == 3
    assert all("tokenizer.ggml.tokens" in file.fields for file in (eagle, dflash, assistant))


def changed(made, settings=(), tensors=()):
    file = open_checkpoint(made.gguf)
    label = file.metadata["general.architecture"]
    keys = {key if key.startswith("tokenizer") else f"{label}.{key}": value for key, value in dict(settings).items()}
    return replace(file, metadata={**file.metadata, **keys}, tensors={**file.tensors, **dict(tensors)})


def test_a_causal_block_does_not_see_its_later_rows(drafter):
    made, prompt, guesses = drafter("dflash"), tokens(20), tokens(4, 1)
    target = made.target.description
    for causal in (True, False):
        description = target.with_head(trained_head(changed(made, {"attention.causal": causal}), target))
        short, long = (drafted(description, prompt, guesses[:count]) for count in (2, 4))
        assert np.array_equal(short, long[:2]) == causal


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("eagle3", {"target_layers": [0, 1, 4]}, {}, r"layers \[0, 1, 4\], and this model has 3 layers"),
        ("eagle3", {"target_layers": [0, -1, 2]}, {}, "target_layers must be a list of layer numbers"),
        ("eagle3", {"vocab_size": 32000}, {}, "knows 32000 tokens, and this model has 320"),
        ("eagle3", {"block_count": 2}, {}, "block_count = 2 is not supported"),
        ("eagle3", {}, {"d2t": stored_map(np.arange(100) * 4)}, "can draft token 396, and this model has 320"),
        ("eagle3", {}, {"d2t": stored_map(np.arange(100) // 2)}, "ascending order, each once"),
        ("eagle3", {}, {"d2t": Tensor.of("d2t", np.arange(100.0))}, "must be a list of I32 or I64"),
        ("dflash", {"tokenizer.ggml.mask_token_id": 320}, {}, "its mask is token 320"),
        ("dflash", {"target_layers": []}, {}, "target_layers must be a list of layer numbers"),
        ("dflash", {"selector_rank": 4}, {}, "dflash.selector_rank is not supported"),
        ("dflash", {}, {"markov_w1.weight": Tensor.of("", np.ones(4))}, "markov_w1.weight is no part of the dflash"),
        ("assistant", {"attention.sliding_window": 16}, {}, "window of 16, and this model has .* window of 24"),
    ],
)
def test_a_file_that_is_wrong_is_refused_by_name(drafter, name, settings, tensors, message):
    made = drafter(name)
    with pytest.raises((FileError, UnsupportedError), match=f"{made.gguf.name}: .*{message}"):
        trained_head(changed(made, settings, tensors), made.target.description)


@pytest.mark.parametrize(
    ("name", "recipe", "options", "message"),
    [
        ("eagle3", "llama", {"hidden_size": 64}, "128 wide, and this model's are 64"),
        ("eagle3", "llama", {"num_hidden_layers": 2}, r"layers \[2, 1, -1\], and this model has 2 layers"),
        ("dflash", "llama", {"hidden_size": 64}, "128 wide, and this model's are 64"),
        ("assistant", "llama", {}, "a gemma4 model's keys, and this is llama"),
        ("assistant", "gemma4-unified", {}, "2 key heads of 64 with no window, and this model has 1 key heads"),
    ],
)
def test_another_models_drafter_is_refused(drafter, tiny, name, recipe, options, message):
    with pytest.raises(FileError, match=f"made for another model: .*{message}"):
        trained_head(open_checkpoint(drafter(name).folder), tiny(recipe, **options).description)


def test_a_folders_unknown_variant_is_refused(drafter, tmp_path):
    made = drafter("eagle3")
    folder = shutil.copytree(made.folder, tmp_path / "a copy")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"norm_output": True}))
    with pytest.raises(UnsupportedError, match="norm_output = True is not supported"):
        trained_head(open_checkpoint(folder), made.target.description)


@pytest.mark.parametrize("name", KINDS)
def test_a_drafter_is_no_model(drafter, name):
    for file in (drafter(name).folder, drafter(name).gguf):
        with pytest.raises(UnsupportedError, match="cannot run alone: give it as -md or draft="):
            describe(open_checkpoint(file))


def test_a_model_is_no_drafter(tiny, tmp_path):
    with pytest.raises(InputError, match="takes no target model"):
        convert(tiny("llama").folder, tmp_path / "out.gguf", drafts_for=tiny("llama").folder)
