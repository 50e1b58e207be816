"""/v1/responses, through OpenAI's own client."""

import json
import re
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

QUESTION = "What is the capital of France?"
USER = {"role": "user", "content": QUESTION}
ASK = {"model": "gpt-5", "input": QUESTION, "temperature": 0, "max_output_tokens": 60}


class Place(BaseModel):
    city: Literal["Paris", "Zürich"]


FUNCTIONS = [openai.pydantic_function_tool(Place, name=name)["function"] for name in ("weather", "time")]
TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
ONE_CALL = {"tools": TOOLS, "parallel_tool_calls": False}


@pytest.fixture(params=["whole", "streamed"])
def ask(request):
    def send(server, **given):
        responses = server.openai.responses
        if request.param == "whole":
            return Response.model_validate(responses.with_raw_response.create(**ASK | given).http_response.json())
        with responses.stream(**ASK | given) as stream:
            *events, last = stream
        assert last.type == f"response.{last.response.status}"
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == last.response.output_text
        return last.response

    return send


def chat(server, messages, **given):
    return server.openai.chat.completions.create(model="any", messages=messages, temperature=0, **given)


def test_the_answer_is_that_of_chat_completions(ask, smol):
    same = chat(smol, [{"role": "system", "content": "Be brief.\n\nBe kind."}, USER], logprobs=True, top_logprobs=2)
    response = ask(
        smol,
        instructions="Be brief.",
        input=[
            {"role": "developer", "content": "Be kind."},
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        ],
        store=True,
        metadata={"a": "b"},
        prompt_cache_key="c",
        include=["reasoning.encrypted_content", "message.output_text.logprobs"],
        top_logprobs=2,
    )
    assert "Paris" in response.output_text
    assert response.output_text == same.choices[0].message.content
    assert (response.status, response.metadata, response.instructions) == ("completed", {"a": "b"}, "Be brief.")
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (same.usage.prompt_tokens, same.usage.completion_tokens)
    assert 0 < usage.input_tokens_details.cached_tokens < usage.input_tokens
    scores = [(entry.token, entry.logprob, len(entry.top_logprobs)) for entry in response.output[0].content[0].logprobs]
    assert scores == [(entry.token, entry.logprob, 2) for entry in same.choices[0].logprobs.content]


def test_an_answer_that_is_cut_short_is_incomplete(ask, smol):
    response = ask(smol, max_output_tokens=2)
    assert (response.status, response.output[0].status, response.usage.output_tokens) == ("incomplete", "incomplete", 2)
    assert response.incomplete_details.reason == "max_output_tokens"


def test_structured_output(smol):
    assert smol.openai.responses.parse(**ASK, text_format=Place).output_parsed == Place(city="Paris")
    with smol.openai.responses.stream(**ASK, text_format=Place) as stream:
        assert stream.get_final_response().output_parsed == Place(city="Paris")
    as_json = smol.openai.responses.create(**ASK | {"max_output_tokens": 3}, text={"format": {"type": "json_object"}})
    assert as_json.output_text.startswith("{")


def test_a_tool_is_called_and_its_result_is_read(ask, smol):
    (call,) = ask(smol, **ONE_CALL, tool_choice={"type": "function", "name": "time"}).output
    assert (call.type, call.name, call.status) == ("function_call", "time", "completed")
    Place.model_validate_json(call.arguments)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "noon"}
    response = ask(smol, tools=TOOLS, tool_choice="none", input=[USER, call, result], max_output_tokens=12)
    made = {"id": call.call_id, "type": "function", "function": {"name": "time", "arguments": call.arguments}}
    after = [
        {"role": "assistant", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": made["id"], "content": "noon"},
    ]
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    same = chat(smol, [USER, *after], tools=tools, tool_choice="none", max_tokens=12)
    assert (response.output_text, response.usage.input_tokens) == (
        same.choices[0].message.content,
        same.usage.prompt_tokens,
    )


@pytest.mark.parametrize("name", ["weather", "time"])
def test_only_an_allowed_tool_is_called(smol, name):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": name}]}
    assert [call.name for call in smol.openai.responses.create(**ASK, **ONE_CALL, tool_choice=choice).output] == [name]


def test_reasoning(ask, thinker):
    endless = {"extra_body": {"ignore_eos": True}, "max_output_tokens": 8}
    response = ask(thinker, reasoning={"effort": "high", "summary": "auto"}, **endless)
    (thought,) = response.output
    assert thought.type == "reasoning" and thought.content[0].text
    assert response.usage.output_tokens_details.reasoning_tokens == 8
    (said,) = ask(thinker, reasoning={"effort": "none"}, **endless).output
    assert said.type == "message"

    def count(*items):
        return thinker.openai.responses.input_tokens.count(model="any", input=[USER, *items, USER]).input_tokens

    assert count(thought, said) > count(said)


def test_a_last_assistant_message_is_not_continued(server):
    messages = [USER, {"role": "assistant", "content": "It is"}]
    closed = server.openai.responses.create(**ASK | {"input": messages, "max_output_tokens": 1})
    assert closed.usage.input_tokens > chat(server, messages, max_tokens=1).usage.prompt_tokens


@pytest.mark.parametrize(
    ("change", "middle"),
    [
        ({}, "content_part.added (output_text.delta )+output_text.done content_part.done"),
        (ONE_CALL | {"tool_choice": "required"}, "function_call_arguments.delta function_call_arguments.done"),
    ],
)
def test_the_events_come_in_order(smol, change, middle):
    answer = smol.post("/v1/responses", ASK | change | {"stream": True})
    events = [TypeAdapter(ResponseStreamEvent).validate_python(event) for event in answer.events]
    assert re.findall(r"^event: (.*)$", answer.text, re.MULTILINE) == [event.type for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    order = " ".join(event.type.removeprefix("response.") for event in events)
    assert re.fullmatch(f"created in_progress output_item.added {middle} output_item.done completed", order)
    assert events[0].response.output == []
    assert events[-1].response.output == [events[-2].item]
    assert {event.item_id for event in events[3:-2]} == {events[2].item.id}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"input": []}, "input"),
        ({"input": [7]}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "base64"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": "word " * 600}, "context_length_exceeded"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "stores nothing"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": TOOLS, "tool_choice": "always"}, "tool_choice"),
        ({"text": {"verbosity": "low"}}, "verbosity"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "schema"),
        ({"top_logprobs": -1}, "log-probabilities"),
    ],
)
def test_refusals_name_their_cause(server, change, named):
    answer = server.post("/v1/responses", ASK | change)
    assert (answer.status, answer.json["error"]["type"]) == (400, "invalid_request_error")
    assert named in json.dumps(answer.json["error"])
