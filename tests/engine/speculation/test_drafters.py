"""EAGLE-3, DFlash and the Gemma 4 assistant, through the engine."""

from itertools import count

import numpy as np
import pytest

import plait
from plait.cli import main
from plait.engine.speculation.drafter import Draft
from plait.errors import FileError
from tests.adapter_files import lora_tensors, write_lora
from tests.drafters import error
from tests.models.running import TOLERANCE, tokens
from tests.tiny import VOCAB, WIDTH

KINDS = ("eagle3", "eagle3-speculators", "dflash", "assistant")
FORCED = {"speculate": "draft", "draft_min": 4, "draft_max": 4}
LONG = {"max_tokens": 24, "ignore_eos": True, "logprobs": 0}


def said(replies):
    return [[(entry.token, entry.logprob) for entry in reply.logprobs] for reply in replies]


def conversation(model):
    """Requests that share steps, and then some that find a prompt, a part of one and an answer in the cache."""
    prompts = [tokens(rows, rows) for rows in (1, 31, 70)]
    prompts.append([5, np.random.default_rng(0).normal(size=(3, WIDTH)), 6])
    replies = model.generate_many(prompts, temperature=0, **LONG)
    later = [prompts[2], prompts[2][:40] + tokens(5), [*prompts[1], *replies[1].tokens, 7]]
    return replies + model.generate_many(later, temperature=1, seed=1, **LONG)


@pytest.mark.parametrize("name", KINDS)
def test_output_is_the_same_with_many_requests_and_prefix_hits(drafter, name):
    made, options = drafter(name), {"context_size": 1024, "micro_batch": 48}
    with plait.load(made.target.folder, speculate=False, **options) as model:
        expected = conversation(model)
    with plait.load(made.target.folder, draft=made.gguf, **FORCED, **options) as model:
        found = conversation(model)
    assert said(found) == said(expected)
    assert all(reply.usage.drafted_tokens > reply.usage.accepted_tokens for reply in found)
    assert found[-1].usage.cached_tokens > 0


@pytest.mark.parametrize("name", KINDS)
def test_drafts_are_right_after_any_number_of_accepted_guesses(drafter, name, monkeypatch):
    """A random drafter is seldom right, so its guesses are swapped for the answer, or every so often a wrong token."""
    made, prompt = drafter(name), tokens(20)
    with plait.load(made.target.folder, speculate=False) as model:
        text = [*prompt, *model.generate(prompt, temperature=0, **LONG).tokens]
    heard, rounds = {}, count()

    def choose(draft, logits, listed=None):
        if draft not in heard:
            heard[draft] = (next(rounds) % 5, [])
        right, rows = heard[draft]
        rows.append(np.full(VOCAB, -np.inf))
        rows[-1][slice(None) if listed is None else listed] = logits
        draft.add((text[draft.stored + len(rows)] + (len(rows) > right)) % VOCAB, 1.0)
        return draft.tokens[-1]

    monkeypatch.setattr(Draft, "choose", choose)
    with plait.load(made.target.folder, draft=made.folder, **FORCED) as model:
        # The second answer starts from a prefix hit.
        replies = [model.generate(text[:rows], temperature=0, **LONG | {"max_tokens": 44 - rows}) for rows in (20, 36)]
    assert [list(reply.tokens) for reply in replies] == [text[20:], text[36:]]
    assert replies[0].usage.accepted_tokens >= 10
    for draft, (_, rows) in heard.items():
        expected = made.logits(text[: draft.stored], [draft.token, *draft.tokens[:-1]])
        assert error(np.stack(rows), expected) <= TOLERANCE


@pytest.mark.parametrize("name", ["eagle3", "dflash-muse"])
def test_adapters_and_quant_tell_the_drafters_tensors_from_the_models(drafter, name, tmp_path):
    """Both have a blk.0.attn_k, and EAGLE-3's is twice as wide."""
    made, found = drafter(name), []
    write_lora(tmp_path / "lora.gguf", lora_tensors(made.target.description, 0), "llama")
    for options in ({"speculate": False}, {"draft": made.folder, **FORCED}):
        with plait.load(made.target.folder, quant="Q8_0", **options) as model:
            adapters = {model.load_adapter(tmp_path / "lora.gguf"): 1}
            found.append(model.generate(tokens(10), adapters=adapters, temperature=0, **LONG))
            layouts = {matrix.layout.name for matrix in model.description.loadable().matrices}
    assert said(found[:1]) == said(found[1:])
    assert found[1].usage.drafted_tokens > 0
    assert layouts == {"Q8_0"}


@pytest.mark.parametrize("name", ["eagle3", "dflash", "assistant"])
def test_an_answer_can_fill_the_context(drafter, name):
    made, found = drafter(name), []
    for options in ({"speculate": False}, {"draft": made.folder, **FORCED}):
        with plait.load(made.target.folder, context_size=64, **options) as model:
            found.append(model.generate(tokens(50), temperature=0, **LONG))
    assert said(found[:1]) == said(found[1:])


def test_the_commands_convert_a_drafter_and_run_with_it(drafter, tmp_path, capsys):
    made, file = drafter("eagle3"), str(tmp_path / "my draft.gguf")
    model = str(made.target.folder)
    assert main(["convert", str(made.folder), file, "--type", "Q4_K_M", "--target-model", model, "-q"]) == 0
    run = ["run", model, "Hi", "-n", "8", "--temp", "0"]
    assert main([*run, "--no-speculate"]) == 0
    expected = capsys.readouterr().out
    assert main([*run, "-md", file, "--draft-min", "2"]) == 0
    found = capsys.readouterr()
    assert found.out == expected
    assert "accepted" in found.err


def test_a_drafter_that_does_not_fit_is_refused_at_load(drafter, tiny):
    with pytest.raises(FileError, match="made for another model: it reads a gemma4 model's keys, and this is llama"):
        plait.load(tiny("llama").folder, draft=drafter("assistant").folder)
