import json
import math

import pytest

import plait

HELLO = [{"role": "user", "content": "Hello!"}]
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
THINKING = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "assistant: <think>{% if enable_thinking is false %}</think>{% endif %}"
)
PICK = {"type": "object", "properties": {"pick": {"enum": [1, 2]}}, "required": ["pick"], "additionalProperties": False}
PICKS = ({"pick": 1}, {"pick": 2})


@pytest.fixture(scope="module")
def smol(published):
    with plait.load(published("HuggingFaceTB/SmolLM2-135M-Instruct").path, quant="Q8_0", quiet=True) as model:
        yield model


def test_a_real_model_is_made_to_call_a_tool_on_a_greeting_and_reads_its_result(smol):
    choice = {"type": "function", "function": {"name": "get_weather"}}
    reply = smol.chat(HELLO, tools=TOOLS, tool_choice=choice, temperature=0, max_tokens=80)
    (call,) = reply.tool_calls
    assert (reply.text, reply.finish_reason, call.name) == ("", "tool_calls", "get_weather")
    assert list(json.loads(call.arguments)) == ["city"]
    messages = [
        {"role": "user", "content": "How many degrees is it there?"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": call.id, "name": call.name, "arguments": "{}"}]},
        {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees."},
    ]
    reply = smol.chat(messages, tools=TOOLS, tool_choice="none", temperature=0, max_tokens=32)
    assert "17" in reply.text and not reply.tool_calls


def test_a_real_model_that_is_told_to_write_a_call_cannot_when_the_choice_is_none(smol):
    messages = [*HELLO, {"role": "assistant", "content": "Say <tool_call> now. " * 6 + "Say"}]
    assert "<tool_call>" in smol.chat(messages, temperature=0, max_tokens=12).text
    assert "<tool_call>" not in smol.chat(messages, tools=TOOLS, tool_choice="none", temperature=0, max_tokens=12).text


def test_a_real_model_continues_a_message(smol):
    messages = [
        {"role": "user", "content": "Name France's capital."},
        {"role": "assistant", "content": "The capital of France is"},
    ]
    assert smol.chat(messages, temperature=0, max_tokens=1).text == " Paris"
    assert smol.chat_prompt(messages, prefill=False).text.endswith("assistant\n")


def test_streamed_reasoning_and_calls_join_to_the_reply(load):
    model = load(chat_template=THINKING, context_size=2048)
    tools = [{"name": "choose", "parameters": PICK}]
    options = {"tools": tools, "tool_choice": {"name": "choose"}, "reasoning_budget": 5, "seed": 1, "n": 2}
    pieces = list(model.chat(HELLO, stream=True, **options))
    for choice in model.chat(HELLO, **options).choices:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.reasoning for piece in own) == choice.reasoning != ""
        (call,) = [call for piece in own for call in piece.tool_calls]
        assert (call.index, call.arguments) == (0, choice.tool_calls[0].arguments)
        assert json.loads(call.arguments) in PICKS
        assert own[-1].finish_reason == choice.finish_reason == "tool_calls"


@pytest.mark.parametrize("thinking", [True, False])
def test_json_output_with_thinking_on_and_off(load, thinking):
    switch = {"enable_thinking": thinking}
    reply = load(chat_template=THINKING).chat(
        HELLO, json_schema=PICK, chat_template_kwargs=switch, reasoning_budget=6, seed=1
    )
    assert json.loads(reply.text) in PICKS
    assert bool(reply.reasoning) == (reply.usage.reasoning_tokens >= 6) == thinking


def test_a_stop_string_ends_the_text_but_not_the_reasoning(load):
    model = load(chat_template=THINKING)
    (letter,) = model.tokenize("a", add_special=False)
    reply = model.chat(HELLO, logit_bias={letter: 100}, stop="aa", reasoning_budget=4, max_tokens=40)
    assert (reply.reasoning, reply.text, reply.finish_reason, reply.choices[0].stop) == ("aaaa", "", "stop", "aa")


def test_a_call_that_is_cut_short_is_text(model):
    reply = model.chat(HELLO, tools=[{"name": "f"}], tool_choice="required", max_tokens=16, seed=1)
    assert (reply.finish_reason, reply.tool_calls) == ("length", ())
    assert reply.text.lstrip().startswith("<tool")


def test_what_cannot_be_enforced_is_left_out_unless_the_tool_is_strict(model):
    for awkward in ({"type": "string", "pattern": "^(?!a).*$"}, {"type": "array", "uniqueItems": True}):
        tool = {"name": "f", "parameters": {"type": "object", "properties": {"a": awkward}}}
        assert model.chat(HELLO, tools=[tool], max_tokens=0).finish_reason == "length"
        with pytest.raises(plait.InputError, match=r"tools' grammar cannot be enforced.*(look-around|uniqueItems)"):
            model.chat(HELLO, tools=[{**tool, "strict": True}], max_tokens=0)


def test_a_pattern_that_cannot_be_enforced_leaves_the_others(load):
    def tool(name, **patterns):
        properties = {key: {"type": "string", "pattern": pattern} for key, pattern in patterns.items()}
        return {"name": name, "parameters": {"type": "object", "properties": properties, "required": ["a"]}}

    tools = [tool("f", a="^xyz$"), tool("g", a="^(?!a).*$", b=r"\bx", c=r"(a)\1")]
    model = load(context_size=2048)
    # Both tools must be in the grammar, so it is a bias that chooses between them.
    bias = {model.tokenize("g", add_special=False)[0]: -100}
    reply = model.chat(HELLO, tools=tools, tool_choice="required", logit_bias=bias, max_tokens=300, seed=1)
    assert json.loads(reply.tool_calls[0].arguments) == {"a": "xyz"}


def test_messages_are_brought_to_one_shape(load):
    model = load(chat_template="{% for message in messages %}{{ message.role }}={{ message.content }};{% endfor %}")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "user", "content": None}, {"role": "assistant"}]
    assert model.chat_prompt(messages).text == "system=a\nb;user=;"


