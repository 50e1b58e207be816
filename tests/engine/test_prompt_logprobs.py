import numpy as np
import torch

from plait.engine.scheduler import SCORED_STEP_ROWS

TOKENS = np.random.default_rng(0).integers(0, 250, 300).tolist()


def scores(model, prompt, **options):
    return model.generate(prompt, **({"prompt_logprobs": 2, "max_tokens": 0} | options)).prompt_logprobs


def test_they_match_transformers(model, tiny):
    tokens = TOKENS[:40]
    expected = tiny("llama").model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).numpy()
    first, *rest = scores(model, tokens)
    assert first is None
    assert [entry.token for entry in rest] == tokens[1:]
    # Keys and values are rounded to F16.
    np.testing.assert_allclose([entry.logprob for entry in rest], expected[range(39), tokens[1:]], atol=2e-2)
    best = [[other.logprob for other in entry.top] for entry in rest]
    np.testing.assert_allclose(best, -np.sort(-expected)[:, :2], atol=2e-2)


def test_they_equal_those_of_generated_tokens_whatever_is_cached(model):
    reply = model.generate(TOKENS[:20], max_tokens=20, ignore_eos=True, logprobs=2, seed=1)
    assert reply.prompt_logprobs is None
    for _ in range(2):
        assert scores(model, TOKENS[:20] + reply.tokens)[20:] == reply.logprobs


def test_a_long_prompt_is_scored_in_bounded_steps_and_once_for_all_answers(model, steps):
    reply = model.generate(TOKENS, prompt_logprobs=0, n=3, max_tokens=2, temperature=0)
    assert len(reply.prompt_logprobs) == len(TOKENS)
    assert max(map(sum, steps.rows)) == SCORED_STEP_ROWS
    assert steps.total < len(TOKENS) + 10
    assert reply.tokens == model.generate(TOKENS, max_tokens=2, temperature=0).tokens


def test_they_are_the_same_when_batched_cut_and_paused(load):
    prompts = [TOKENS[:30], TOKENS[:45], TOKENS[50:51], TOKENS[60:100], TOKENS[:30]]
    roomy, tight = load(), load(context_size=128, micro_batch=7)
    replies = tight.generate_many(prompts, prompt_logprobs=2, max_tokens=60, ignore_eos=True, n=2)
    assert tight.engine.counters.pauses
    assert [reply.prompt_logprobs for reply in replies] == [scores(roomy, prompt) for prompt in prompts]


def test_embedding_rows_have_none(model, tiny):
    rows = tiny("llama").model.get_input_embeddings().weight[TOKENS[3:5]].numpy()
    plain = scores(model, TOKENS[:8])
    assert scores(model, [*TOKENS[:3], rows, *TOKENS[5:8]]) == [*plain[:3], None, None, *plain[5:]]
