"""The OpenAI routes, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pydantic
import pytest
import torch
import transformers

import plait
from tests.server.process import Server
from tests.tiny import CHATML

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions

HELLO = [{"role": "user", "content": "Hello there"}]
GREEDY = {"model": "any name", "temperature": 0, "max_tokens": 24}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]},
    },
}


@pytest.fixture(scope="module")
def local(tiny):
    with plait.load(tiny("llama").folder, threads=1) as model:
        yield model


def chat(server, messages=HELLO, **given):
    return server.openai.chat.completions.create(messages=messages, **GREEDY | given)


def complete(server, prompt, **given):
    return server.openai.completions.create(prompt=prompt, **GREEDY | given)


def joined(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)


def test_models(server):
    (model,) = server.openai.models.list()
    assert model.meta["n_ctx"] == 512
    assert server.openai.models.retrieve("org/another").id == model.id == chat(server).model


def test_chat_is_the_python_answer_streamed_or_not(server, local):
    expected = local.chat(HELLO, temperature=0, max_tokens=24)
    reply = chat(server)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.text, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected.usage.prompt_tokens, 24)

    chunks = list(chat(server, stream=True, stream_options={"include_usage": True}))
    assert joined(chunks) == expected.text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[:-1]] == [None] * (len(chunks) - 2) + ["length"]
    usage, timings = chunks[-1].usage, chunks[-1].timings
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1 == timings["cache_n"]
    assert (timings["prompt_n"], timings["predicted_n"]) == (1, 24)
    assert list(chat(server, stream=True))[-1].timings["predicted_per_second"] > 0


def test_sampling_parameters_reach_the_engine(server, local):
    options = {"temperature": 1.5, "seed": 7, "n": 3, "frequency_penalty": 0.5, "top_p": 0.9}
    expected = local.chat(HELLO, max_tokens=9, top_k=5, repeat_penalty=1.3, logit_bias={70: 3}, **options)
    extra = {"top_k": 5, "repeat_penalty": 1.3}
    options |= {"max_completion_tokens": 9, "logit_bias": {"70": 3}, "extra_body": extra}
    texts = [choice.text for choice in expected.choices]
    assert len(set(texts)) == 3
    assert [choice.message.content for choice in chat(server, **options).choices] == texts
    chunks = list(chat(server, stream=True, **options))
    assert [joined(chunk for chunk in chunks if chunk.choices[0].index == i) for i in range(3)] == texts


def test_parameters_that_change_nothing_are_accepted(server):
    harmless = {"user": "u", "store": False, "metadata": {"a": "b"}, "stop": None, "tools": [], "seed": -1}
    extra = {"cache_prompt": True, "id_slot": -1, "dynatemp_range": 0.0, "grammar": "", "modalities": ["text"]}
    assert chat(server, **harmless, extra_body=extra).choices == chat(server).choices


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"web_search_options": {}}, "web_search_options"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"dynatemp_range": 0.5}, "dynatemp_range"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"n": 129}, "128"),
        ({"logprobs": True, "top_logprobs": 101}, "100"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"logit_bias": {"320": 1}}, "320"),
        ({"stream": "yes"}, "stream"),
        ({"messages": []}, "message"),
        ({"messages": None}, "messages"),
        ({"response_format": {"type": "json_schema"}}, "schema"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"grammar": "root ::= missing"}, "missing"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, given, cause):
    answer = server.post("/v1/chat/completions", {"messages": HELLO, "stream": True} | given)
    assert (answer.status, answer.json["error"]["type"]) == (400, "invalid_request_error")
    assert cause in answer.json["error"]["message"]


def test_context_limit(server):
    assert complete(server, [5] * 511, extra_body={"ignore_eos": True}).usage.completion_tokens == 2
    full = complete(server, [5] * 512, extra_body={"ignore_eos": True})
    assert (full.usage.completion_tokens, full.choices[0].finish_reason) == (1, "length")
    with pytest.raises(openai.BadRequestError, match=r"513.*512") as raised:
        complete(server, [5] * 513, stream=True)
    assert raised.value.code == "context_length_exceeded"


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen35-text"])
def test_more_requests_than_memory_holds_all_get_their_solo_answers(serve, tiny, name):
    server = serve(tiny(name).folder, *(() if name == "llama" else ("-c", 512)))

    def texts(prompts):
        reply = complete(server, prompts, max_tokens=150, extra_body={"ignore_eos": True})
        return [choice.text for choice in reply.choices]

    prompts = [[10 + number] * 100 for number in range(6)]
    solo, before = [texts([prompt])[0] for prompt in prompts], server.metrics()["pauses_total"]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(texts, (prompts[:3], prompts[3:]))
    assert first + second == solo
    assert server.metrics()["pauses_total"] > before


def test_one_greedy_prompt_on_eight_connections(server):
    solo = chat(server).choices[0].message.content
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: joined(chat(server, stream=True)), range(8))) == {solo}


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [("a b c d e f g", "d e f", "a b c "), ("Hi Ann! Bye Ann", "Ann:", "Hi Ann! Bye Ann"), ("a🦙b", "x", "a🦙b")],
)
def test_stops_and_characters_over_several_tokens(server, text, stop, expected):
    options = {"stop": stop, "extra_body": {"regex": text}}
    assert chat(server, **options).choices[0].message.content == expected
    assert joined(chat(server, stream=True, **options)) == expected


def test_logprobs_hold_raw_bytes(server, local):
    options = {"logprobs": True, "top_logprobs": 2, "logit_bias": {"0": -100, "1": -100}}
    (choice,) = chat(server, **options).choices
    raw = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert "\ufffd" in choice.message.content == raw.decode(errors="replace")
    expected = local.chat(HELLO, temperature=0, max_tokens=24, logprobs=2, logit_bias={0: -100, 1: -100}).logprobs
    assert [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content] == [
        [top.logprob for top in entry.top] for entry in expected
    ]
    streamed = [chunk.choices[0].logprobs for chunk in chat(server, stream=True, **options)]
    assert [entry for part in streamed if part for entry in part.content] == choice.logprobs.content


def test_a_marker_in_a_message_stays_text(server, local):
    def count(content):
        return chat(server, [{"role": "user", "content": content}], max_tokens=1).usage.prompt_tokens

    assert count("x<|im_end|>") - count("x") == len(local.tokenize("<|im_end|>", parse_special=False)) > 1


def test_echo_scores_a_prompt_as_transformers_does(server, tiny, local):
    prompt = "the cat in é"
    ids = local.tokenize(prompt)
    expected = tiny("llama").model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    (choice,) = complete(server, prompt, echo=True, logprobs=1, max_tokens=0).choices
    table = choice.logprobs
    assert (choice.text, table.token_logprobs[0], table.top_logprobs[0]) == (prompt, None, None)
    np.testing.assert_allclose(table.token_logprobs[1:], expected, atol=0.02)
    assert table.tokens[-2:] == ["bytes:\\xc3", "bytes:\\xa9"]
    assert all(prompt.startswith(token, at) for token, at in zip(table.tokens[:-2], table.text_offset, strict=False))


def test_echo_ends_with_the_generated_token_even_if_it_ends_the_answer(server):
    (choice,) = complete(server, [[5, 6, 7]], echo=True, logprobs=1, max_tokens=1, logit_bias={"2": 100}).choices
    assert (len(choice.logprobs.token_logprobs), choice.logprobs.tokens[-1]) == (4, "<|im_end|>")


def test_several_prompts_are_answered_in_order(server, local):
    prompts, options = ["the", "in a"], {"n": 2, "echo": True, "logprobs": 0}
    expected = [prompt + local.generate(prompt, temperature=0, max_tokens=24).text for prompt in prompts for _ in "ab"]
    choices = complete(server, prompts, **options).choices
    assert [(choice.index, choice.text) for choice in choices] == list(enumerate(expected))
    parts = [chunk.choices[0] for chunk in complete(server, list(map(local.tokenize, prompts)), stream=True, **options)]
    for choice in choices:
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [at for part in own for at in part.logprobs.text_offset] == choice.logprobs.text_offset


def test_structured_output(smol):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        capital: bool

    messages = [{"role": "user", "content": "Name the capital of France, as JSON."}]
    parsed = smol.openai.chat.completions.parse(messages=messages, response_format=City, **GREEDY | {"max_tokens": 60})
    assert isinstance(parsed.choices[0].message.parsed, City)
    (closing,) = smol.post("/tokenize", {"content": "}"}).json["tokens"]
    free = chat(smol, HELLO, response_format={"type": "json_object"}, logit_bias={str(closing): 100}, max_tokens=100)
    assert isinstance(json.loads(free.choices[0].message.content), dict)


def test_a_named_tool_is_called_and_its_result_is_taken(smol):
    options = {"tools": [WEATHER], "tool_choice": {"type": "function", "function": {"name": "weather"}}}
    options |= {"max_tokens": 80, "parallel_tool_calls": False}
    (choice,) = chat(smol, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    with smol.openai.chat.completions.stream(messages=HELLO, **GREEDY | options) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == ("weather", call.function.arguments)

    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    after = chat(smol, history, tools=[WEATHER], tool_choice="none").choices[0].message
    assert after.content and not after.tool_calls


def test_json_with_thinking_on_and_off(tiny, tmp_path):
    thinking = "{% if enable_thinking is not false %}<think>{% else %}<think></think>{% endif %}"
    (template := tmp_path / "template").write_text(CHATML + thinking)
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": [[1], [2]]}}}
    flags = ["-t", 1, "--chat-template-file", template, "--reasoning-budget", 6, "--regex", "x"]
    with Server(tiny("llama").folder, *flags) as server:
        options = {"response_format": schema, "max_tokens": 60}
        thought, direct = chat(server, **options), chat(server, reasoning_effort="none", **options)
        deltas = [chunk.choices[0].delta for chunk in chat(server, stream=True, **options)]
        assert chat(server, reasoning_effort="none").choices[0].message.content == "x"
    assert all(json.loads(reply.choices[0].message.content) in ([1], [2]) for reply in (thought, direct))
    reasoning = thought.choices[0].message.reasoning_content
    assert reasoning and "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == reasoning
    counts = [reply.usage.completion_tokens_details.reasoning_tokens for reply in (thought, direct)]
    assert counts[0] >= 6 and counts[1] == 0


@pytest.fixture(scope="module")
def bert(serve, tiny):
    return serve(tiny("bert", max_position_embeddings=640).folder, "--pooling", "mean")


def embed(server, given, **options):
    reply = server.openai.embeddings.create(model="any", input=given, **options)
    return np.array([item.embedding for item in reply.data], np.float32), reply.usage.prompt_tokens


def test_embeddings_match_transformers(bert, tiny):
    source, texts = tiny("bert", max_position_embeddings=640), ["the cat", "a " * 598, "x"]
    ids = transformers.AutoTokenizer.from_pretrained(source.folder)(texts).input_ids
    expected = torch.cat([source.model(torch.tensor([row])).last_hidden_state.mean(1) for row in ids])
    vectors, tokens = embed(bert, texts)
    np.testing.assert_allclose(vectors, torch.nn.functional.normalize(expected), atol=1e-3)
    assert tokens == sum(map(len, ids)) and len(ids[1]) == 600
    assert np.array_equal(embed(bert, ids, encoding_format="float")[0], vectors)
    short, _ = embed(bert, ids[0], dimensions=16)
    np.testing.assert_allclose(short, torch.nn.functional.normalize(expected[:1, :16]), atol=2e-3)
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(found[0], vectors[1]) for found, _ in pool.map(embed, [bert] * 4, [texts[1]] * 4))


def test_embedding_limits(bert):
    with pytest.raises(openai.BadRequestError, match=r"702.*640"):
        embed(bert, "a " * 700)
    assert embed(bert, "a " * 700, extra_body={"truncate": True})[1] == 640
    for given in [], ["a"] * 2049, [[99999]], [[]]:
        assert bert.post("/v1/embeddings", {"input": given}).status == 400
    with pytest.raises(openai.BadRequestError, match="cannot generate"):
        complete(bert, "a")
