"""Decision models: a head that scores a question's options, in place of the vocabulary's. Any family may have one."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from string import ascii_uppercase
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from plait.errors import FileError
from plait.formats.settings import Settings
from plait.graph.ops import Crop, Lookup, Node
from plait.models import keys
from plait.models.blocks.linear import Projection, projection
from plait.models.blocks.norm import layer_norm
from plait.models.family import Block, Parts
from plait.models.rows import concatenated, picked
from plait.models.trunk import capped
from plait.quant.tensor import Tensor

Kind = Literal["noul", "choice", "score"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Scores = NDArray[np.float64]

MAX_OPTIONS = 255
# The tags of the rows that a `Pairs` head reads. Any other row has tag 0.
OPTION, QUESTION = 1, 2
TEMPLATE_KEY = "tokenizer.chat_template.systemone"
_BIAS = re.compile(r"decision\.score_bias\.([0-9]{1,3})\.0")


class Labels:
    """The prompt gives each option a label. The last row has a logit for each, those of a kind from its offset on."""

    tag_count = 0

    def __init__(self, readout: Block, labels: Mapping[Kind, Sequence[str]], offsets: Mapping[Kind, int]) -> None:
        self.block, self.labels, self._offsets = readout, labels, offsets

    def scores(self, kind: Kind, count: int, rows: Scores) -> Scores:
        scores: Scores = rows[0, self._offsets[kind] :][:count]
        return scores


class Pairs:
    """Each option's last row is scored against the question's. A row's tag chooses which projections it gets."""

    tag_count = 3
    labels: Mapping[Kind, Sequence[str]] = dict.fromkeys(KINDS, ("",) * MAX_OPTIONS)

    def __init__(self, parts: Parts) -> None:
        weights = parts.weights
        width = weights.matrix("decision.key.weight", None, parts.width, exact=True).rows
        self._output = weights.matrix("decision.scorer_out.weight", 1, width, exact=True).floats()[0]
        self._bias = weights.vector("decision.option_mlp.bias", width).floats()
        self._sides = []
        for tag, side, first in (OPTION, "option", "key"), (QUESTION, "query", "query"):
            names = f"decision.{first}.weight", f"decision.{side}_mlp.weight"
            both = concatenated(f"decision.{side}s", [weights.matrix(n, width, parts.width, exact=True) for n in names])
            mask = Tensor.of(f"decision.{side}_tags", np.outer(np.arange(self.tag_count) == tag, np.ones(2 * width)))
            self._sides.append((layer_norm(parts, f"decision.{side}_norm"), Projection(both, None), mask))

    def block(self, x: Node) -> Node:
        option, question = (project(norm(x)) * Crop(Lookup(mask, "tag")) for norm, project, mask in self._sides)
        return option + question

    def scores(self, kind: Kind, count: int, rows: Scores) -> Scores:
        """A scaled dot product plus a small MLP. It takes a row from each of several steps, so no graph can do it."""
        vectors, inner = np.split(rows, 2, axis=1)
        mixed = inner[:-1] + inner[-1] + self._bias
        gelu = mixed / 2 * (1 + np.vectorize(math.erf)(mixed / math.sqrt(2)))
        scores: Scores = (vectors[:-1] * vectors[-1] / math.sqrt(len(self._bias)) + gelu * self._output).sum(axis=1)
        return scores


class Decision:
    """How a model is asked, and how its logits become probabilities."""

    def __init__(self, parts: Parts, metadata: Mapping[str, Any]) -> None:
        settings = parts.settings
        heads = {"vllm-d3": _coded, "pplx-decider": _coded, "jev": _slotted, "vllm-decision2": _paired}
        self.head = settings.choice(keys.DECISION, heads)(parts, metadata)
        self.template = Settings(metadata).text(TEMPLATE_KEY)
        self.max_length = settings.integer(keys.DECISION_LENGTH, parts.context_length)
        self.true_first = settings.flag(keys.TRUE_FIRST, False)
        # The folder, beside the weights, of a LoRA that every question needs.
        self.adapter = settings.text(keys.DECISION_ADAPTER, "")
        if not re.fullmatch(r"[\w-]*", self.adapter):
            settings.malformed(keys.DECISION_ADAPTER, "the name of a folder beside the weights", self.adapter)
        self._temperatures = {kind: settings.positive(f"decision.temperature.{kind}", 1.0) for kind in KINDS}
        counts = [int(found[1]) for key in settings.unread() if (found := _BIAS.fullmatch(key))]
        self._level_biases = {
            count: np.array([settings.number(f"decision.score_bias.{count}.{i}", low=-1e30) for i in range(count)])
            for count in counts
        }

    def probabilities(self, kind: Kind, count: int, logits: NDArray[np.float32]) -> list[float]:
        """Of a question's `count` options, given the logits of the rows that the head reads."""
        scores = self.head.scores(kind, count, logits.astype(np.float64))
        if kind == "score":
            scores = scores + self._level_biases.get(count, 0)
        if not np.isfinite(scores).all():
            raise FileError("the model's scores are not finite; its weights may be damaged")
        weights = np.exp((scores - scores.max()) / self._temperatures[kind])
        return list(map(float, weights / weights.sum()))


def _coded(parts: Parts, metadata: Mapping[str, Any]) -> Labels:
    """The readout is stored as a head over the vocabulary. Only the rows of the labels' tokens are ever read."""
    settings, table = parts.settings, parts.weights.matrix("output.weight", None, parts.width)
    if keys.LABEL_TOKENS in settings:
        tokens = settings.items(keys.LABEL_TOKENS, int)
        labels = settings.items(keys.LABELS, str, count=len(tokens))
    else:
        # As llama-server has it: the first codes of one or two capitals that are tokens.
        pieces = Settings(metadata).items("tokenizer.ggml.tokens", str)
        short = {piece: token for token, piece in enumerate(pieces) if len(piece) < 3}
        codes = (*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2)))
        labels = [code for code in codes if code in short][:MAX_OPTIONS]
        tokens = [short[label] for label in labels]
    if not tokens or not all(0 <= token < table.rows for token in tokens):
        raise FileError(f"the options' labels must be tokens from 0 to {table.rows - 1}")
    readout = Projection(picked("decision.readout.weight", table, tokens), None)
    return Labels(readout, dict.fromkeys(KINDS, labels), dict.fromkeys(KINDS, 0))


def _slotted(parts: Parts, metadata: Mapping[str, Any]) -> Labels:
    """Each kind of question has its own run of the readout's rows."""
    settings, readout = parts.settings, projection(parts.weights, "decision.readout", parts.width, None, exact=True)
    labels = {kind: settings.items(f"{keys.LABELS}.{kind}", str) for kind in KINDS}
    offsets = {kind: settings.integer(f"{keys.LABEL_OFFSET}.{kind}", low=0) for kind in KINDS}
    if past := [kind for kind in KINDS if offsets[kind] + len(labels[kind]) > readout.weight.rows]:
        raise FileError(f"the labels of {past[0]} questions go past the readout's {readout.weight.rows} rows")
    cap = settings.number(keys.DECISION_CAP, 0)
    return Labels(lambda x: capped(readout(x), cap), labels, offsets)


def _paired(parts: Parts, metadata: Mapping[str, Any]) -> Labels | Pairs:
    return Pairs(parts)
