"""/v1/messages, through Anthropic's own client."""

import re
from typing import Literal

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ASK = {"model": "claude-sonnet-4-5", "max_tokens": 12, "messages": QUESTION}
GREEDY = {"extra_body": {"temperature": 0}}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"name": name, "description": f"A city's {name}.", "input_schema": SCHEMA} for name in ("weather", "time")]


def client(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=120)


@pytest.fixture(params=["whole", "streamed"])
def ask(request):
    def send(server, **given):
        body = ASK | GREEDY | given
        if request.param == "whole":
            return Message.model_validate(client(server).messages.with_raw_response.create(**body).http_response.json())
        with client(server).messages.stream(**body) as stream:
            return stream.get_final_message()

    return send


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_the_answer_is_that_of_chat_completions(ask, smol):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    extra = {"temperature": 0, "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
    message = ask(smol, system=system, metadata={"user_id": "me"}, service_tier="auto", max_tokens=40, extra_body=extra)
    same = smol.openai.chat.completions.create(
        model="any", messages=[{"role": "system", "content": "Be brief."}, *QUESTION], temperature=0, max_tokens=40
    )
    assert [block.text for block in message.content] == [same.choices[0].message.content]
    assert "Paris" in message.content[0].text
    assert (message.stop_reason, message.stop_sequence) == ("end_turn", None)
    assert prompt_tokens(message.usage) == same.usage.prompt_tokens
    assert message.usage.output_tokens == same.usage.completion_tokens


def test_endings(ask, smol, server):
    message = ask(smol, stop_sequences=["never", "Paris"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "Paris")
    assert message.content[0].text == "The capital of France is "
    assert [block.text for block in ask(smol, stop_sequences=["The"]).content] == [""]
    message = ask(smol, max_tokens=2)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 2)
    assert ask(server, max_tokens=999, extra_body={"ignore_eos": True}).stop_reason == "model_context_window_exceeded"


def test_a_last_assistant_message_is_continued(ask, smol):
    message = ask(smol, messages=[*QUESTION, {"role": "assistant", "content": "The capital of France is"}])
    assert message.content[0].text.startswith(" Paris")


def test_a_changing_billing_note_does_not_spoil_the_cache(ask, server):
    def system(stamp):
        texts = (f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};", "Be good. " * 20)
        return [{"type": "text", "text": text} for text in texts]

    first, second = (ask(server, system=system(stamp)).usage for stamp in ("aaaaa", "bbbbb"))
    counted = client(server).messages.count_tokens(model="any", messages=QUESTION, system="Be good. " * 20)
    assert prompt_tokens(first) == prompt_tokens(second) == counted.input_tokens
    assert second.cache_read_input_tokens > second.input_tokens


def test_structured_output(smol):
    class Answer(BaseModel):
        city: Literal["Paris", "Rome"]

    message = client(smol).messages.parse(**ASK | GREEDY | {"max_tokens": 40}, output_format=Answer)
    assert message.parsed_output == Answer(city="Paris")


def test_a_tool_is_called_and_its_result_is_read(ask, smol):
    choice = {"type": "tool", "name": "time", "disable_parallel_tool_use": True}
    message = ask(smol, tools=TOOLS, tool_choice=choice, max_tokens=60)
    (call,) = message.content
    assert (message.stop_reason, call.type, call.name) == ("tool_use", "tool_use", "time")
    assert call.input in ({"city": "Paris"}, {"city": "Zürich"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "noon"}]}
    after = [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    message = ask(smol, tools=TOOLS, tool_choice={"type": "none"}, messages=QUESTION + after)
    function = {"name": call.name, "arguments": call.input}
    after = [
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": call.id, "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": call.id, "content": "noon"},
    ]
    tools = [
        {"type": "function", "function": {"name": t["name"], "description": t["description"], "parameters": SCHEMA}}
        for t in TOOLS
    ]
    same = smol.openai.chat.completions.create(
        model="any", messages=QUESTION + after, tools=tools, tool_choice="none", temperature=0, max_tokens=12
    )
    assert [block.text for block in message.content] == [same.choices[0].message.content]
    assert prompt_tokens(message.usage) == same.usage.prompt_tokens


def test_any_means_some_tool(smol):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    message = client(smol).messages.create(**ASK | GREEDY | {"max_tokens": 60}, tools=TOOLS, tool_choice=choice)
    assert [block.type for block in message.content] == ["tool_use"]


def test_thinking(ask, thinker):
    endless = {"extra_body": {"temperature": 0, "ignore_eos": True}, "max_tokens": 30}
    thought, said = ask(thinker, thinking={"type": "enabled", "budget_tokens": 6}, **endless).content
    assert (thought.type, said.type) == ("thinking", "text")
    assert thought.thinking and "</think>" not in thought.thinking + said.text

    hidden = ask(thinker, thinking={"type": "enabled", "budget_tokens": 6, "display": "omitted"}, **endless).content
    assert (hidden[0].thinking, hidden[1].text) == ("", said.text)
    assert [block.type for block in ask(thinker, thinking={"type": "disabled"}, **endless).content] == ["text"]
    assert [block.type for block in ask(thinker, thinking={"type": "adaptive"}, **endless).content] == ["thinking"]

    def count(*content):
        messages = [*QUESTION, {"role": "assistant", "content": content}, *QUESTION]
        return client(thinker).messages.count_tokens(model="any", messages=messages).input_tokens

    assert count(thought, said) > count(said)


def test_the_events_come_in_order(thinker):
    body = ASK | {"stream": True, "max_tokens": 30, "ignore_eos": True, "temperature": 0}
    answer = thinker.post("/v1/messages?beta=true", body | {"thinking": {"type": "enabled", "budget_tokens": 6}})
    events = [TypeAdapter(RawMessageStreamEvent).validate_python(event) for event in answer.events]
    assert re.findall(r"^event: (.*)$", answer.text, re.MULTILINE) == [event.type for event in events]
    order = " ".join(event.type.removeprefix("content_block_") + str(getattr(event, "index", "")) for event in events)
    assert re.fullmatch("message_start start0 (delta0 )+stop0 start1 (delta1 )+stop1 message_delta message_stop", order)
    assert events[0].message.usage.input_tokens == events[-2].usage.input_tokens


def test_a_prompt_past_the_context_is_counted_but_not_run(server):
    messages = [{"role": "user", "content": "word " * 600}]
    assert client(server).messages.count_tokens(model="any", messages=messages).input_tokens > 512
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client(server).messages.create(**ASK | {"messages": messages}, stream=True)


def saying(block, role="user"):
    return {"messages": [{"role": role, "content": [block]}]}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        (saying({"type": "image", "source": {"type": "base64", "data": ""}}), "image"),
        (saying({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "document"}]}), "document"),
        (saying({"type": "tool_use", "id": "a", "name": "b", "input": {}}), "tool_use"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "absent"}}, "absent"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "clear_tool_uses"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"stop_sequences": [""]}, "stop"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": 2}, "n: "),
    ],
)
def test_refusals_name_their_cause(server, change, named):
    answer = server.post("/v1/messages", ASK | change)
    assert (answer.status, answer.json["type"], answer.json["error"]["type"]) == (400, "error", "invalid_request_error")
    assert named in answer.json["error"]["message"]


def test_the_key_is_read_from_this_dialects_header(serve, tiny):
    server = serve(tiny("llama").folder, "--api-key", "right", "--alias", "guarded")
    assert client(server, "right").messages.create(**ASK).usage.output_tokens
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client(server, "wrong").messages.create(**ASK)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "authentication_error")
