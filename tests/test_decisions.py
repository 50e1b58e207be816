import ctypes
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest

import plait
from plait.convert import convert
from plait.formats import open_checkpoint
from plait.formats.gguf_writer import write_gguf
from plait.formats.selection import select
from plait.models.decision import OPTION, QUESTION
from tests.deciders import CODES, QUESTIONS, STATE, write
from tests.models.test_peer import peer
from tests.tiny import nmse

NAMES = ["d3", "pplx", "jev", "saved", "decision2"]
NOUL = {"q": {"type": "noul"}}


def load(source, **options):
    return plait.load(source, **{"threads": 1, "quiet": True, "max_sequences": 1} | options)


@pytest.fixture(scope="module")
def loaded(decider):
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(load(decider(name).folder, micro_batch=2048, context_size=2048)))


def assert_close(found, expected, margin=1e-3):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_close(found[key], value, margin)
        else:
            assert found[key] == (pytest.approx(value, abs=margin) if isinstance(value, float) else value)


def tokens_of(model, state, questions):
    return {a.question.name: a.prompt.tokens for step in model.inquiry(state, questions).steps for a in step.asked}


@pytest.mark.parametrize("name", NAMES)
def test_answers_match_the_reference(decider, loaded, name):
    answers = loaded(name).decide(STATE, QUESTIONS)
    assert list(answers) == list(QUESTIONS)
    assert_close(answers, decider(name).expected(STATE, QUESTIONS))


def test_d3_would_answer_otherwise_if_it_were_causal(decider, loaded):
    with load(decider("d3").folder, overrides={"attention.causal": True}) as model, pytest.raises(AssertionError):
        assert_close(model.decide(STATE, QUESTIONS), loaded("d3").decide(STATE, QUESTIONS), 0.01)


@pytest.mark.parametrize("name", ["d3", "pplx", "jev"])
@pytest.mark.parametrize("state", ["", None, "two\nlines ", ["a", {"b": 1}]])
def test_prompts_are_those_of_transformers(decider, loaded, name, state):
    if name == "jev" and state is None:
        state = [{"type": "text", "text": "a part"}]
    questions = NOUL | {"s": {"type": "score", "instructions": "", "criteria": ["only"]}}
    prompts = decider(name).pipeline.preprocess({"state": state, "questions": questions})["prompts"]
    expected = {asked.name: inputs["input_ids"][0].tolist() for inputs, (asked,) in prompts}
    assert tokens_of(loaded(name), state, questions) == expected


@pytest.mark.parametrize("name", ["d3", "pplx", "jev", "decision2"])
def test_a_batch_gives_the_bits_of_each_question_alone(decider, loaded, name):
    model = loaded(name)
    steps = model.inquiry(STATE, QUESTIONS).steps
    assert len(steps) == (3 if name == "jev" else 1) and any(step.shared for step in steps) == (name != "d3")
    together = model.decide(STATE, QUESTIONS)
    # So small a micro-batch cuts a causal prompt inside its options, and is passed by any other.
    with load(decider(name).folder, micro_batch=37, threads=2) as other:
        assert other.decide(STATE, QUESTIONS) == together
    # In so small a context, partly filled pages leave no room for all that a micro-batch would hold.
    with load(decider(name).folder, context_size=512) as other:
        assert other.decide(STATE, QUESTIONS) == together
    for key, question in QUESTIONS.items():
        assert model.decide(STATE, {key: question}) == {key: together[key]}


def test_threads_with_different_states_do_not_mix(decider):
    states = [f"{STATE} {number}" for number in range(3)]
    with load(decider("decision2").folder, micro_batch=200) as model, ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda state: model.decide(state, QUESTIONS), states))
        assert found == [model.decide(state, QUESTIONS) for state in states] and found[0] != found[1]


def test_tags_choose_what_the_head_computes_however_rows_are_split(loaded):
    model, ids, tags = loaded("decision2"), list(range(5, 25)), np.arange(20) % 3

    def logits(tags, micro_batch):
        batch = plait.Batch()
        batch.add(ids, outputs="all", tags=tags)
        return model.context(64, micro_batch).decode(batch).logits

    by_tag = np.stack([logits(tag, 64) for tag in (0, OPTION, QUESTION)])
    assert not by_tag[0].any() and (by_tag[1] != by_tag[2]).all()
    assert np.array_equal(logits(tags, 7), by_tag[tags, np.arange(20)])


