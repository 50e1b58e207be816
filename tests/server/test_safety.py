"""Who may call, what is refused, and what is never logged, read or fetched."""

import json
import socket

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from plait.cli import main
from plait.server.openai.completions import TextRequest
from tests.server.process import Server
from tests.tiny import CHATML

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
KEY = {"Authorization": "Bearer first-secret"}
TEMPLATE = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('System must come first') }}{% endfor %}"
    "{% if escape %}{{ messages.__class__.__mro__ }}{% endif %}"
    "{% if huge %}{{ 'x' * 10**10 }}{% endif %}"
    "{% generation %}{{ padding }}{% endgeneration %}"
) + CHATML


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my files")
    (folder / "keys").write_bytes(b"\xef\xbb\xbfsecond-secret\r\n\r\n")
    (folder / "template").write_text(TEMPLATE)
    flags = ["--api-key", "first-secret", "--api-key-file", folder / "keys", "--alias", "mine", "--max-body-mib", 1]
    flags += ["--allow-host", "Proxy.example:443", "--allow-origin", "https://app.example/", "-t", 1, "--jinja"]
    flags += ["--chat-template-file", folder / "template", "--chat-template-kwargs", '{"padding": "xxx"}', "-n", 3]
    with Server(tiny("llama").folder, *flags) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example", "Origin": "http://localhost.other.example"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_foreign_host_or_origin_is_refused(server, headers, status):
    answer = server.post(CHAT, HELLO, headers)
    assert (answer.status, server.get("/health", headers).status) == (status, status)
    assert "access-control-allow-origin" not in answer.headers


def test_flags_allow_a_host_and_an_origin(guarded):
    assert guarded.post(CHAT, HELLO, KEY | {"Host": "proxy.example"}).status == 200
    origin = {"Origin": "https://app.example"}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for answer in guarded.request("OPTIONS", CHAT, None, origin | asking), guarded.post(CHAT, HELLO, KEY | origin):
        assert (answer.status, answer.headers["access-control-allow-origin"]) == (200, "https://app.example")
    assert guarded.post(CHAT, HELLO, KEY | {"Origin": "https://other.example"}).status == 403


def test_keys(guarded):
    with pytest.raises(openai.AuthenticationError):
        guarded.openai.models.list()
    assert guarded.openai.with_options(api_key="first-secret").models.list().data[0].id == "mine"
    assert guarded.post(CHAT, HELLO, {"x-api-key": "second-secret"}).status == 200
    for headers in {}, {"x-api-key": ""}, {"Authorization": "Bearer é"}, {"Authorization": "Bearer first"}:
        assert guarded.post(CHAT, HELLO, headers).status == 401
    assert [guarded.get(path).status for path in ("/health", "/metrics", "/nowhere")] == [200, 401, 401]


@pytest.mark.parametrize(("flags", "count"), [([], 1), (["--no-api-key"], 0)])
def test_an_open_address_gets_a_key_unless_that_is_turned_off(tiny, monkeypatch, capsys, flags, count):
    served = []
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setattr("plait.server.access.is_loopback", lambda host: False)
    monkeypatch.setattr("plait.server.run.serve", lambda app, settings, listener: served.append(settings))
    assert main(["serve", str(tiny("llama").folder), "--port", "0", *flags]) == 0
    printed = capsys.readouterr().err
    assert len(served[0].keys) == count
    assert all(len(key) >= 32 and key in printed for key in served[0].keys)


