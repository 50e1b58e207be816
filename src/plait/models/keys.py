"""GGUF keys and values that are both written by the translation and read by the description."""

from types import MappingProxyType
from typing import Literal

Pooling = Literal["none", "mean", "cls", "last", "rank"]
# In the order of their numbers in a file.
POOLINGS: tuple[Pooling, ...] = ("none", "mean", "cls", "last", "rank")

# GGUF has no keys for these two settings of sentence-transformers.
NORMALIZE = "plait.embedding.normalize"
MAX_LENGTH = "plait.embedding.max_length"
# Nor for a limit on positions, where a model would go on with dynamic NTK scaling. This one follows the architecture.
MAX_POSITION = "plait.max_position"
# Nor for whether Gemma 4's layers with a window let a bidirectional span see ahead. This too follows the architecture.
BIDIRECTIONAL_SPANS = "plait.bidirectional_spans"
# Nor for whether the checkpoint rotated half against half, so that its adapters' rows must move as its own did.
ROPE_HALVES = "plait.rope_halves"

# A decision model's kind and its options' labels. These follow the architecture, and GGUF has only the first two.
DECISION = "decision.type"
LABELS = "decision.labels"
LABEL_TOKENS = "plait.decision.label_tokens"
LABEL_OFFSET = "plait.decision.label_offset"
DECISION_CAP = "plait.decision.softcap"
DECISION_LENGTH = "plait.decision.max_length"
DECISION_ADAPTER = "plait.decision.adapter"
TRUE_FIRST = "plait.decision.true_first"

# plait's name for a sampling default -> GGUF's.
SAMPLING = MappingProxyType(
    {
        "temperature": "general.sampling.temp",
        "top_k": "general.sampling.top_k",
        "top_p": "general.sampling.top_p",
        "min_p": "general.sampling.min_p",
        "repeat_penalty": "general.sampling.penalty_repeat",
        "repeat_last_n": "general.sampling.penalty_last_n",
        "xtc_probability": "general.sampling.xtc_probability",
        "xtc_threshold": "general.sampling.xtc_threshold",
        "mirostat": "general.sampling.mirostat",
        "mirostat_tau": "general.sampling.mirostat_tau",
        "mirostat_eta": "general.sampling.mirostat_eta",
    }
)