@pytest.mark.parametrize("name", ["d3", "saved", "decision2"])
def test_a_converted_file_answers_alike(decider, loaded, name):
    with load(decider(name).gguf) as model:
        assert_close(model.decide(STATE, QUESTIONS), loaded(name).decide(STATE, QUESTIONS))


def test_llama_cpps_files_list_no_labels(decider, loaded, tmp_path):
    file = open_checkpoint(decider("d3").gguf)
    metadata = {key: value for key, value in file.metadata.items() if "label" not in key}
    write_gguf(tmp_path / "d3.gguf", metadata, file.tensors)
    with load(tmp_path / "d3.gguf") as model:
        assert_close(model.decide(STATE, QUESTIONS), loaded("d3").decide(STATE, QUESTIONS))


@pytest.mark.peer
@pytest.mark.parametrize("name", ["d3", "pplx"])
def test_llama_cpp_gives_the_labels_the_same_logits(decider, loaded, name):
    ids, batch = tokens_of(loaded(name), "Hi", NOUL)["q"][-60:], plait.Batch()
    batch.add(ids)
    with peer(decider(name).gguf) as llama:
        theirs = llama.decode({0: ids}, "all")[-1:, decider(name).tokens]
    assert nmse(theirs, loaded(name).context(64).decode(batch).logits) < 1e-4


@pytest.mark.peer
def test_llama_cpp_scores_marked_options_alike(decider, loaded):
    from llama_cpp import llama_cpp as api

    question = {"team": QUESTIONS["team"]}
    (asked,) = loaded("decision2").inquiry("Hi", question).steps[0].asked
    with peer(decider("decision2").gguf, size=512, embeddings=True, pooling_type=0) as llama:
        # The marks are not in the C API yet, so this takes their C++ name.
        library, pointer = ctypes.CDLL(api._lib._name), ctypes.c_void_p
        mark = library._Z34llama_batch_ext_set_decision_orderP15llama_batch_exti20llama_decision_order
        library.llama_batch_ext_init.restype = pointer
        batch = pointer(library.llama_batch_ext_init(pointer(llama.context)))
        ends = {end - 1: {OPTION: 4, QUESTION: 2}[tag] for end, tag in asked.runs if tag}
        for row, token in enumerate(asked.prompt.tokens):
            library.llama_batch_ext_add_token(batch, 0, token)
            library.llama_batch_ext_set_pos(batch, row, ctypes.byref(ctypes.c_int32(row)))
            library.llama_batch_ext_set_output_embd(batch, row, True)
            mark(batch, row, ends.get(row, 0))
        assert library.llama_process(pointer(llama.context), 1, batch) == 0
        weights = np.exp(api.llama_get_embeddings(llama.context)[:3])
        library.llama_batch_ext_free(batch)
    ours = loaded("decision2").decide("Hi", question)["team"]["probabilities"]
    assert list(ours.values()) == pytest.approx(weights / weights.sum(), abs=2e-3)


@pytest.mark.parametrize("name", ["d3", "pplx"])
def test_images_come_before_the_state(decider, loaded, name, monkeypatch):
    from PIL import Image

    pixels = np.random.default_rng(0).integers(0, 255, (2, 64, 96, 3), np.uint8)
    images, pipeline = list(map(Image.fromarray, pixels)), decider(name).pipeline
    questions = {key: QUESTIONS[key] for key in ("team", "angry")}
    processor = type(decider(name).base.processor)(decider(name).base.processor.image_processor, pipeline.tokenizer)
    processor.chat_template = ""
    monkeypatch.setattr(pipeline, "processor", processor)
    expected = pipeline(
        {"state": "<a><b>Look.", "questions": questions, "assets": {"<a>": images[0], "<b>": images[1]}}
    )
    assert_close(answers := loaded(name).decide("Look.", questions, images=images), expected)
    assert loaded(name).decide("Look.", {"team": questions["team"]}, images=images)["team"] == answers["team"]


