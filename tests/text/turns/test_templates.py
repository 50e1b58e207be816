"""Whatever a real template renders for an assistant's turn is accepted by its grammar, and parses back."""

import json
import re
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.engine.chat import Prompter
from plait.engine.grammar.matcher import Compiler
from plait.engine.images import Eyes
from plait.engine.options import SamplingOptions
from plait.text.chat import ChatTemplate
from plait.text.tokenizer import Tokenizer
from plait.text.turns.formats import GENERIC
from plait.text.turns.parser import ReplyParser
from plait.text.vocabulary import END_MARKERS
from tests.text.sources import FIXTURES, byte_metadata, needs_fixtures

pytestmark = needs_fixtures
NAMES = sorted(path.stem for path in FIXTURES.glob("templates/*.jinja"))
each_template = pytest.mark.parametrize("name", NAMES)
each_vocabulary = pytest.mark.parametrize("controls", [True, False], ids=["controls", "text"])

WITHOUT_TOOLS = re.compile("SmolLM3|gemma-2|Phi")
ONE_CALL = re.compile("Llama|gpt-oss")
NO_PROSE = re.compile("Llama|gpt-oss|Cohere|Mistral|gemma-4")  # they drop or move text that comes before a call
RENDERS_REASONING = re.compile(r"Cohere|GLM|Nemotron|Qwen3-0|Qwen3\.5|Step|V4|gemma-4|gpt-oss")
MARK = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^｜]+｜>(?<!DSML｜>)|｜DSML｜|\[/?[A-Z_]+\]|</?(?:think|tool_call|arg_\w+)>"
)
ENDS = {*END_MARKERS, "</s>", "<|END_OF_TURN_TOKEN|>"}

POINT = {"type": "object", "properties": {"x": {"type": "integer"}, "tag": {"type": "string"}}, "required": ["x"]}
PROPERTIES = {
    "command": {"type": "string", "description": "What to run"},
    "zip": {"type": "string", "pattern": r"^\d{5}$"},
    "count": {"type": "integer", "minimum": 0},
    "force": {"type": "boolean"},
    "unit": {"type": ["string", "null"], "description": "Which"},
    "mode": {"type": "string", "enum": ["fast", "true"]},
    "points": {"type": "array", "items": {"$ref": "#/$defs/point"}},
}
RUN = {"type": "object", "properties": PROPERTIES, "required": ["command"], "$defs": {"point": POINT}}
TOOLS = [
    {"type": "function", "function": function} for function in ({"name": "run", "parameters": RUN}, {"name": "now"})
]
ARGUMENTS = {
    "command": ' a && b < c > "d" \\n {e}\n\tf 😀 </x>\n',
    "zip": "02134",
    "count": 7,
    "force": True,
    "unit": None,
    "mode": "true",
    "points": [{"x": -1, "tag": "}],None"}, {"x": 2}],
}
USER = {"role": "user", "content": "Go"}


