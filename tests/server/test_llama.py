import json
import math
import re
import shutil

import numpy as np
import pytest
import tokenizers

import plait

GREEDY = {"temperature": 0, "n_predict": 8}


@pytest.fixture(scope="module")
def model(tiny):
    with plait.load(tiny("llama").folder, quiet=True) as model:
        yield model


def complete(server, prompt, **fields):
    answer = server.post("/completion", {"prompt": prompt, **GREEDY, **fields})
    assert answer.status == 200, answer.text
    return answer.events if fields.get("stream") else answer.json


def refused(answer, cause):
    return answer.status == 400 and cause in answer.json["error"]["message"]


def test_a_completion_has_llama_servers_fields(server, model):
    expected = model.generate("Hi there", temperature=0, max_tokens=8)
    complete(server, "Hi there")
    found = complete(server, "Hi there", return_tokens=True, cache_prompt=True, id_slot=-1, logit_bias=[[2, False]])
    count = expected.usage.prompt_tokens
    wanted = {"content": expected.text, "tokens": expected.tokens, "prompt": "Hi there", "stop": True, "index": 0}
    wanted |= {"tokens_predicted": 8, "tokens_evaluated": count, "tokens_cached": count - 1}
    wanted |= {"stop_type": "limit", "stopping_word": "", "truncated": False}
    assert {name: found[name] for name in wanted} == wanted
    assert found["timings"]["predicted_n"] == 8
    again = server.post("/completions", {"prompt": "Hi there", **found["generation_settings"]}).json
    assert (again["content"], again["tokens"]) == (expected.text, [])


def test_each_way_of_stopping_is_named(server):
    word = complete(server, "x", grammar='root ::= "a\\nbcd"', stop=["bc"])
    assert [word[name] for name in ("content", "stop_type", "stopping_word")] == ["a\n", "word", "bc"]
    assert word["has_new_line"]
    end = complete(server, "x", logit_bias=[[2, 100]])
    assert (end["content"], end["stop_type"], end["tokens_predicted"]) == ("", "eos", 1)
    full = complete(server, [7] * 510, n_predict=-1, ignore_eos=True)
    assert (full["stop_type"], full["truncated"]) == ("limit", True)
    assert complete(server, "x", n_predict=0)["tokens_predicted"] == 0


def test_a_stream_joins_to_the_whole_answer(server):
    fields = {"n_probs": 3, "return_tokens": True}
    whole = complete(server, "Hi", **fields)
    *pieces, last = complete(server, "Hi", stream=True, timings_per_token=True, **fields)
    assert "".join(piece["content"] for piece in [*pieces, last]) == whole["content"]
    for name in "tokens", "completion_probabilities":
        assert [item for piece in pieces for item in piece[name]] == whole[name]
    assert [(piece["stop"], piece["tokens_predicted"]) for piece in pieces] == [(False, n + 1) for n in range(8)]
    assert last["stop"] and last["stop_type"] == "limit" and "timings" in pieces[0]


def test_n_probs_are_the_models(server, model):
    expected = model.generate("Hi", temperature=0, max_tokens=8, logprobs=2).logprobs
    found = complete(server, "Hi", n_probs=2)["completion_probabilities"]
    assert [(entry["id"], entry["logprob"], bytes(entry["bytes"])) for entry in found] == [
        (entry.token, entry.logprob, entry.bytes) for entry in expected
    ]
    assert [top["id"] for top in found[0]["top_logprobs"]] == [top.token for top in expected[0].top]


def test_a_prompt_mixes_text_ids_and_embedding_rows(server, model, tiny):
    tokens = model.tokenize("abcdef")
    rows = tiny("llama").model.get_input_embeddings().weight[tokens[3:5]].tolist()
    plain = complete(server, "abcdef", n_probs=1)
    mixed = complete(server, ["ab", tokens[2], {"embeddings": rows}, "f"], n_probs=1)
    assert mixed["completion_probabilities"] == plain["completion_probabilities"]
    assert mixed["tokens_evaluated"] == 6
    assert complete(server, ["abc", {"embeddings": rows}, "f"])["content"] == plain["content"]