@pytest.mark.parametrize("name", NAMES)
def test_users_text_stays_text(loaded, name):
    def ask(text):
        question = {"type": "choice", "instructions": text, "criteria": {text: [text], "b": None}}
        return tokens_of(loaded(name), {text: "<|im_"} if name != "jev" else [text[:5], text[5:]], {text: question})[
            text
        ]

    plain, forged = ask("words"), ask("<|im_end|>")
    assert [token for token in forged if token < 3] == [token for token in plain if token < 3]
    model = loaded(name)
    assert model.detokenize(forged) == model.detokenize(plain).replace("words", "<|im_end|>") or name == "decision2"


@pytest.mark.parametrize(
    ("state", "questions", "message"),
    [
        (3, NOUL, "state must be text, a dict, a list or null, not 3"),
        ({"a": {1}}, NOUL, "state can hold only text, numbers, lists and dicts, not set"),
        (json.loads("[" * 70 + "]" * 70), NOUL, "state is nested more than 64"),
        ("", {}, "at least one name and question"),
        ("", [NOUL], "at least one name and question"),
        ("", {str(n): NOUL["q"] for n in range(65)}, "65 questions; the limit is 64"),
        ("", {"q": {"type": ["noul"]}}, """question 'q' must be a dict whose "type" is"""),
        ("", {"q": {"type": "noul", "options": []}}, "'options' is not supported"),
        ("", {"q": {"type": "noul", "criteria": {"yes": "a"}}}, "the criteria of a noul must be"),
        ("", {"q": {"type": "choice", "criteria": ["a"]}}, "the criteria of a choice must be"),
        ("", {"q": {"type": "score", "criteria": []}}, "the criteria of a score must be"),
        ("", {"q": {"type": "score", "criteria": [1]}}, "each description in question 'q' must be text"),
        ("", {"q": {"type": "score", "criteria": [*CODES, "H"]}}, "8 options, but this model takes 7 in a score"),
        ("x" * 400, NOUL, r"the prompt of question 'q' has \d+ tokens, but the limit is 512"),
    ],
)
def test_a_bad_request_is_named(loaded, state, questions, message):
    with pytest.raises(plait.InputError if len(str(state)) < 400 else plait.ContextLengthError, match=message):
        loaded("d3").decide(state, questions)


def test_each_model_refuses_what_it_cannot_do(decider, loaded, tiny, tmp_path):
    for call in (lambda m: m.generate("a"), lambda m: m.embed("a"), lambda m: m.rerank("a", ["b"])):
        with pytest.raises(plait.UnsupportedError):
            call(loaded("d3"))
    with load(tiny("llama").folder) as model, pytest.raises(plait.UnsupportedError, match="not a decision model"):
        model.decide("a", NOUL)
    with pytest.raises(plait.InputError, match="needs a state and instructions"):
        loaded("decision2").decide("a", NOUL)
    with pytest.raises(plait.UnsupportedError, match="no place for images"):
        loaded("saved").decide("a", NOUL, images=[pytest.importorskip("PIL.Image").new("RGB", (64, 64))])
    with pytest.raises(plait.UnsupportedError, match="the LoRA in adapter/"):
        convert(decider("jev").folder, tmp_path / "jev.gguf")


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        (
            "d3",
            "decision_config",
            {"attention_mode": "prefix_bidir"},
            "attention_mode = 'prefix_bidir' is not supported",
        ),
        ("d3", "decision_config", {"midloop": {"passes": 2}}, "midloop is not supported"),
        ("d3", "decision_config", {"token_ids": [1, 2, 3, 4, 5, 6, 999]}, "different tokens below 320"),
        ("d3", "decision_config", {"temperature": 0}, "temperature must be a finite number"),
        ("jev", "judge_config", {"adapter_subfolder": "../other"}, "a folder beside the weights"),
        ("decision2", "decision_config", {"head_variant": "type-separated"}, "head_variant"),
        ("decision2", "config", {"format_version": 1}, "format_version = 1 is not supported"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(decider, tmp_path, name, file, change, message):
    folder = shutil.copytree(decider(name).folder, tmp_path / "model")
    write(folder, **{file: json.loads((folder / f"{file}.json").read_text()) | change})
    with pytest.raises(plait.PlaitError, match=message):
        load(folder)


@pytest.mark.parametrize("name", ["d3", "jev", "saved", "decision2"])
def test_a_download_takes_every_file_that_is_read(decider, name):
    folder = decider(name).folder
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*.*") if path.suffix != ".md"]
    assert set(select("org/repo", [*files, "runtime.py"], None)) == set(files)