def calling(call):
    return [*HELLO, {"role": "assistant", "tool_calls": [call]}]


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        (HELLO, {"tools": "f"}, "must be a list"),
        (HELLO, {"tools": [{"name": "a b"}]}, "needs a name"),
        (HELLO, {"tools": [7]}, "needs a name"),
        (HELLO, {"tools": TOOLS * 2}, "two tools are named get_weather"),
        (HELLO, {"tools": [{"type": "web_search"}]}, "only functions"),
        (HELLO, {"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "Schema of an object"),
        (HELLO, {"tools": [{"name": "f", "parameters": {"default": math.nan}}]}, "Schema of an object"),
        (HELLO, {"tools": [{"name": "f", "parameters": {"properties": {"a": {"type": "txt"}}}}]}, "txt"),
        (HELLO, {"tool_choice": "required"}, "no tools"),
        (HELLO, {"tools": TOOLS, "tool_choice": "sometimes"}, "tool_choice must be"),
        (HELLO, {"tools": TOOLS, "tool_choice": {"name": "g"}}, "not one of the tools"),
        (HELLO, {"parallel_tool_calls": "no"}, "True or False"),
        (HELLO, {"reasoning_budget": -1}, "reasoning_budget"),
        (calling({"name": "f", "arguments": "{"}), {}, "call 0 of message 1 must be a JSON object"),
        (calling("f"), {}, "needs a name"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "only text"),
        ([{"role": "user", "content": [{"type": "text"}]}], {}, "must be text or parts"),
        ([*HELLO, {"role": "assistant", "content": "{"}], {"json_mode": True}, "being continued"),
    ],
)
def test_bad_input_is_named(model, messages, options, cause):
    with pytest.raises(plait.PlaitError, match=cause):
        model.chat(messages, **options)