def test_bad_flags_fail_in_one_line(server, capsys, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    for flags, cause in [
        (["--port", str(server.port)], "cannot listen"),
        (["--port", "70000"], "--port"),
        (["--api-key", ""], "empty"),
        (["--api-key", "k", "--no-api-key"], "--no-api-key"),
        (["--port", "0", "--allow-origin", "app.example"], "--allow-origin"),
    ]:
        assert main(["serve", "model.gguf", *flags]) != 0
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


def test_prompts_and_keys_are_not_logged(guarded):
    body = {"messages": [{"role": "user", "content": "private"}]}
    guarded.post(f"{CHAT}?private", body, KEY)
    guarded.post("/private", body, KEY)
    guarded.post(CHAT, body | {"private": 1}, KEY)
    guarded.post(CHAT, body, {"x-api-key": "private"})
    guarded.get("/health")
    assert f"POST {CHAT} 200" in guarded.log
    assert "private" not in guarded.log and "secret" not in guarded.log


def test_no_file_is_read_and_no_url_fetched(server, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"type": "integer"}')
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for url in path.as_uri(), f"http://127.0.0.1:{bait.getsockname()[1]}/":
            image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
            assert server.post(CHAT, HELLO | {"messages": image}).status == 400
            assert server.post(CHAT, HELLO | {"json_schema": {"$ref": url}}).status == 400
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_template_that_fails_is_a_400(guarded):
    late = {"messages": [*HELLO["messages"], {"role": "system", "content": "Be brief"}]}
    assert "System must come first" in guarded.post(CHAT, late, KEY).json["error"]["message"]
    for body in late, *(HELLO | {"chat_template_kwargs": {name: True}} for name in ("escape", "huge")):
        assert guarded.post(CHAT, body, KEY).status == 400


def test_flags_give_defaults_that_a_request_may_replace(guarded):
    def usage(**given):
        return guarded.post(CHAT, {"messages": HELLO["messages"], "ignore_eos": True} | given, KEY).json["usage"]

    default, own = usage(), usage(max_tokens=5, chat_template_kwargs={"padding": "x"})
    assert (default["completion_tokens"], own["completion_tokens"]) == (3, 5)
    assert default["prompt_tokens"] == own["prompt_tokens"] + 2


def test_a_large_body_is_refused_before_it_has_come(guarded):
    assert guarded.post(CHAT, b"", KEY | {"Content-Length": str(2**20 + 1)}).status == 413
    chunk = b"100001\r\n" + b" " * 0x100001 + b"\r\n"
    assert guarded.post(CHAT, chunk, KEY | {"Transfer-Encoding": "chunked"}).status == 413
    assert guarded.post(CHAT, json.dumps(HELLO).ljust(2**20).encode(), KEY).status == 200


def test_a_vast_prompt_is_refused_unread(server):
    text = "a " * 200_000
    for path, body in (CHAT, {"messages": [{"role": "user", "content": text}]}), ("/v1/completions", {"prompt": text}):
        error = server.post(path, body).json["error"]
        assert error["code"] == "context_length_exceeded" and "characters" in error["message"]


@pytest.mark.parametrize("body", [{"prompt": [None] * 1000}, {"stream_options": dict.fromkeys(map(str, range(1000)))}])
def test_a_thousand_mistakes_make_only_a_few_errors(body):
    with pytest.raises(ValidationError) as raised:
        TextRequest.model_validate(body)
    assert raised.value.error_count() < 10


def test_nesting_limit(server):
    def post(depth):
        return server.post(CHAT, f'{json.dumps(HELLO)[:-1]}, "metadata": {"[" * depth}{"]" * depth}}}'.encode())

    assert post(63).status == 200
    assert all("64 levels" in post(depth).json["error"]["message"] for depth in (64, 100_000))


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b'{"n": ' + b"9" * 5000 + b"}", b'{"\\ud800": 1}'])
def test_a_malformed_body_is_a_400(server, body):
    answer = server.post(CHAT, body)
    assert (answer.status, answer.json["error"]["type"]) == (400, "invalid_request_error")


def test_a_body_saved_on_windows_is_read(server):
    assert server.post(CHAT, json.dumps(HELLO, indent=1).replace("\n", "\r\n").encode("utf-8-sig")).status == 200


def test_unknown_routes_and_methods_get_the_error_shape(server):
    for path, status in ("/v1/nothing", 404), (CHAT, 405):
        answer = server.get(path)
        assert answer.status == status and path in answer.json["error"]["message"]


_WORDS = st.sampled_from(["role", "content", "type", "text", "user", "function", "name", "schema", "", "5", "\ud800"])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.just(10**400) | st.floats() | _WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=6,
)
_NAMES = (
    "messages tools tool_choice prompt input dimensions n seed stop logit_bias logprobs echo temperature samplers "
    "response_format json_schema regex grammar chat_template_kwargs stream_options dry_sequence_breakers"
)
_GOOD = {CHAT: HELLO, "/v1/completions": {"prompt": "a", "max_tokens": 2}, "/v1/embeddings": {"input": "a"}}


@settings(max_examples=400, derandomize=True, deadline=None)
@given(path=st.sampled_from(list(_GOOD)), name=st.sampled_from(_NAMES.split()), value=_VALUES)
def test_no_value_of_a_parameter_is_a_500(server, path, name, value):
    answer = server.post(path, _GOOD[path] | {name: value})
    assert answer.status in (200, 400), server.log[-2000:]
    assert ("error" in answer.json) == (answer.status == 400)