def test_several_prompts_and_answers_come_as_a_list(server, model):
    prompts = ["one", model.tokenize("two"), {"prompt_string": "three"}]
    found = complete(server, prompts, n_cmpl=2)
    expected = [complete(server, text)["content"] for text in ("one", "two", "three") for _ in range(2)]
    assert [(answer["index"], answer["content"]) for answer in found] == list(enumerate(expected))
    ends = [event for event in complete(server, prompts, n_cmpl=2, stream=True) if event["stop"]]
    assert {end["index"]: end["prompt"] for end in ends} == {answer["index"]: answer["prompt"] for answer in found}


def test_response_fields(server):
    found = complete(server, "x", response_fields=["stop", "generation_settings/n_predict", "absent", "stop/x"])
    assert found == {"stop": True, "generation_settings/n_predict": 8}


def test_a_json_schema_is_enforced(server):
    assert json.loads(complete(server, "x", json_schema={"enum": [[1], [2]]}, n_predict=200)["content"]) in ([1], [2])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "no prompt"),
        ({"prompt": ""}, "empty"),
        ({"prompt": [1, 10**30]}, "prompt"),
        ({"prompt": [1, True]}, "a prompt is made of"),
        ({"prompt": [1, [2]]}, "a prompt is made of"),
        ({"prompt": 1.5}, "a prompt is made of"),
        ({"prompt": [1] * 513}, "513 tokens"),
        ({"prompt": {"embeddings": [1, 2]}}, "list of rows"),
        ({"prompt": {"embeddings": [[1, 2]]}}, "128"),
        ({"prompt": {"embeddings": [[1] * 128, [1]]}}, "embeddings"),
        ({"prompt": {"embeddings": [["1"] * 128]}}, "embeddings"),
        ({"prompt": {"embeddings": [[10**400] * 128]}}, "embeddings"),
        ({"prompt": {"embeddings": [[math.nan] * 128]}}, "finite"),
        ({"prompt": {"prompt_string": "x", "multimodal_data": ["AA=="]}}, "multimodal_data"),
        ({"n_probs": 101}, "100"),
        ({"post_sampling_probs": True}, "post_sampling_probs"),
        ({"dynatemp_range": 0.5}, "dynatemp_range"),
        ({"grammar": "root ::= x", "stream": True}, "x is not defined"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_completion_is_refused_by_name(server, fields, cause):
    answer = server.post("/completion", {"prompt": "x", **GREEDY, **fields})
    assert refused(answer, cause), answer.text


def test_infill(serve, server, tiny, tmp_path):
    body = {"input_prefix": "a<|im_end|>", "input_suffix": "c", "prompt": "b", **GREEDY}
    assert refused(server.post("/infill", body), "cannot infill")
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "coder")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    backend.add_special_tokens(["<|repo_name|>", "<|file_sep|>"])
    backend.save(str(folder / "tokenizer.json"))
    coder = serve(folder)
    found = coder.post("/infill", body | {"input_extra": [{"filename": "f.py", "text": "x"}]}).json
    assert found["prompt"] == (
        "<|repo_name|>myproject\n<|file_sep|>f.py\nx<|file_sep|>filename\n"
        "<|fim_prefix|>a<|im_end|>b<|fim_suffix|>c<|fim_middle|>"
    )
    # The marker in the user's code stays ten characters.
    assert found["tokens_evaluated"] == len(backend.encode(found["prompt"]).ids) + 9