def assistant(calls=(), content=None, reasoning=None):
    made = [
        {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": made, "reasoning_content": reasoning}


class Bench:
    """A template, over a vocabulary of bytes in which its marks are control tokens, or only its end marks are."""

    def __init__(self, name, controls, edit=str):
        source = edit((FIXTURES / "templates" / f"{name}.jinja").read_text(encoding="utf-8"))
        ends = {end for end in ENDS if end in source} - ({"<|end|>"} if "<|return|>" in source else set())
        marks = ends | (set(MARK.findall(source + "<|constrain|>")) if controls else set())
        self.name, self.ends = name, {*ends, "</s>"}
        self.tokenizer = Tokenizer.from_gguf(byte_metadata(("<s>", "</s>", *sorted(marks - {"</s>"}))))
        self.prompter = Prompter(ChatTemplate(self.tokenizer, source), Eyes(lambda: None, None, "no images"))
        self.compiler = Compiler(self.tokenizer, self.tokenizer.size)

    def prompt(self, thinking=False, tools=TOOLS, **chat):
        return self.prompter.prompt([USER], tools=tools, chat_template_kwargs={"enable_thinking": thinking}, **chat)

    def turn(self, message, tools=TOOLS):
        """What a model would write after the prompt, for the template to render this message."""
        thinking = bool(message["reasoning_content"])
        prompt = self.prompt(thinking, tools)
        variables = {"enable_thinking": thinking, "add_generation_prompt": False}
        whole = self.prompter.prompt([USER, message], tools=tools, chat_template_kwargs=variables, prefill=False).text
        # Some open a turn with empty reasoning, and leave that out of past turns.
        opening = re.sub(r"(<\|START_THINKING\|><\|END_THINKING\|>|<\|channel>thought\n<channel\|>)$", "", prompt.text)
        if "StepFun" in self.name or thinking:
            opening = prompt.text
        assert whole.startswith(opening)
        return re.split("|".join(map(re.escape, self.ends)), whole[len(opening) :])[0]

    def accepts(self, prompt, text, **options):
        options = prompt.constrained(SamplingOptions().updated(options), self.tokenizer, self.compiler.matcher)
        matcher = self.compiler.matcher(options).copy()
        for token in self.tokenizer.encode(text, add_special=False):
            if not matcher.allowed()[token]:
                return False
            matcher.accept(token)
        return matcher.finished or bool(matcher.allowed()[self.tokenizer.eos])


bench = cache(Bench)


def parsed(prompt, pieces):
    parser = ReplyParser(prompt.shape)
    reasoning, text, calls = zip(*map(parser.push, pieces), parser.push("", last=True), strict=True)
    return "".join(reasoning), "".join(text), [(name, json.loads(given)) for some in calls for name, given in some]


def messages_for(name):
    one, both = [("run", ARGUMENTS)], [("now", {}), ("run", {"command": ""}), ("run", ARGUMENTS)]
    yield one, "", ""
    yield [("now", {})], "", ""
    yield [], "Only {words} < here.", ""
    if not ONE_CALL.search(name):
        yield both, "", ""
    if not NO_PROSE.search(name):
        yield one, "Let me see.", ""
    if RENDERS_REASONING.search(name):
        yield one, "", "A <b> thought.\n\nAnother."
        if "gemma-4" not in name:
            yield [], "Words.", "A thought."


@each_vocabulary
@each_template
def test_a_rendered_turn_fits_the_grammar_and_parses_back(name, controls):
    model = bench(name, controls)
    for calls, text, reasoning in messages_for(name):
        prompt, turn = model.prompt(bool(reasoning)), model.turn(assistant(calls, text, reasoning))
        for size in (1, 2, 7, len(turn)):
            pieces = [turn[start : start + size] for start in range(0, len(turn), size)]
            assert parsed(prompt, pieces) == (reasoning, text, calls), turn
        assert model.accepts(prompt, turn), turn
        assert model.accepts(model.prompt(bool(reasoning), tool_choice="none"), turn) == (not calls), turn
        required = model.prompt(bool(reasoning), tool_choice="required")
        assert model.accepts(required, turn) == bool(calls and not text), turn


@each_template
def test_only_templates_without_tools_get_the_generic_instructions(name):
    prompt = bench(name, True).prompt()
    assert ("You can call these tools" in prompt.text) == bool(WITHOUT_TOOLS.search(name) or "V3.1" in name)
    assert prompt.shape.calls == GENERIC or not WITHOUT_TOOLS.search(name)
    assert "What to run" in prompt.text


@each_template
def test_the_grammar_holds_calls_to_their_schemas_and_to_the_choice(name):
    model = bench(name, True)
    for wrong in ({"count": -1}, {"count": "many"}, {"zip": "0213"}, {"mode": "slow"}, {"points": [{}]}, {"other": 1}):
        assert not model.accepts(model.prompt(), model.turn(assistant([("run", {"command": "ls", **wrong})]))), wrong
    assert not model.accepts(model.prompt(), model.turn(assistant([("run", {"count": 1})])))
    assert not model.accepts(model.prompt(tool_choice="required"), model.turn(assistant([("other", {})])))
    named = model.prompt(tool_choice={"type": "function", "function": {"name": "now"}})
    assert model.accepts(named, model.turn(assistant([("now", {})])))
    assert not model.accepts(named, model.turn(assistant([("run", {"command": "ls"})])))
    if not ONE_CALL.search(name):
        assert not model.accepts(model.prompt(parallel_tool_calls=False), model.turn(assistant([("now", {})] * 2)))


@each_vocabulary
@each_template
def test_json_output_leaves_the_reasoning_free(name, controls):
    model = bench(name, controls)
    for reasoning in ("", "Not JSON.") if RENDERS_REASONING.search(name) and "gemma-4" not in name else ("",):
        prompt = model.prompt(bool(reasoning), tools=None)
        good, bad = (model.turn(assistant((), text, reasoning), None) for text in ('{"x": 1}', '{"x": "1"}'))
        assert model.accepts(prompt, good, json_schema=POINT), good
        assert not model.accepts(prompt, bad, json_schema=POINT)
        assert parsed(prompt, good) == (reasoning, '{"x": 1}', [])


@each_vocabulary
@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b", "Cohere2MoE"])
@pytest.mark.parametrize("constraint", [{"regex": "yes|no"}, {"grammar": 'root ::= "yes" | "no"'}], ids=str)
def test_a_constraint_beside_tools_allows_a_call_or_its_text(name, controls, constraint):
    model = bench(name, controls)
    for calls, text, fits in (([("now", {})], "", True), ([], "yes", True), ([], "maybe", False)):
        assert model.accepts(model.prompt(True), model.turn(assistant(calls, text, "Hm.")), **constraint) == fits


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("google-gemma-4-31B-it", "<|channel>thought\nHm.\n<channel|>Yes."),
        ("deepseek-ai-DeepSeek-V3.1", "Hm.</think>Yes."),
        ("HuggingFaceTB-SmolLM3-3B", "<think>\nHm.\n</think>\nYes."),
        ("ibm-granite-granite-3.3-2B-Instruct", "<think>Hm.</think><response>Yes.</response>"),
    ],
)
def test_reasoning_that_a_template_asks_for_but_does_not_render(name, turn):
    model = bench(name, True)
    assert parsed(model.prompt(True), turn) == ("Hm.", "Yes.", [])
    assert model.accepts(model.prompt(True), turn)


