"""The output is the same with guesses as without, however many of them are right."""

import shutil
from itertools import cycle

import numpy as np
import pytest

import plait
from plait.api import drafters
from plait.api.devices import Devices
from plait.engine.speculation.costs import Costs
from plait.engine.speculation.transcript import Transcribing
from tests.engine.test_adapters import lora
from tests.engine.test_engine import SEEDED, prompts
from tests.models.vision.seeing import picture
from tests.tiny import VOCAB, WIDTH

GUESSES = 5
GREEDY = {"temperature": 0, "max_tokens": 30, "ignore_eos": True, "logprobs": 2}
FADING = ["gemma3", "qwen3next", "nemotron-h"]


class Oracle(Transcribing):
    """Knows the texts of an earlier run. Its drafts have no right guess, then one, and so on until all are."""

    def __init__(self, known):
        super().__init__()
        self.known = known
        self.learning = not known
        self._right = cycle(range(GUESSES + 1))

    def follow(self, seq, tokens):
        super().follow(seq, tokens)
        if self.learning:
            self.known.add(self._texts[seq])
        else:
            assert self._texts[seq] in self.known or any(text.startswith(self._texts[seq]) for text in self.known)

    def draft(self, drafts):
        for draft in () if self.learning else drafts:
            text, right = self.text(draft), next(self._right)
            whole = max((known for known in self.known if known.startswith(text)), key=len, default=text)
            for at, token in enumerate(map(ord, whole[len(text) :].ljust(GUESSES)[:GUESSES])):
                draft.add((token + (at == right)) % VOCAB, 0.5)
        yield


@pytest.fixture
def same(load, monkeypatch):
    """Checks that `run(model)`, a list of replies, is the same under the oracle. Returns that model's counters."""

    def same(run, name="llama", **settings):
        known = set()
        monkeypatch.setattr(drafters, "Lookup", lambda: Oracle(known))
        plain = run(load(name, speculate=True, **settings))
        assert not any(reply.usage.drafted_tokens for reply in plain)
        model = load(name, speculate=True, draft_min=GUESSES, **settings)
        guessed = run(model)
        assert [(reply.choices, reply.usage.output_tokens) for reply in guessed] == [
            (reply.choices, reply.usage.output_tokens) for reply in plain
        ]
        counters = model.engine.counters
        assert 0 < counters.accepted_tokens == sum(reply.usage.accepted_tokens for reply in guessed)
        assert counters.accepted_tokens < counters.drafted_tokens
        return counters

    return same


@pytest.mark.parametrize(
    "options",
    [
        GREEDY,
        SEEDED | {"n": 3, "prompt_logprobs": 1},
        SEEDED | {"dry_multiplier": 0.8, "frequency_penalty": 0.5, "xtc_probability": 0.5},
        SEEDED | {"mirostat": 2},
        {"seed": 1, "max_tokens": 40, "grammar": 'root ::= ([a-f]{3} ","){4,8} "."'},
        {"seed": 2, "max_tokens": 200, "stop": ["e", "a", "t"]},
    ],
)
def test_every_kind_of_sampling(same, options):
    same(lambda model: model.generate_many(prompts(4), **options))


@pytest.mark.parametrize("name", ["llama", "granitemoe", *FADING])
def test_memory_rolls_back_for_every_accepted_count_and_serves_the_next_turn(same, name):
    def run(model):
        replies, history = [], [*range(3, 50)]
        for turn in range(3):
            replies.append(model.generate(history, **SEEDED | {"max_tokens": 45}))
            assert replies[-1].usage.cached_tokens >= (len(history) - 2 if turn else 0)
            history += [*replies[-1].tokens, 7]
        return replies

    assert same(run, name, context_size=1000).steps < 70


@pytest.mark.parametrize("name", ["llama", *FADING])
def test_a_crowd_that_is_paused(same, name):
    counters = same(
        lambda model: model.generate_many(prompts(8, 30), **SEEDED | {"max_tokens": 60}), name, context_size=200
    )
    assert counters.pauses


@pytest.mark.parametrize("name", ["llama", "qwen3next"])
def test_an_answer_ends_at_the_end_of_the_context(same, name):
    same(lambda model: [model.generate([4] * 20, seed=1, ignore_eos=True)], name, context_size=61)


def test_adapters_and_embedding_rows(same, tmp_path):
    prompt = [[5, 6], np.random.default_rng(0).normal(size=(9, WIDTH)), [7]]
    same(lambda model: [model.generate(prompt, adapters={lora(model, tmp_path): 1.0}, **SEEDED)])


@pytest.mark.parametrize("name", ["idefics3", "qwen2vl"])
def test_pictures(same, name):
    same(lambda model: [model.generate(["in the", picture(90, 60), "a"], **SEEDED)], name)


def test_a_stream_has_the_same_pieces(load, tiny):
    plain, guessing = load(speculate=False), load(draft=tiny("llama").folder, draft_min=4)
    assert list(guessing.generate("the", stream=True, **SEEDED)) == list(plain.generate("the", stream=True, **SEEDED))
    assert guessing.engine.counters.accepted_tokens


