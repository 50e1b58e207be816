"""Bodies as widely used clients send them, and models that cannot answer on every route."""

import json
import shutil

import pytest
import tokenizers

from tests.tiny import CHATML

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hi"}]
SEEDED = {"messages": HELLO, "seed": 1, "max_tokens": 12}
BOS = "<|endoftext|>"


def edited(tiny, folder, change):
    """A copy of the tiny llama, with a change to its tokenizer."""
    shutil.copytree(tiny("llama").folder, folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    change(backend)
    backend.save(str(folder / "tokenizer.json"))
    return folder


def message(server, **fields):
    answer = server.post(CHAT, SEEDED | fields)
    assert answer.status == 200, answer.text
    return answer.json["choices"][0]["message"]


@pytest.fixture(scope="module")
def coder(serve, tiny, tmp_path_factory):
    """A base model: it has tokens for infilling and no chat template."""
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    folder = edited(tiny, tmp_path_factory.mktemp("base") / "model", lambda backend: backend.add_tokens(markers))
    (folder / "chat_template.jinja").unlink()
    return serve(folder)


def test_llama_vim(coder):
    common = {"input_extra": [{"text": "x\n", "time": [1, 2], "filename": "a.py"}], "id_slot": 0, "cache_prompt": True}
    common |= {"input_prefix": "", "input_suffix": "", "prompt": "", "stream": False, "t_max_prompt_ms": 1}
    warming = {"n_predict": 0, "temperature": 0.0, "samplers": [], "t_max_predict_ms": 1, "response_fields": [""]}
    assert coder.post("/infill", common | warming).json == {}
    asking = {"n_predict": 128, "n_indent": 2, "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"]}
    asking |= {"stop": [], "n_cmpl": 1, "t_max_predict_ms": 60_000, "response_fields": ["content", "stop_type"]}
    block = {"grammar": 'root ::= "a\\n  b\\n c\\n  d"'}
    assert coder.post("/infill", common | asking | block).json == {"content": "a\n  b\n ", "stop_type": "limit"}
    assert coder.post("/infill", common | asking | block | {"t_max_predict_ms": 1e-6}).json["content"] == "a\n"
    # A random model is never sure enough of any text.
    assert coder.post("/infill", common | asking).json == {"content": "", "stop_type": "eos"}
    for endless in ({"ignore_eos": True}, {"logit_bias": [[2, False]]}):
        assert coder.post("/infill", common | asking | endless | {"n_predict": 3}).json["stop_type"] == "limit"


@pytest.mark.parametrize(
    "fields",
    [
        {"samplers": "edkypmxt", "dynatemp_range": 0, "dynatemp_exponent": 1, "dry_penalty_last_n": -1},
        {"samplers": ["top_k", "tfs_z", "typical_p", "top-p", "min_p", "temperature"], "n_probs": 0, "image_data": []},
        {"reasoning_format": "none", "stop": [None], "sse_ping_interval": 1, "speculative.type": "none"},
        {"chat_id": "a", "stream_response": True, "num_ctx": 2048, "num_keep": 24, "tool_servers": []},
    ],
    ids=["llama-server's page", "an older page", "a newer page", "Open WebUI"],
)
def test_what_chat_pages_send_gives_the_plain_answer(server, fields):
    assert message(server, **fields) == message(server)


def test_samplers_switch_off_what_they_leave_out(server):
    assert message(server, samplers="t", top_k=1) == message(server, top_k=0, top_p=1, min_p=0) != message(server)
    for wrong in ("kz", 7, [[]], ["top_k", "top_k"], ["infill"], ["top_k", "penalties"]):
        answer = server.post(CHAT, SEEDED | {"samplers": wrong, "repeat_penalty": 1.1})
        assert answer.status == 400 and "samplers" in answer.json["error"]["message"]


def test_reasoning_may_be_left_in_the_text(thinker):
    parsed = message(thinker)
    assert message(thinker, reasoning_format="none")["content"].strip() == parsed["reasoning_content"].strip() != ""
    assert thinker.post(CHAT, SEEDED | {"reasoning_format": "none", "reasoning_budget_tokens": 2}).status == 400


def test_a_final_message_is_continued_on_request(server):
    messages = [*HELLO, {"role": "assistant", "content": "So"}]
    continued = message(server, messages=messages, add_generation_prompt=False, continue_final_message=True)
    assert continued == message(server, messages=messages)
    assert continued != message(server, messages=messages, add_generation_prompt=False)


@pytest.mark.parametrize("vocabulary_adds", [True, False])
def test_a_chat_has_exactly_one_bos(serve, server, tiny, tmp_path, vocabulary_adds):
    def change(backend):
        if vocabulary_adds:
            backend.post_processor = tokenizers.processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])

    folder = edited(tiny, tmp_path / "model", change)
    (folder / "chat_template.jinja").write_text(BOS + CHATML)
    own = serve(folder)
    assert own.post("/tokenize", {"content": "", "add_special": True}).json["tokens"] == [0] * vocabulary_adds
    with_bos, without = (each.post(CHAT, SEEDED).json["usage"]["prompt_tokens"] for each in (own, server))
    assert with_bos == without + 1


def test_a_parameter_that_may_be_null(smol):
    schema = {"type": "object", "properties": {"a": {"type": ["string", "null"], "maxLength": 3}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    assert '"null"' in smol.post("/apply-template", {"messages": HELLO, "tools": tools}).json["prompt"]
    (call,) = message(smol, tools=tools, tool_choice="required", parallel_tool_calls=False, max_tokens=80)["tool_calls"]
    assert isinstance(json.loads(call["function"]["arguments"])["a"], str | None)


def test_a_model_says_why_it_cannot_answer_on_a_route(serve, tiny, coder):
    encoder = serve(tiny("bert", max_position_embeddings=640).folder, "--pooling", "mean")
    chats = dict.fromkeys((CHAT, "/v1/messages", "/v1/messages/count_tokens", "/apply-template"), SEEDED)
    chats["/v1/responses"] = {"input": "Hi"}
    texts = {path: {"prompt": "Hi", "max_tokens": 1} for path in ("/completion", "/v1/completions")}
    for server, bodies, cause in ((encoder, chats | texts, "cannot generate"), (coder, chats, "--chat-template-file")):
        for path, body in bodies.items():
            answer = server.post(path, body)
            assert answer.status == 400 and cause in answer.json["error"]["message"], path
        assert {server.get(path).status for path in ("/props", "/metrics", "/v1/models", "/")} == {200}
    assert encoder.post("/embedding", {"input": "Hi", "encoding_format": "float"}).status == 200
    assert {coder.post(path, body).status for path, body in texts.items()} == {200}
