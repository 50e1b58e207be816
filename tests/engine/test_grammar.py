import json
import re
from pathlib import Path

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait.engine.grammar.lark import constraint_rule, json_rule, with_lark
from plait.engine.options import MAX_CONSTRAINT_LENGTH
from plait.engine.sampling.adjusters import adjusters
from plait.engine.sampling.sampler import Sampler

GRAMMARS = Path(__file__).parents[3] / "shared" / "fixtures" / "grammars"
HELLO = [{"role": "user", "content": "Hello"}]
PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "legs": {"type": "integer", "minimum": 0, "maximum": 99},
        "tags": {"type": "array", "items": {"enum": ["é", "b"]}, "maxItems": 2},
    },
    "required": ["name", "legs"],
    "additionalProperties": False,
}
OPEN = {"top_k": 0, "top_p": 1, "min_p": 0}
SAMPLERS = [
    {},
    {"temperature": 0},
    {"top_k": 3, "temperature": 2},
    {"top_k": 200},
    OPEN,
    OPEN | {"min_p": 0.1},
    {"typical_p": 0.5},
    {"top_n_sigma": 1},
    {"xtc_probability": 0.5, "xtc_threshold": 0.02},
    {"mirostat": 2},
    {"repeat_penalty": 1.5, "dry_multiplier": 1, "logit_bias": {70: 3}},
]


@pytest.fixture(scope="module")
def model(tiny):
    with plait.load(tiny("llama").folder, quiet=True) as model:
        yield model


def start(model, **options):
    return model.request("x", model.options(options)).grammar.copy()


def accepts(model, text, **options):
    matcher = start(model, **options)
    for token in model.tokenize(text, add_special=False):
        if not matcher.allows(token):
            return False
        matcher.accept(token)
    return matcher.allowed()[model.tokenizer.eos]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_every_sampler_writes_what_the_schema_allows(model, sampler):
    for choice in model.chat(HELLO, json_schema=PET, n=3, seed=1, **sampler).choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.text), PET)


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
@pytest.mark.parametrize("constraint", [{"json_schema": PET}, {"grammar": 'root ::= ([^a-m] | "abc")+'}], ids=["", ""])
def test_asking_about_candidates_chooses_as_masking_first_does(model, sampler, constraint):
    options = model.options(sampler | {"seed": 5})
    matcher, random = start(model, **constraint), np.random.default_rng(0)
    asking, masking = (
        Sampler(options, adjusters(options, [], [], model.tokenizer.token_bytes), 0, grammar)
        for grammar in (matcher, None)
    )
    for _ in range(60):
        # Rounded, so that there are ties.
        logits = random.normal(0, 2, model.description.vocab_size).round(1).astype(np.float32)
        allowed = matcher.copy().allowed()
        assert allowed.tolist() == [matcher.allows(token) for token in range(len(logits))]
        assert asking.pick(logits) == masking.pick(np.where(allowed, logits, -np.inf))
        if matcher.finished:
            break


def test_answers_are_the_same_alone_batched_and_paused(load):
    options = {"regex": "[A-Z]{70}[0-9]", "seed": 3}
    prompts = [f"Prompt {number}" for number in range(6)]
    roomy, tight = load(), load(context_size=128)
    replies = tight.generate_many(prompts, **options)
    assert tight.engine.counters.pauses
    assert [reply.text for reply in replies] == [roomy.generate(prompt, **options).text for prompt in prompts]
    assert all(re.fullmatch(options["regex"], reply.text) for reply in replies)


def test_a_complete_answer_ends_at_once_and_a_cut_one_says_so(model):
    reply = model.generate("x", regex=r"\d/é", ignore_eos=True, max_tokens=4)
    assert re.fullmatch("[0-9]/é", reply.text) and reply.finish_reason == "stop"
    assert model.generate("x", json_schema=PET, max_tokens=2).finish_reason == "length"


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "properties": {}}, '{"a": [1]}', "[]"),
        ({"type": "object", "properties": {}, "additionalProperties": False}, "{}", '{"a": 1}'),
        ({"properties": {"a": {"items": {"maxLength": 2000}}}}, {"a": ["x" * 2000]}, {"a": ["x" * 2001]}),
        ({"type": "string", "pattern": r"\S"}, '" a "', '"  "'),
        ({"type": "string", "pattern": r"^\S+$"}, '"a"', '"a b"'),
        ({"type": ["string", "null"]}, "null", "1"),
        ({"$defs": {"t": {"type": "array", "items": {"$ref": "#/$defs/t"}}}, "$ref": "#/$defs/t"}, "[[],[[]]]", "[1]"),
        ({}, "[1, 2]", "[1,]"),
        (True, '{\n    "a": 1\n}', "[" + " " * 50 + "]"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_schemas(model, schema, good, bad):
    good, bad = (text if isinstance(text, str) else json.dumps(text) for text in (good, bad))
    assert accepts(model, good, json_schema=schema)
    assert not accepts(model, bad, json_schema=schema)


def test_json_mode_is_an_object(model):
    assert accepts(model, '{"a": null}', json_mode=True)
    assert not accepts(model, "3", json_mode=True)


def test_a_schema_may_be_text_or_a_pydantic_model(model):
    class Vote(pydantic.BaseModel, extra="forbid"):
        yes: bool

    reply = model.chat(HELLO, json_schema=Vote, seed=0)
    assert Vote.model_validate_json(reply.text)
    assert model.chat(HELLO, json_schema=json.dumps(Vote.model_json_schema()), seed=0).text == reply.text


@pytest.mark.skipif(not GRAMMARS.is_dir(), reason="the grammar fixtures are absent")
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("arithmetic", "x1 +(2*y)= 3\n\nz=4\n", "x=1+2\n"),
        ("c", "int f(int x){/* a * b */if(x<1){return -x;}intx = g(1, 2);// c\n}", "int f(){x;}"),
        ("japanese", "こんにちは、 世界", "hello"),
        ("json", '{"a": [1.5e3, "\\u00e9é", null]\n }', '{"a": 01}'),
        ("list", "- a\n- é b\n", "- a\u2028b\n"),
    ],
)
def test_the_published_grammars(model, name, good, bad):
    source = (GRAMMARS / f"{name}.gbnf").read_text("utf-8")
    for grammar in source, source.replace("\n", "\r\n"):
        assert accepts(model, good, grammar=grammar)
        assert not accepts(model, bad, grammar=grammar)
    reply = model.generate("x", grammar=source, seed=0, max_tokens=30)
    assert reply.finish_reason == "length" or accepts(model, reply.text, grammar=source)