def test_a_step_that_fails_for_its_guesses_is_run_without(load, tiny, steps):
    def refuse(batch):
        if any(span.snapshots == "all" for span in batch.spans):
            raise MemoryError

    expected = load().generate("the", **SEEDED).choices
    steps.before = refuse
    assert load(speculate=True, draft=tiny("llama").folder, draft_min=3).generate("the", **SEEDED).choices == expected


@pytest.mark.parametrize("options", [GREEDY, {"seed": 3, "max_tokens": 30, "ignore_eos": True, "top_k": 20}])
@pytest.mark.parametrize("name", ["llama", *FADING])
def test_a_model_that_drafts_for_itself_is_always_right(load, tiny, name, options):
    """Equal output cannot show that the small model's memory and random numbers are in step. This does."""
    model = load(name, draft=tiny(name).folder, speculate="draft", draft_min=4, draft_max=4)
    first = model.generate_many(prompts(3), **options)
    histories = [[*prompt, *reply.tokens[:12], 9] for prompt, reply in zip(prompts(3), first, strict=True)]
    for reply in *first, *model.generate_many(histories, **options):
        assert reply.usage.accepted_tokens == reply.usage.drafted_tokens >= 20


@pytest.mark.parametrize("name", ["llama", *FADING])
def test_a_small_model_that_is_mostly_wrong(load, tiny, name):
    expected = load(speculate=False).generate_many(prompts(5), **SEEDED)
    model = load(draft=tiny(name, seed=9).folder, draft_min=3, context_size=150)
    assert [reply.choices for reply in model.generate_many(prompts(5), **SEEDED)] == [r.choices for r in expected]
    assert model.engine.counters.drafted_tokens > 50


def test_a_small_model_reads_a_long_prompt_only_for_a_long_answer(load, tiny):
    model = load(draft=tiny("llama").folder, speculate="draft", draft_min=2)
    assert model.generate([8] * 300, **GREEDY | {"max_tokens": 10}).usage.drafted_tokens == 0
    assert model.generate([9] * 300, **GREEDY).usage.drafted_tokens > 0


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_cut_head_gives_the_first_logits(load, name):
    context, batch = load(name).context(), plait.Batch()
    batch.add([4, 5, 6], outputs="all")
    whole = context.decode(batch).logits
    context.remove(0)
    assert np.array_equal(context.decode(batch, head_rows=70).logits, whole[:, :70])


def test_the_head_is_cut_only_while_the_text_stays_inside_it(load, tiny, steps, monkeypatch):
    monkeypatch.setattr("plait.engine.speculation.small_model.HEAD_ROWS", 100)
    model, widths = load(draft=tiny("llama").folder, speculate="draft", draft_min=2), set()
    steps.after = lambda batch, result: widths.add(result.logits.shape[1])
    for token, expected in (9, {100, VOCAB}), (200, {VOCAB}):
        widths.clear()
        usage = model.generate([token] * 9, max_tokens=9, logit_bias={token: 100}).usage
        assert widths == expected and usage.drafted_tokens


@pytest.fixture
def free_guesses(monkeypatch):
    """Every step seems to take a second, however many rows it has and however busy the machine is."""
    record = Costs.record
    monkeypatch.setattr(Costs, "record", lambda costs, plain, rows, _: record(costs, plain, rows, 1.0))


def test_lookup_is_on_by_default_and_can_be_switched_off(load, tiny, free_guesses):
    loop = {"temperature": 0, "max_tokens": 60, "logit_bias": {9: 100}}
    assert load().generate([9] * 9, **loop).usage.accepted_tokens > 0
    for settings in {"speculate": False, "draft": tiny("llama").folder}, {"draft_max": 0}, {"speculate": "draft"}:
        assert load(**settings).generate([9] * 9, **loop).usage.drafted_tokens == 0


def test_on_a_gpu_a_repeatable_answer_takes_guesses_only_if_asked(load, monkeypatch, free_guesses):
    monkeypatch.setattr(Devices, "uses_gpu", True)
    loop = {"max_tokens": 30, "logit_bias": {9: 100}}
    for speculate, options, guesses in (
        (None, {"seed": 1}, False),
        (None, {"temperature": 0}, False),
        (None, {}, True),
        (True, {"seed": 1}, True),
    ):
        assert bool(load(speculate=speculate).generate([9] * 9, **loop, **options).usage.drafted_tokens) == guesses


def test_a_draft_that_does_not_fit_is_refused(load, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "other")
    path = folder / "tokenizer.json"
    swapped = path.read_text("utf-8").replace('"x":', '"\0":').replace('"y":', '"x":').replace('"\0":', '"y":')
    path.write_text(swapped, "utf-8")
    with pytest.raises(plait.PlaitError, match=r"vocabularies differ: token \d+ is 'y' in one and 'x' in the other"):
        load(draft=folder)
    with pytest.raises(plait.PlaitError, match="cannot draft"):
        load(draft=tiny("bert").folder)
    with pytest.raises(plait.PlaitError, match="takes no draft"):
        load("bert", draft=folder)


@pytest.mark.parametrize("settings", [{"speculate": "no"}, {"draft_max": -1}, {"draft_min": 5, "draft_max": 4}])
def test_bad_settings_are_refused(load, settings):
    with pytest.raises(plait.PlaitError, match=r"speculate|draft_max"):
        load(**settings)
