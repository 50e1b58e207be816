"""Models whose attention reads only the rows that an indexer chooses. Every test's prompt is longer than their k."""

from importlib import import_module
from unittest.mock import patch

from tests.recipes import rope
from tests.recipes.latent import DECODERS as LATENT

# With fewer heads many scores would be exactly 0, and the references break ties each in its own way.
_INDEXED = LATENT["deepseek-v3"][1] | {"index_n_heads": 16, "index_head_dim": 64, "index_topk": 24}

DECODERS = {
    "deepseek-v32": ("DeepseekV32ForCausalLM", _INDEXED),
    "glm-dsa": (
        "GlmMoeDsaForCausalLM",
        _INDEXED | {"rope_parameters": rope()["rope_parameters"], "indexer_types": ["full", "full", "shared"]},
    ),
}
# Here the ties to avoid are also those between the last row chosen and the next.
SEEDS = {"deepseek-v32": 87, "glm-dsa": 34}


def _masked_logits(model, ids, first, end):
    """transformers' indexer is always causal, and its choices are the only mask. So it is told what a row sees."""
    import torch

    module, rows = import_module(type(model).__module__), torch.arange(len(ids))
    hidden = rows >= torch.where((rows >= first) & (rows < end), end, rows + 1)[:, None]

    def select(scores, mask, budget, **_):
        return module.select_topk_indices(scores.masked_fill(hidden, -torch.inf), budget)

    with patch.object(module, "select_indexer_tokens", select):
        return model(torch.tensor([ids])).logits[0]


MASKED = dict.fromkeys(DECODERS, _masked_logits)