# The same language as GBNF and for Python's re.
LEAVES = {
    '"a"': "a",
    '"ab"': "ab",
    '""': "",
    r'"\x2f"': "/",
    "[a-b]": "[a-b]",
    "[^a]": "[^a]",
    ".": ".",
    "[/-]": "[/-]",
}
REPEATS = ["*", "+", "?", "{2}", "{0}", "{1,}", "{0,2}"]
PATTERNS = st.recursive(
    st.sampled_from(list(LEAVES.items())),
    lambda inner: st.one_of(
        st.builds(lambda a, b: (f"{a[0]} {b[0]}", a[1] + b[1]), inner, inner),
        st.builds(lambda a, b: (f"({a[0]} |\n {b[0]})", f"({a[1]}|{b[1]})"), inner, inner),
        st.builds(lambda a, times: (f"({a[0]}){times}", f"({a[1]}){times}"), inner, st.sampled_from(REPEATS)),
    ),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(PATTERNS, st.lists(st.text("ab/\né", max_size=4), min_size=8, max_size=8))
def test_gbnf_matches_what_the_equal_regular_expression_does(model, pattern, texts):
    gbnf, regex = pattern
    for text in texts:
        assert accepts(model, text, grammar=f"root ::= {gbnf}") == bool(re.fullmatch(regex, text, re.DOTALL))


def test_gbnf_names_tokens_and_is_never_greedy(model):
    assert accepts(model, "cats", grammar='root ::= start "s"\nstart ::= [a-z]+')
    assert accepts(model, "<|im_start|>a", grammar="root ::= <|im_start|> !<|im_start|>")
    assert not accepts(model, "<|im_start|><|im_start|>", grammar="root ::= <|im_start|> !<|im_start|>")
    assert not accepts(model, "<|im_start|>", grammar="root ::= .*")
    assert not accepts(model, "", grammar="root ::= !<[5]>")


@pytest.mark.parametrize(
    "given", [{"regex": "[0-9]"}, {"grammar": "root ::= [0-9]"}, {"grammar": "start: /[0-9]/"}, {"json_schema": {}}]
)
def test_a_constraint_can_be_part_of_a_larger_grammar(model, given):
    options = model.options(given)
    rule = constraint_rule(options, model.tokenizer)
    source = f'start: free own "!" call\nfree[lazy]: /(?s:.*)<end>/\nown: {rule}\ncall: {json_rule({"const": 1})}'
    grammar = with_lark(options, source).grammar
    assert accepts(model, "any {text<end>7!1", grammar=grammar)
    assert not accepts(model, "any<end>x!1", grammar=grammar)


def chain(length):
    links = {str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def test_a_large_schema_is_tried_apart_first_and_has_a_time_limit(model, monkeypatch):
    assert accepts(model, "[[[]]]", json_schema=chain(80))
    monkeypatch.setattr("plait.engine.grammar.native.TRIAL_SECONDS", 0)
    with pytest.raises(plait.InputError, match="seconds to compile"):
        model.generate("x", json_schema=chain(81))


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json_schema": {"$ref": "#"}}, "cannot be enforced"),
        ({"json_schema": False}, "nothing matches"),
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": {"const": {1}}}, "not JSON"),
        ({"json_schema": [1]}, "must be a JSON object"),
        ({"json_schema": nested(101)}, "nested more than 100"),
        ({"regex": "(?=a)"}, "look-ahead"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"regex": "a" * (MAX_CONSTRAINT_LENGTH + 1)}, "the limit is"),
        ({"regex": "a", "json_mode": True}, "cannot be used together"),
        ({"grammar": 'a ::= "a"'}, "root is not defined"),
        ({"grammar": 'root ::= "a"\nb ::= "b'}, 'line 2: " is never closed'),
        ({"grammar": 'root ::= ("a"'}, "never closed"),
        ({"grammar": r'root ::= "\q"'}, "not an escape"),
        ({"grammar": 'root ::= "a"{3,2}'}, "must not fall"),
        ({"grammar": 'root ::= root "a"'}, "no text can complete it"),
        ({"grammar": "root ::= <nothing>"}, "not one token"),
        ({"grammar": "root ::= " + "(" * 30_000 + '"a"' + ")" * 30_000}, "too deeply"),
        ({"json_schema": chain(3000)}, "too deeply"),
        ({"grammar": "start: other"}, "unknown name"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_what_cannot_be_enforced_is_refused_before_generating(model, options, cause):
    before = model.engine.counters.requests
    with pytest.raises(plait.InputError, match=re.escape(cause)) as error:
        model.generate("x", **options)
    assert "\n" not in str(error.value) and model.engine.counters.requests == before
