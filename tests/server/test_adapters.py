"""The `lora` field and /lora-adapters, against the same adapters in Python."""

import numpy as np
import pytest

import plait
from tests.adapter_files import lora_tensors, write_control_vector, write_lora
from tests.server.process import Server
from tests.tiny import WIDTH

PROMPT, MESSAGES = [5, 6, 7, 8, 9], [{"role": "user", "content": "hi"}]
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
STARTED = [{"id": 0, "scale": 1.0}, {"id": 1, "scale": 0.5}]


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    folder, description = tmp_path_factory.mktemp("adapters"), tiny("llama").description
    return (
        write_lora(folder / "first.gguf", lora_tensors(description)),
        write_lora(folder / "second.gguf", lora_tensors(description, 1), invocation=[6, 7]),
        write_control_vector(folder / "vector.gguf", {1: np.linspace(-1, 1, WIDTH)}),
    )


@pytest.fixture(scope="module")
def adapted(serve, tiny, files):
    flags = ("--lora", files[0], "--lora-scaled", f"{files[1]}:0.5", "--control-vector", files[2])
    return serve(tiny("llama").folder, *flags)


@pytest.fixture(scope="module")
def local(tiny, files):
    """local(method, prompt, scales) calls the model with the server's adapters."""
    with plait.load(tiny("llama").folder, threads=1) as model:
        adapters = list(map(model.load_adapter, files))
        yield lambda method, prompt, scales, **options: getattr(model, method)(
            prompt, adapters=dict(zip(adapters, (*scales, 1), strict=True)), **options
        )


def complete(server, **fields):
    return server.post("/completion", {"prompt": PROMPT, "return_tokens": True, **GREEDY, **fields}).json["tokens"]


def test_a_request_chooses_its_loras(adapted, local):
    cases = [(None, (1, 0.5)), ([], (1, 0.5)), ([{"id": 1, "scale": 2}], (0, 2)), ([{"id": 0, "scale": 0}], (0, 0))]
    found = [complete(adapted, lora=lora) for lora, _ in cases]
    assert found == [local("generate", PROMPT, scales, **GREEDY).tokens for _, scales in cases]
    assert len(set(map(tuple, found))) == 3


def test_every_dialect_takes_the_field(adapted, local):
    expected = local("chat", MESSAGES, (-2, 0), **GREEDY).text
    assert expected != local("chat", MESSAGES, (1, 0.5), **GREEDY).text
    body = {"model": "m", "lora": [{"id": 0, "scale": -2}], **GREEDY}
    assert (
        adapted.post("/v1/chat/completions", body | {"messages": MESSAGES}).json["choices"][0]["message"]["content"]
        == expected
    )
    assert adapted.post("/v1/messages", body | {"messages": MESSAGES}).json["content"][0]["text"] == expected
    assert adapted.post("/v1/responses", body | {"input": MESSAGES}).json["output"][0]["content"][0]["text"] == expected


def test_embeddings_take_the_servers_scales(adapted, local):
    found = adapted.post("/embedding", {"content": PROMPT, "embd_normalize": -1}).json[0]["embedding"]
    assert np.array_equal(np.float32(found), local("embed", [PROMPT], (1, 0.5), normalize=False))


def test_the_scales_can_be_listed_and_set(adapted, local, files):
    listing = adapted.get("/lora-adapters")
    first, second = listing.json
    assert first == {"id": 0, "path": "first", "scale": 1.0, "task_name": "", "prompt_prefix": ""}
    assert second["alora_invocation_tokens"] == [6, 7] and str(files[0].parent) not in listing.text
    try:
        assert adapted.post("/lora-adapters", [{"id": 1, "scale": 3}]).json == {"success": True}
        assert [entry["scale"] for entry in adapted.get("/lora-adapters").json] == [0, 3]
        assert complete(adapted) == local("generate", PROMPT, (0, 3), **GREEDY).tokens
    finally:
        assert adapted.post("/lora-adapters", listing.json).status == 200
    assert adapted.get("/props").json["default_generation_settings"]["params"]["lora"] == STARTED


def test_a_bad_choice_is_refused_and_changes_nothing(adapted, files):
    for lora, cause in (
        ([{"id": 2, "scale": 1}], "the ids are 0 to 1"),
        ([{"id": -1, "scale": 1}], "id -1"),
        ([{"id": True, "scale": 1}], "id True"),
        ([{"path": str(files[0]), "scale": 1}], "id None"),
        ([{"id": 0}], "scale"),
        ([{"id": 0, "scale": float("nan")}], "scale"),
        ([{"id": 0, "scale": 1, "layers": [1]}], "layers"),
        ([{"id": 0, "scale": 1}] * 2, "twice"),
        (str(files[0]), "must be a list"),
        ({"id": 0, "scale": 1}, "must be a list"),
    ):
        for answer in adapted.post("/lora-adapters", lora), adapted.post("/completion", {"prompt": "x", "lora": lora}):
            assert answer.status == 400 and cause in answer.json["error"]["message"]
    assert adapted.post("/completion", {"prompt": "x", "adapters": {str(files[0]): 1}}).status == 400
    assert [entry["scale"] for entry in adapted.get("/lora-adapters").json] == [1, 0.5]


def test_loras_may_start_switched_off_and_the_routes_need_the_key(tiny, files):
    with Server(tiny("llama").folder, "--lora", files[0], "--lora-init-without-apply", "--api-key", "k") as server:
        assert server.get("/lora-adapters").status == server.post("/lora-adapters", STARTED[:1]).status == 401
        assert [entry["scale"] for entry in server.get("/lora-adapters", {"Authorization": "Bearer k"}).json] == [0]


def test_a_server_with_no_loras(server):
    assert server.get("/lora-adapters").json == []
    answer = server.post("/completion", {"prompt": "x", "lora": STARTED})
    assert answer.status == 400 and "--lora" in answer.text
