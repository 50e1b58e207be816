"""The trained drafters on the CUDA backend."""

import pytest

import plait
from tests.backends.cuda.conftest import REAL
from tests.drafters import drafted_logits, error
from tests.models.running import TOLERANCE, batch, tokens

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@pytest.mark.parametrize("gpu_layers", [None, 1])
@pytest.mark.parametrize("name", ["eagle3", "dflash-muse", "assistant-unified"])
def test_logits_match_the_reference(drafter, name, gpu_layers):
    """The prompt is longer than DFlash's window."""
    made, prompt, guesses = drafter(name), tokens(70 if REAL else 13), tokens(2, 1)
    with plait.load(
        made.target.folder, draft=made.folder, device="cuda", gpu_layers=gpu_layers, context_size=128
    ) as model:
        context = plait.Context(model.description, model.backend, size=128, sequences=1)
        context.decode(batch({"tokens": prompt, "outputs": "last"}))
        assert error(drafted_logits(context, {0: guesses})[0], made.logits(prompt, guesses)) <= TOLERANCE


def test_the_engine_gives_the_same_tokens(drafter):
    made, options = drafter("eagle3"), {"max_tokens": 20 if REAL else 3, "temperature": 0, "ignore_eos": True}
    with plait.load(made.target.folder, draft=made.folder, draft_min=1, device="cuda", context_size=64) as model:
        found = model.generate([5, 6], **options)
    with plait.load(made.target.folder, speculate=False) as model:
        assert found.tokens == model.generate([5, 6], **options).tokens
    assert found.usage.drafted_tokens > 0