def test_deepseek_v32_has_another_name_for_a_run_of_calls():
    model = Bench("deepseek-ai-DeepSeek-V4", True, lambda source: source.replace("tool_calls>", "function_calls>"))
    prompt, turn = model.prompt(), model.turn(assistant([("run", ARGUMENTS)]))
    assert "<｜DSML｜function_calls>" in turn and model.accepts(prompt, turn)
    assert parsed(prompt, turn) == ("", "", [("run", ARGUMENTS)])


def test_granite_may_open_its_calls_with_plain_text():
    model = bench("ibm-granite-granite-3.3-2B-Instruct", True)
    turn = '<tool_call>[{"name": "now", "arguments": {}}]'
    assert [name for name, _ in parsed(model.prompt(), turn)[2]] == ["now"]
    assert model.accepts(model.prompt(), turn)
    assert not model.accepts(model.prompt(), turn.replace("now", "other"))


@each_template
def test_results_reach_the_model_and_stay_text(name):
    model = bench(name, True)
    calling = assistant([("now", {}), ("run", {"command": "the_argument"})], "Let me see.", "A thought.")

    def controls(said):
        results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"result_{n} {said}"} for n in (0, 1)]
        prompt = model.prompter.prompt([USER, calling, *results], tools=TOOLS)
        assert all(text in prompt.text for text in ("the_argument", "result_0", "result_1"))
        assert not prompt.text.endswith("<turn|>\n")  # Gemma 4 would end its turn after text beside a call
        return [token for token in prompt.tokens if token >= 256]

    assert controls("") == controls("".join(sorted(model.ends)))


@each_template
def test_a_final_assistant_message_is_continued(name):
    prompt = bench(name, True).prompter.prompt([USER, assistant(content="It is ")])
    assert prompt.text.endswith("It is ")
    assert parsed(prompt, " so.") == ("", " so.", [])


STRINGS = st.lists(st.sampled_from([*'a1 \n"\\{}[],:<>é😀', "null", "True", "007"]), max_size=8).map("".join)


@each_template
@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(command=STRINGS, tag=STRINGS, data=st.data())
def test_any_cutting_gives_the_same_even_when_the_call_is_damaged(name, command, tag, data):
    model, calls = bench(name, True), [("run", {"command": command, "points": [{"x": 0, "tag": tag}]})]
    prompt, turn = model.prompt(), model.turn(assistant(calls))
    start, stop, *cuts = data.draw(st.lists(st.integers(0, len(turn)), min_size=2, max_size=8))
    bounds = [0, *sorted(cuts), None]
    for text in (turn, turn[:start] + turn[stop:]):
        assert parsed(prompt, [text[a:b] for a, b in pairwise(bounds)]) == parsed(prompt, [text])
    assert parsed(prompt, turn) == ("", "", calls)