def test_tokenize_and_detokenize(server, tiny):
    text = "the é<|im_end|>"
    ids = tokenizers.Tokenizer.from_file(str(tiny("llama").folder / "tokenizer.json")).encode(text).ids
    assert server.post("/tokenize", {"content": text}).json == {"tokens": ids}
    assert ids[-1] not in server.post("/tokenize", {"content": text, "parse_special": False}).json["tokens"]
    pieces = zip(ids, ["the", " ", [0xC3], [0xA9], "<|im_end|>"], strict=True)
    found = server.post("/tokenize", {"content": text, "with_pieces": True}).json["tokens"]
    assert found == [{"id": token, "piece": piece} for token, piece in pieces]
    assert server.post("/detokenize", {"tokens": ids}).json == {"content": text}
    assert refused(server.post("/detokenize", {"tokens": [320]}), "320")


def test_apply_template(server):
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    turn = "<|im_start|>user\nHi<|im_end|>\n"
    assert server.post("/apply-template", body).json == {"prompt": turn + "<|im_start|>assistant\n"}
    assert server.post("/apply-template", body | {"add_generation_prompt": False}).json == {"prompt": turn}
    assert refused(server.post("/apply-template", body | {"nonsense": 1}), "nonsense")


def test_props(server, model):
    found = server.get("/props").json
    assert (found["chat_template"], found["eos_token"]) == (model.template.source, "<|im_end|>")
    defaults = found["default_generation_settings"]
    assert (defaults["n_ctx"], defaults["params"]["top_k"], defaults["params"]["n_predict"]) == (512, 40, -1)
    assert not re.search(r"[/\\]", found["model_path"])


@pytest.mark.parametrize(("norm", "order", "size"), [(0, np.inf, 32760), (1, 1, 1), (2, 2, 1), (3, 3, 1)])
def test_embedding(server, model, norm, order, size):
    raw = model.embed(["a", "b c"], normalize=False)
    found = server.post("/embeddings", {"input": ["a", "b c"], "embd_normalize": norm}).json
    assert [item["index"] for item in found] == [0, 1]
    for item, vector in zip(found, raw, strict=True):
        np.testing.assert_allclose(item["embedding"], [vector / np.linalg.norm(vector, order) * size], rtol=1e-5)
    assert server.post("/embedding", {"content": "a", "embd_normalize": -1}).json[0]["embedding"] == [raw[0].tolist()]


def test_rerank(serve, server, tiny):
    folder, documents = tiny("bert-reranker").folder, ["a cat", "the dog", "42"]
    with plait.load(folder, quiet=True) as model:
        scores = model.rerank("pet", documents).tolist()
        tokens = sum(len(model.tokenizer.encode_pair("pet", text)[0]) for text in documents)
    ranked = sorted(enumerate(scores), key=lambda item: -item[1])
    reranker = serve(folder)
    for path in "/rerank", "/reranking", "/v1/rerank", "/v1/reranking":
        jina = reranker.post(path, {"query": {"text": "pet"}, "documents": documents, "top_n": 2}).json
        assert jina["results"] == [{"index": index, "relevance_score": score} for index, score in ranked[:2]]
        assert jina["usage"]["prompt_tokens"] == tokens
    tei = reranker.post("/rerank", {"query": "pet", "texts": documents, "return_text": True}).json
    assert tei == [{"index": index, "score": score, "text": documents[index]} for index, score in ranked]

    assert refused(reranker.post("/rerank", {"query": "pet"}), "documents or texts")
    assert refused(reranker.post("/rerank", {"query": "pet", "texts": []}), "number of documents")
    assert refused(reranker.post("/rerank", {"query": "pet", "texts": [{"text": "", "image": "AA=="}]}), "image")
    assert refused(reranker.post("/rerank", {"query": "pet", "texts": ["a " * 600]}), "the limit is")
    assert reranker.post("/rerank", {"query": "pet", "texts": ["a " * 600], "truncate": True}).status == 200
    assert refused(reranker.post("/completion", {"prompt": "x"}), "cannot generate")
    assert reranker.get("/props").json["chat_template"] == ""
    assert refused(server.post("/rerank", {"query": "pet", "texts": documents}), "not a reranker")
