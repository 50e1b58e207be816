"""How well predictions fit a text and match a base model's, with the uncertainty of each figure."""

import math
from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.errors import PlaitError
from plait.formats.logits import DEPTH, Floats

PERCENTILES = (50.0, 90.0, 99.0, 99.9, 100.0)


class Estimate(NamedTuple):
    """A figure and its standard error, which takes the tokens to be independent."""

    value: float
    error: float

    @staticmethod
    def mean_of(samples: NDArray[np.float64]) -> "Estimate":
        return Estimate(float(samples.mean()), float(samples.std()) / math.sqrt(max(len(samples) - 1, 1)))

    def exp(self) -> "Estimate":
        value = math.exp(min(self.value, 700))
        return Estimate(value, value * self.error)

    def sqrt(self) -> "Estimate":
        value = math.sqrt(self.value)
        return Estimate(value, self.error / (2 * value) if value else 0.0)


@dataclass(frozen=True)
class Scores:
    """The fields after `perplexity` are None without a base model."""

    tokens: int  # those that were scored
    perplexity: Estimate
    base_perplexity: Estimate | None = None
    perplexity_ratio: Estimate | None = None
    kl: Estimate | None = None  # of the model from the base, in nats
    kl_percentiles: dict[float, float] | None = None
    same_top: Estimate | None = None  # the share of tokens at which the two have the same favourite
    probability_change: Estimate | None = None  # of the text's own token: the model's, less the base's
    probability_change_rms: Estimate | None = None


class Prediction(NamedTuple):
    """One row's distribution: `weights / total`. The division waits, as float32 would blur a small divergence."""

    logs: Floats  # of the weights
    weights: Floats
    total: float

    @staticmethod
    def of(logits: Floats) -> "Prediction":
        if not (np.isfinite(top := logits.max()) and np.isfinite(logits.min())):
            raise PlaitError("a model gave logits that are not finite; its weights may be damaged")
        logs = logits - top
        weights = np.exp(logs)
        return Prediction(logs, weights, float(weights.sum(dtype=np.float64)))

    @staticmethod
    def saved(log_probabilities: Floats) -> "Prediction":
        """Tokens at a file's floor were raised to it, so they are left out of the divergence, as in llama.cpp."""
        return Prediction(log_probabilities, np.exp(log_probabilities) * (log_probabilities > -DEPTH), 1.0)

    def log_probabilities(self) -> Floats:
        return self.logs - np.float32(math.log(self.total))

    def loss(self, token: int) -> float:
        return math.log(self.total) - float(self.logs[token])

    def divergence(self, other: "Prediction") -> float:
        """KL(self || other)."""
        gap = float((self.weights * (self.logs - other.logs)).sum(dtype=np.float64))
        mass = float(self.weights.sum(dtype=np.float64))
        return (gap + mass * math.log(other.total / self.total)) / self.total


class Tally:
    """Keeps a few numbers for each token, and nothing of the vocabulary's size."""

    def __init__(self) -> None:
        self._losses = array("d")
        self._compared = array("d")  # each token's loss in the base, divergence, and whether the favourites agree

    def add(self, token: int, prediction: Prediction, base: Prediction | None = None) -> None:
        """`token` is the one that came next in the text."""
        self._losses.append(prediction.loss(token))
        if base is not None:
            same = float(base.logs.argmax() == prediction.logs.argmax())
            self._compared.extend((base.loss(token), base.divergence(prediction), same))

    def scores(self) -> Scores:
        losses, mean = np.array(self._losses), Estimate.mean_of
        if not self._compared:
            return Scores(len(losses), mean(losses).exp())
        base_losses, divergences, same = np.array(self._compared).reshape(-1, 3).T
        changes = np.exp(-losses) - np.exp(-base_losses)
        return Scores(
            tokens=len(losses),
            perplexity=mean(losses).exp(),
            base_perplexity=mean(base_losses).exp(),
            perplexity_ratio=mean(losses - base_losses).exp(),
            kl=mean(divergences),
            kl_percentiles=dict(zip(PERCENTILES, np.percentile(divergences, PERCENTILES).tolist(), strict=True)),
            same_top=mean(same),
            probability_change=mean(changes),
            probability_change_rms=mean(changes**2).sqrt(),
        )
