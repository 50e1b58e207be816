"""One request at a time, through the public API."""

import json
import shutil

import numpy as np
import pytest
import torch

import plait
from tests.tiny import VOCAB, WIDTH

GREEDY = {"temperature": 0, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


def reference(tiny, count, **inputs):
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    return tiny("llama").model.generate(**inputs, **settings, suppress_tokens=[0, 2])[0, -count:].tolist()


def script(steps, tokens):
    """Make the model write these tokens."""
    upcoming = iter(tokens)

    def force(batch, result):
        result.logits[0, next(upcoming)] = 1000

    steps.after = force


def byte_tokens(model, data):
    by_bytes = {model.tokenizer.token_bytes(token): token for token in range(VOCAB)}
    return [by_bytes[bytes([byte])] for byte in data]


def test_greedy_matches_transformers_from_text_and_from_ids(model, tiny):
    ids = model.tokenize("in the beginning")
    expected = reference(tiny, 12, input_ids=torch.tensor([ids]))
    for prompt in "in the beginning", ids, np.array(ids), ["in the", " beginning"], [ids[0], ids[1:]]:
        reply = model.generate(prompt, max_tokens=12, **GREEDY)
        assert (reply.tokens, reply.finish_reason) == (expected, "length")
    assert reply.text == model.detokenize(expected, special=False)
    assert (reply.usage.prompt_tokens, reply.usage.output_tokens) == (len(ids), 12)


@pytest.mark.parametrize("micro_batch", [3, 512])
def test_a_soft_prompt_matches_transformers(load, tiny, micro_batch):
    model, table = load(micro_batch=micro_batch), tiny("llama").model.get_input_embeddings().weight
    for seed in 0, 1:  # the second must not hit the first one's rows
        soft = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(seed))
        rows = torch.cat([table[model.tokenize("ab")], soft, table[model.tokenize("cd")]])
        reply = model.generate(["ab", soft.numpy(), "cd"], max_tokens=8, **GREEDY)
        assert reply.tokens == reference(tiny, 8, inputs_embeds=rows[None])
    assert reply.usage.cached_tokens == 2
    assert model.generate(["ab", soft, "cd"], max_tokens=1).usage.cached_tokens == 8


def test_log_probabilities_are_the_models_own(model, tiny):
    reply = model.generate([5, 6, 7], max_tokens=4, logprobs=3, temperature=2, logit_bias={9: 3}, ignore_eos=True)
    expected = tiny("llama").model(torch.tensor([[5, 6, 7, *reply.tokens]])).logits[0, 2:-1].log_softmax(-1)
    for entry, token, row in zip(reply.logprobs, reply.tokens, expected, strict=True):
        assert (entry.token, entry.logprob) == (token, pytest.approx(row[token].item(), abs=0.01))
        assert [other.logprob for other in entry.top] == pytest.approx(row.topk(3).values.tolist(), abs=0.01)


def test_a_stream_joins_to_the_unstreamed_reply(model):
    options = {"max_tokens": 40, "seed": 3, "logprobs": 1, "ignore_eos": True}
    stream = model.chat(HELLO, stream=True, **options)
    pieces, reply = list(stream), model.chat(HELLO, **options)
    assert "".join(piece.text for piece in pieces) == reply.text
    assert [piece.finish_reason for piece in pieces] == [None] * 39 + ["length"]
    assert stream.reply.choices == reply.choices
    assert list(stream) == []


@pytest.mark.parametrize(
    ("written", "stop", "pieces", "reason"),
    [
        (b"c d e f g", "d e f", ["c", " "], "stop"),
        (b" Ann!An", "Ann:", [" ", "Ann!", "An"], "length"),
        ("a🙂".encode() + b"\xffb\xf0\x9f", None, ["a", "🙂", "�", "b", "�"], "length"),
        ("a🙂b".encode(), ["x", "🙂"], ["a"], "stop"),
    ],
)
def test_text_comes_as_whole_characters_without_the_stop(model, steps, written, stop, pieces, reason):
    script(steps, byte_tokens(model, written))
    stream = model.generate("x", stream=True, stop=stop, max_tokens=len(written), logprobs=0)
    assert [piece.text for piece in stream if piece.text] == pieces
    assert stream.reply.finish_reason == reason
    assert b"".join(entry.bytes for entry in stream.reply.logprobs) == written[: len(stream.reply.tokens)]


def test_end_tokens_control_tokens_and_padding(model, steps):
    start, end, letter = model.tokenize("<|im_start|><|im_end|>a")
    script(steps, [letter, VOCAB - 1, start, letter, end])
    reply = model.generate("x")
    assert (reply.text, reply.tokens, reply.finish_reason) == ("aa", [letter, VOCAB - 1, start, letter], "stop")
    assert model.detokenize(reply.tokens) == "a<|im_start|>a"
    script(steps, [letter, start])
    assert model.generate("x", stop="<|im_start|>").tokens == [letter]
    script(steps, [end, end])
    assert len(model.generate("x", ignore_eos=True, max_tokens=2).tokens) == 2


def test_prompts_under_at_and_over_the_limit(load):
    model = load(context_size=50)
    for length, count in (48, 3), (49, 2), (50, 1):
        reply = model.generate([7] * length, **GREEDY)
        assert (len(reply.tokens), reply.finish_reason) == (count, "context")
    assert model.generate([7] * 50, max_tokens=1, **GREEDY).finish_reason == "length"
    for stream in False, True:
        with pytest.raises(plait.ContextLengthError, match=r"51 tokens.* 50$"):
            model.generate([7] * 51, stream=stream)


def test_a_second_turn_computes_only_its_tail_and_equals_a_cold_run(load, steps):
    model, options = load(), {"max_tokens": 40, "logprobs": 0, **GREEDY}
    prompt = [5] * 30 + model.generate([5] * 30, **options).tokens + [8, 9]
    steps.rows.clear()
    warm = model.generate(prompt, **options)
    assert (warm.usage.cached_tokens, steps.rows[0]) == (69, [3])
    assert warm.choices == load().generate(prompt, **options).choices


def test_zero_tokens_only_fills_the_cache(model):
    reply = model.generate([4] * 9, max_tokens=0)
    assert (reply.tokens, reply.finish_reason, reply.output_rate) == ([], "length", 0)
    assert model.generate([4] * 10, max_tokens=1).usage.cached_tokens == 9


def test_several_answers_share_one_prompt(model, steps):
    options = {"max_tokens": 5, "seed": 1, "ignore_eos": True}
    reply = model.generate([4] * 100, n=3, **options)
    assert steps.total == 100 + 2 + 3 * 4
    assert len({tuple(choice.tokens) for choice in reply.choices}) == 3
    assert (reply.usage.cached_tokens, reply.usage.output_tokens) == (0, 15)
    assert reply.tokens == model.generate([4] * 100, **options).tokens


def test_defaults_come_from_the_models_files(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "my model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1, "temperature": 3.0}))
    with plait.load(folder) as model:
        assert (model.defaults.top_k, model.defaults.temperature, model.defaults.min_p) == (1, 3, 0.05)
        assert model.generate("a", max_tokens=9).tokens == model.generate("a", max_tokens=9, temperature=0).tokens


def test_a_default_that_cannot_be_used_is_named_and_can_be_overridden(model):
    model.description.sampling["mirostat"] = 1
    with pytest.raises(plait.FileError, match="mirostat 1"):
        model.generate("a")
    assert len(model.generate("a", mirostat=0, max_tokens=2, **GREEDY).tokens) == 2


def test_a_template_that_would_drop_the_messages_is_refused(load):
    with pytest.raises(plait.TemplateError, match="not a name or a path"):
        load(chat_template="chatml").chat(HELLO)


def test_chat_uses_the_template_and_its_options(load):
    model = load(chat_template="{{ messages[0].content }}{{ messages | length }}{{ ending }}")
    options = {"max_tokens": 6, "logprobs": 0, **GREEDY}
    reply = model.chat(HELLO, tools=[], chat_template_kwargs={"ending": "!"}, **options)
    assert reply.choices == model.generate("Hello1!", **options).choices


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (None, {}, "not None"),
        (b"abc", {}, "not b'abc'"),
        (HELLO, {}, "made of text"),
        ([1.5], {}, "not 1.5"),
        ([VOCAB], {}, f"token {VOCAB}"),
        ([-1], {}, "token -1"),
        ([2**70], {}, "integers"),
        (["a", np.zeros(WIDTH)], {}, "integers"),
        (["a", np.zeros((2, 5))], {}, f"width 5, and the model's input width is {WIDTH}"),
        (np.full((1, WIDTH), np.nan), {}, "non-finite"),
        (np.zeros((1, 2, WIDTH)), {}, "shape"),
        ("a", {"temp": 1}, "unknown option 'temp'"),
        ("a", {"logit_bias": {VOCAB: 1}}, f"token {VOCAB}"),
    ],
)
def test_bad_requests_are_refused(model, prompt, options, cause):
    with pytest.raises(plait.InputError, match=cause):
        model.generate(prompt, **options)
